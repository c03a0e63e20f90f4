"""The queue behind `map`: one thread for each device, taking the next chunk when its device is free."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pipeline.ops.items import Function, over_items
from pipeline.ops.spmd import CACHED_PROGRAMS

# By default. Enough that a few heavy chunks even out, and few enough that the host's work per chunk stays small.
_CHUNKS_PER_DEVICE = 32


def run_queue(function: Function, items: list[Any], devices: list[Any], chunk_size: int | None) -> Any:
    """The stacked results, on the host. Only a chunk at a time is sent to a device."""
    items = [_on_host(leaf) for leaf in items]
    count = len(items[0])
    size = min(count, chunk_size or max(1, count // (_CHUNKS_PER_DEVICE * len(devices))))
    starts = range(0, count, size)
    # JAX's settings belong to a thread, so the function is traced in the caller's.
    with jax.set_mesh(None):
        lowered = {
            device: _jitted(function).lower(_chunk_shapes(items, size, device)) for device in devices[: len(starts)]
        }
    x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64

    waiting, lock, stop = iter(starts), threading.Lock(), threading.Event()
    results: dict[int, Any] = {}

    def take() -> int | None:
        with lock:
            return None if stop.is_set() else next(waiting, None)

    def work(device: Any) -> None:
        try:
            with jax.enable_x64(x64):
                compiled = lowered[device].compile()
                while (start := take()) is not None:
                    chunk = jax.device_put([_chunk(leaf, start, size) for leaf in items], device)
                    results[start] = jax.device_get(compiled(chunk))
        finally:
            stop.set()  # the queue is empty, or a chunk failed

    with ThreadPoolExecutor(len(lowered), thread_name_prefix="ops.map") as pool:
        try:
            for worker in [pool.submit(work, device) for device in lowered]:
                worker.result()
        finally:
            stop.set()  # on an interrupt too
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *(results[start] for start in starts))


@functools.lru_cache(CACHED_PROGRAMS)
def _jitted(function: Function) -> Any:
    # Kept arguments pin the program to their device even if the function ignores them.
    return jax.jit(functools.partial(over_items, function), keep_unused=True)


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise ValueError("schedule='queue' cannot read items that other processes hold; use schedule='static'.")
    return np.asarray(leaf)


def _chunk_shapes(items: list[Any], size: int, device: Any) -> list[jax.ShapeDtypeStruct]:
    sharding = jax.sharding.make_single_device_sharding(device)
    return [
        jax.ShapeDtypeStruct((size, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype), sharding=sharding)
        for leaf in items
    ]


def _chunk(leaf: Any, start: int, size: int) -> Any:
    """`size` items. The last chunk repeats its last item, so that one program serves all."""
    if start + size <= len(leaf):
        return leaf[start : start + size]
    return leaf[np.minimum(np.arange(start, start + size), len(leaf) - 1)]
