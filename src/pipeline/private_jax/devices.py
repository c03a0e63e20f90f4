"""Deciding which devices a script sees."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import core, xla_bridge
from jax.sharding import Mesh

_LISTS, _COUNTS = ("devices", "local_devices"), ("device_count", "local_device_count")


@dataclass(frozen=True)
class OneDeviceWorld:
    """Every mesh has one device and there is one process, whatever `visible` and `count` say."""

    device: jax.Device
    visible: Callable[[], Sequence[jax.Device]]
    count: Callable[[], int]


_world: OneDeviceWorld | None = None


def before_backends_start(prepare: Callable[[], None]) -> None:
    """Until then a script may still set flags and variables, as it may when it runs by itself."""
    backends = xla_bridge.backends

    def prepared() -> Any:
        xla_bridge.backends = backends
        prepare()
        return backends()

    xla_bridge.backends = prepared


@functools.cache
def allow_one_device_worlds() -> None:
    """Before the script imports anything, which may keep these functions under names of its own."""
    for name in (*_LISTS, *_COUNTS, "process_count"):
        answering = _answering(name, getattr(jax, name))
        setattr(jax, name, answering)
        setattr(xla_bridge, name, answering)
    new: Callable[..., Mesh] = Mesh.__new__

    def mesh_of_one(kind: type[Mesh], devices: Any, *rest: object, **keywords: object) -> Mesh:
        if _world and np.size(devices) > 1:
            devices = np.array([_world.device]).reshape((1,) * np.ndim(devices))
        return new(kind, devices, *rest, **keywords)

    Mesh.__new__ = staticmethod(mesh_of_one)  # type: ignore[assignment, method-assign]


@contextlib.contextmanager
def living_in(world: OneDeviceWorld) -> Iterator[None]:
    """In every thread, since a script may use several."""
    global _world
    _world = world
    try:
        yield
    finally:
        _world = None


def _answering(name: str, original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def answering(*arguments: object, **keywords: object) -> object:
        if _world is None or (_world.device.platform != "cpu" and "cpu" in (*arguments, *keywords.values())):
            return original(*arguments, **keywords)
        if name == "process_count":
            return 1
        if not core.trace_state_clean():  # where the question is about the mesh, not about the batch
            return [_world.device] if name in _LISTS else 1
        return _world.visible() if name in _LISTS else _world.count()

    return answering
