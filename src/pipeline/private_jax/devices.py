"""Deciding which devices a script sees."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax._src import xla_bridge
from jax.sharding import Mesh

# `meshes`: it sees all devices, and every mesh that it makes has one. `devices`: it sees one.
Shrinking = Literal["meshes", "devices"]
_shrunk: tuple[Shrinking, jax.Device] | None = None


def before_backends_start(prepare: Callable[[], None]) -> None:
    """Until then a script may still set flags and variables, as it may when it runs by itself."""
    backends = xla_bridge.backends

    def prepared() -> Any:
        xla_bridge.backends = backends
        prepare()
        return backends()

    xla_bridge.backends = prepared


@functools.cache
def allow_shrinking() -> None:
    """Before the script imports anything, which may keep these functions under names of its own."""
    answers: dict[str, Callable[[Shrinking, jax.Device], object]] = {
        "devices": _visible,
        "local_devices": _visible,
        "device_count": lambda *how: len(_visible(*how)),
        "local_device_count": lambda *how: len(_visible(*how)),
        "process_count": lambda *_: 1,
    }
    for name, answer in answers.items():
        setattr(jax, name, _answering(getattr(jax, name), answer))
    new: Callable[..., Mesh] = Mesh.__new__

    def mesh_of_one(kind: type[Mesh], devices: Any, *rest: object, **keywords: object) -> Mesh:
        if _shrunk and np.size(devices) > 1:
            devices = np.array([_shrunk[1]]).reshape((1,) * np.ndim(devices))
        return new(kind, devices, *rest, **keywords)

    Mesh.__new__ = staticmethod(mesh_of_one)  # type: ignore[assignment, method-assign]


@contextlib.contextmanager
def shrunk(how: Shrinking, device: jax.Device) -> Iterator[None]:
    """In every thread, since a script may use several."""
    global _shrunk
    count, _shrunk = xla_bridge.process_count, (how, device)
    xla_bridge.process_count = lambda backend=None: 1  # type: ignore[assignment]
    try:
        yield
    finally:
        _shrunk, xla_bridge.process_count = None, count


def _visible(how: Shrinking, device: jax.Device) -> list[jax.Device]:
    return [device] if how == "devices" else list(device.client.devices())


def _answering(
    original: Callable[..., object], answer: Callable[[Shrinking, jax.Device], object]
) -> Callable[..., object]:
    @functools.wraps(original)
    def answering(*arguments: object, **keywords: object) -> object:
        other_platform = _shrunk and _shrunk[1].platform != "cpu" and "cpu" in (*arguments, *keywords.values())
        return original(*arguments, **keywords) if _shrunk is None or other_platform else answer(*_shrunk)

    return answering
