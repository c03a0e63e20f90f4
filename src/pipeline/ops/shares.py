"""The static schedule of `map`: one program in which every device works through an equal share."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pipeline.ops.items import ItemFunction, over_items
from pipeline.ops.padding import pad, unpad
from pipeline.ops.spmd import per_shard, program
from pipeline.ops.tiling import AnyMesh, Tiling, is_eager, sharded_over


def by_item(mesh: AnyMesh, leaf: Any) -> Tiling:
    return Tiling.of(sharded_over(mesh), leaf.ndim)


def run_shares(function: ItemFunction, items: list[Any], mesh: AnyMesh, chunk_size: int | None) -> Any:
    count = len(items[0])
    # Padding repeats the last item: on made-up ones, `fn` might never end, or put NaN into a gradient.
    padded = [pad(leaf, by_item(mesh, leaf), "edge") for leaf in items]
    results = function.program(_build, mesh, chunk_size)(padded)
    if is_eager():
        # If one device failed, the others would wait for it in the gather that unpadding needs.
        jax.block_until_ready(results)
    return jax.tree.map(lambda leaf: unpad(leaf, (count, *leaf.shape[1:]), by_item(mesh, leaf)), results)


def _build(function: ItemFunction, mesh: AnyMesh, chunk_size: int | None) -> Callable[..., Any]:
    spec = sharded_over(mesh).spec
    share = functools.partial(over_items, function, chunk_size=chunk_size)

    def run(items: list[jax.Array]) -> Any:
        try:
            # `fn` knows nothing of the mesh, so its loops would fail the check of what varies between devices.
            return per_shard(share, mesh, (spec,), spec, check_vma=False)(items)
        except NotImplementedError:
            # shard_map cannot close over an array on Explicit axes. vmap can, but keeps the devices' loops in step.
            shares = per_shard(lambda shards: [shard[None] for shard in shards], mesh, (spec,), spec)(items)
            unstack = functools.partial(jax.tree.map, lambda shard: shard[0])
            return per_shard(unstack, mesh, (spec,), spec)(jax.vmap(share)(shares))

    return program(run, None, mesh)
