"""Watching a call for copies to the devices. JAX's transfer guard tells of them only on standard error."""

import contextlib
import math
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.results.records import Transfer

_GUARDS = ("jax_transfer_guard_host_to_device", "jax_transfer_guard_device_to_device")
_LINE = re.compile(r"(host|device)-to-device transfer: (.*)")
_ARRAY = re.compile(r"ShapedArray\(([\w<>]+)\[([^\]]*)\]")


def observe(call: Callable[[], object], local_devices: int) -> list[Transfer] | None:
    """None if this JAX does not report them in a way that we can read."""
    seen = _observe(call, local_devices)
    return seen if seen or _guard_speaks() else None


@cache
def _guard_speaks() -> bool:
    return bool(_observe(lambda: jax.device_put(np.zeros(2, np.float32), jax.local_devices()[0]), 1))


def _observe(call: Callable[[], object], local_devices: int) -> list[Transfer]:
    before = [jax.config.values[guard] for guard in _GUARDS]
    with _captured_stderr() as lines:
        try:
            for guard in _GUARDS:  # not the context manager, which misses the call's other threads
                jax.config.update(guard, "log_explicit")
            jax.block_until_ready(call())
        finally:
            for guard, value in zip(_GUARDS, before, strict=True):
                jax.config.update(guard, value)
    counts: Counter[tuple[str, str | None, tuple[int, ...] | None]] = Counter()
    for (origin, rest), lines_seen in Counter(m.groups() for line in lines if (m := _LINE.search(line))).items():
        array = _ARRAY.search(rest)
        shape = (
            tuple(int(axis.partition("@")[0]) for axis in re.findall(r"\d+(?:@\([^)]*\)|@\w+)?", array[2]))
            if array
            else None
        )
        # An array that is spread over a mesh is reported once for each device.
        spread = local_devices if "NamedSharding" in rest else 1
        counts[origin, array[1] if array else None, shape] += math.ceil(lines_seen / spread)
    return [
        Transfer(
            kind="host-to-device" if origin == "host" else "device-to-device",
            shape=None if shape is None else list(shape),
            dtype=dtype,
            bytes=_bytes(shape, dtype),
            count=count,
        )
        for (origin, dtype, shape), count in counts.items()
    ]


def _bytes(shape: tuple[int, ...] | None, dtype: str | None) -> int | None:
    if shape is None or dtype is None or dtype.startswith("key"):
        return None
    return math.prod(shape) * jnp.dtype(dtype).itemsize


@contextlib.contextmanager
def _captured_stderr() -> Iterator[list[str]]:
    """The lines are there after the block. Those that are not the guard's still reach the log."""
    lines: list[str] = []
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as capture:
        os.dup2(capture.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            os.close(original)
            capture.seek(0)
            lines += capture.read().decode(errors="replace").splitlines(keepends=True)
            sys.stderr.writelines(line for line in lines if not _LINE.search(line))
