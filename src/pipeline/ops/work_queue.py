"""The queue behind `map`: one thread for each device, taking the next chunk when its device is free."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pipeline.ops.items import ItemFunction, over_items

# By default. Enough that a few heavy chunks even out, and few enough that the host's work per chunk stays small.
_CHUNKS_PER_DEVICE = 32


def run_queue(function: ItemFunction, items: list[Any], devices: list[jax.Device], chunk_size: int | None) -> Any:
    """The stacked results, on the host. Only a chunk at a time is sent to a device."""
    items = [_on_host(leaf) for leaf in items]
    count = len(items[0])
    size = min(count, chunk_size or max(1, count // (_CHUNKS_PER_DEVICE * len(devices))))
    starts = range(0, count, size)
    # JAX's settings belong to a thread, so the function is traced in the caller's.
    with jax.set_mesh(None):
        programs = [function.program(_DeviceProgram, device) for device in devices[: len(starts)]]
        compilers = [program.prepare(items, size) for program in programs]
    x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64

    waiting, lock, stop = iter(starts), threading.Lock(), threading.Event()
    results: dict[int, Any] = {}

    def take() -> int | None:
        with lock:
            return None if stop.is_set() else next(waiting, None)

    def work(compile_program: Callable[[], Any]) -> None:
        try:
            with jax.enable_x64(x64):
                compiled = compile_program()
                while (start := take()) is not None:
                    # The call itself copies the chunk, in a fraction of the Python time that device_put takes.
                    done = compiled([_chunk(leaf, start, size) for leaf in items])
                    results[start] = jax.tree.map(np.asarray, done)
        finally:
            stop.set()  # the queue is empty, or a chunk failed

    with ThreadPoolExecutor(len(compilers), thread_name_prefix="ops.map") as pool:
        try:
            for worker in [pool.submit(work, compiler) for compiler in compilers]:
                worker.result()
        finally:
            stop.set()  # on an interrupt too
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *(results[start] for start in starts))


class _DeviceProgram:
    """A function over one chunk on one device."""

    def __init__(self, function: ItemFunction, device: jax.Device) -> None:
        # Kept arguments tie the program to their device even if the function ignores them.
        self._jitted = jax.jit(functools.partial(over_items, function), keep_unused=True)
        self._sharding = jax.sharding.make_single_device_sharding(device)
        self._latest: tuple[Any, Callable[[], Any]] | None = None

    def prepare(self, items: list[Any], size: int) -> Callable[[], Any]:
        """Trace now, and return the call that compiles, so that the devices can do so side by side."""
        shapes = [((size, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in items]
        traced = self._jitted.trace([jax.ShapeDtypeStruct(*shape, sharding=self._sharding) for shape in shapes])
        latest = self._latest
        if latest is None or latest[0] is not traced.jaxpr:
            try:
                latest = self._latest = traced.jaxpr, functools.cache(traced.lower().compile)
            except ValueError as error:
                raise ValueError(
                    "schedule='queue' could not build fn for one device. If fn closes over an array on a mesh with "
                    "Explicit axes, close over np.asarray(array) instead, or use schedule='static'."
                ) from error
        return latest[1]


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise ValueError("schedule='queue' cannot read items that other processes hold; use schedule='static'.")
    return np.asarray(leaf)


def _chunk(leaf: Any, start: int, size: int) -> Any:
    """`size` items. The last chunk repeats its last item, so that one program serves all."""
    if start + size <= len(leaf):
        return leaf[start : start + size]
    return leaf[np.minimum(np.arange(start, start + size), len(leaf) - 1)]
