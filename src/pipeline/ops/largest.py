"""`top_k`: each device picks its own best, and only those travel."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pipeline.ops.spmd import CACHED_PROGRAMS, per_shard, placed, program, retyped, with_tiling
from pipeline.ops.tiling import ShardingLike, Tiling, checked_axis, spec_of

Best = tuple[jax.Array, jax.Array]  # values, and their indices


def top_k(operand: ArrayLike, k: int, *, axis: int = -1, sharding: ShardingLike | None = None) -> Best:
    """`lax.top_k`, with the results replicated along `axis`. Under `jit` or `grad`, pass `sharding`."""
    array, tiling = with_tiling(operand, sharding, "top_k")
    axis, k = checked_axis(axis, array.ndim), operator.index(k)
    if not 0 <= k <= array.shape[axis]:
        raise ValueError(f"k is {k}; it must be from 0 to {array.shape[axis]}, the length of axis {axis}.")
    if array.shape[axis] > 2**31:
        raise ValueError(f"axis {axis} has length {array.shape[axis]:,}, too long for top_k's 32-bit indices.")
    best: Best = _picker(tiling, k, axis)(placed(array, tiling.sharding))
    return best


@functools.lru_cache(CACHED_PROGRAMS)
def _picker(tiling: Tiling, k: int, axis: int) -> Callable[..., Any]:
    out = spec_of([() if other == axis else names for other, names in enumerate(tiling.partitions)])

    @jax.custom_jvp
    def pick(x: jax.Array) -> Any:
        # Every device ends with the same result, which shard_map cannot see through gathers among groups.
        local = functools.partial(_best_of_all, k=k, tiling=tiling, axis=axis)
        return per_shard(local, tiling.mesh, (tiling.spec,), (out, out), check_vma=False)(x)

    @pick.defjvp
    def pick_with_tangent(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
        values, indices = pick(*primals)
        local = functools.partial(_taken, tiling=tiling, axis=axis)
        tangent = per_shard(local, tiling.mesh, (tiling.spec, out), out)(*tangents, indices)
        return (values, indices), (tangent, np.zeros(indices.shape, jax.dtypes.float0))

    def picked(x: jax.Array) -> Any:
        if k and x.size:
            return pick(x)
        shape, sharding = (*x.shape[:axis], k, *x.shape[axis + 1 :]), tiling.sharding.update(spec=out)
        return tuple(retyped(jnp.zeros(shape, dtype), sharding) for dtype in (x.dtype, jnp.int32))

    return program(picked, None, tiling.mesh)


def _best_of_all(shard: jax.Array, *, k: int, tiling: Tiling, axis: int) -> Best:
    length = shard.shape[axis]
    values, indices = lax.top_k(shard, min(k, length), axis=axis)
    indices += tiling.shard_index(axis) * length
    for groups in _rounds(tiling.shards(axis)):
        values, indices = lax.all_gather(
            (values, indices), tiling.partitions[axis], axis_index_groups=groups, axis=axis, tiled=True
        )
        values, chosen = lax.top_k(values, min(k, values.shape[axis]), axis=axis)
        indices = jnp.take_along_axis(indices, chosen, axis, mode="promise_in_bounds")
    return values, indices


def _rounds(shards: int) -> Iterator[list[list[int]]]:
    """The groups of shards that pool their candidates, round by round.

    Small groups bound what a device holds. Each round joins neighbouring ranges of the axis in their order, so that
    the lower index still wins a tie.
    """
    joined = 1
    while joined < shards:
        left = shards // joined
        size = next(size for size in (4, 3, 2, *range(5, left + 1)) if left % size == 0)
        yield np.arange(shards).reshape(-1, size, joined).swapaxes(1, 2).reshape(-1, size).tolist()
        joined *= size


def _taken(shard: jax.Array, indices: jax.Array, *, tiling: Tiling, axis: int) -> Any:
    """The global array's elements at `indices`, each from the device that has it."""
    local = indices - tiling.shard_index(axis) * shard.shape[axis]
    mine = jnp.take_along_axis(shard, local, axis, mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.psum(mine, tiling.partitions[axis])
