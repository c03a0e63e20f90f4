"""`map`: a function over any number of items, on any number of devices."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from pipeline.ops.items import Function, as_raw, over_items, result_shapes
from pipeline.ops.layout import AnyMesh, Layout, context_mesh, is_eager, line_of, split_over
from pipeline.ops.padding import default_mesh, even_part, pad, unpad
from pipeline.ops.spmd import CACHED_PROGRAMS, as_array, entered, per_block, placed, program
from pipeline.ops.work_queue import run_queue


def map(
    fn: Callable[[Any], Any],
    xs: Any,
    *,
    devices: Sequence[Any] | Mesh | None = None,
    schedule: Literal["static", "queue"] = "static",
    chunk_size: int | None = None,
) -> Any:
    """`jax.vmap(fn)(xs)` spread over devices, each working on at most `chunk_size` items at a time.

    "static" gives each device an equal share, and works under `jit` and `grad` and across processes. With "queue" a
    free device takes the next chunk; the host drives that, within one process.
    """
    if schedule not in ("static", "queue"):
        raise ValueError(f"unknown schedule {schedule!r}; choose 'static' or 'queue'.")
    if chunk_size is not None and operator.index(chunk_size) < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}; leave it out for the default.")
    if schedule == "queue" and not is_eager():
        raise TypeError("the host drives schedule='queue', so call it outside jit and grad, or use schedule='static'.")
    leaves, structure = jax.tree.flatten(xs)
    leaves = [as_array(leaf) for leaf in leaves]
    count = _count(leaves)
    mesh = _mesh(devices, schedule, leaves)
    raw, keys = as_raw(leaves)
    function = Function(fn if isinstance(fn, Hashable) else functools.partial(fn), structure, keys)

    if not count:
        with entered(mesh):
            results = jax.tree.map(lambda like: jnp.zeros((0, *like.shape), like.dtype), result_shapes(function, raw))
    elif schedule == "static":
        results = _run_static(function, raw, mesh, chunk_size)
    else:
        assert isinstance(mesh, Mesh)
        stacked = run_queue(function, raw, list(mesh.devices.flat), chunk_size)
        results = jax.tree.map(lambda leaf: placed(leaf, even_part(leaf.shape, _rows(mesh, leaf))), stacked)
    return results.restored()


def _count(leaves: list[Any]) -> int:
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            "xs must be an array or a pytree of arrays with the items along their leading axis, but the shapes are "
            f"{[leaf.shape for leaf in leaves]}; stack a list of items, and close over what all items share."
        )
    return len(leaves[0])


def _mesh(devices: Sequence[Any] | Mesh | None, schedule: str, leaves: list[Any]) -> AnyMesh:
    mesh: AnyMesh
    if isinstance(devices, Mesh):
        mesh = devices
    elif devices is not None:
        mesh = line_of(_checked_devices(devices))
    elif schedule == "queue":
        mesh = context_mesh() or line_of(jax.local_devices())
    else:
        mesh = default_mesh(leaves)
    if schedule == "queue" and isinstance(mesh, Mesh) and len(mesh.local_devices) < mesh.size:
        raise ValueError(
            "schedule='queue' works within one process; pass devices=jax.local_devices(), or use schedule='static'."
        )
    return mesh


def _checked_devices(devices: Any) -> list[Any]:
    chosen = list(devices) if hasattr(devices, "__iter__") else []
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen) or len(set(chosen)) < len(chosen):
        raise ValueError(f"devices must be a mesh or distinct devices, such as jax.devices()[:2], not {devices!r}.")
    return chosen


def _rows(mesh: AnyMesh, leaf: Any) -> Layout:
    return Layout.of(split_over(mesh), leaf.ndim)


def _run_static(function: Function, raw: list[Any], mesh: AnyMesh, chunk_size: int | None) -> Any:
    count = len(raw[0])
    # Padding repeats the last item: on made-up ones, `fn` might never end, or put NaN into a gradient.
    results = _shares(function, mesh, chunk_size)([pad(leaf, _rows(mesh, leaf), "edge") for leaf in raw])
    if is_eager():
        # If one device failed, the others would wait for it in the gather that unpadding needs.
        jax.block_until_ready(results)
    return jax.tree.map(lambda leaf: unpad(leaf, (count, *leaf.shape[1:]), _rows(mesh, leaf)), results)


@functools.lru_cache(CACHED_PROGRAMS)
def _shares(function: Function, mesh: AnyMesh, chunk_size: int | None) -> Callable[..., Any]:
    spec = split_over(mesh).spec
    share = functools.partial(over_items, function, chunk_size=chunk_size)
    # `fn` knows nothing of the mesh, so its loops would fail shard_map's check of what varies between devices.
    return program(per_block(share, mesh, (spec,), spec, check_vma=False), None, mesh)
