"""`cumsum`: each device sums its own shard, and adds the total of the shards before it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pipeline.ops.spmd import CACHED_PROGRAMS, per_shard, placed, program, retyped, with_tiling
from pipeline.ops.tiling import ShardingLike, Tiling, checked_axis, spec_of


def cumsum(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, *, sharding: ShardingLike | None = None
) -> jax.Array:
    """`jnp.cumsum`, with the result sharded as `a` is. Under `jit` or `grad`, pass `sharding`.

    16-bit floats are added in float32 and rounded once. Without `axis`, only the leading axis may be sharded.
    """
    array, tiling = with_tiling(a, sharding, "cumsum")
    if axis is not None:
        axis = checked_axis(axis, array.ndim)
    elif any(tiling.shards(other) > 1 for other in range(1, array.ndim)):
        raise ValueError(
            f"with no axis, cumsum flattens the array, which would move all of one that is sharded as {tiling.spec}; "
            "pass axis=, or shard only the leading axis."
        )
    wanted = None if dtype is None else np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    result: jax.Array = _summer(tiling, axis, wanted)(placed(array, tiling.sharding))
    return result


@functools.lru_cache(CACHED_PROGRAMS)
def _summer(tiling: Tiling, axis: int | None, dtype: np.dtype[Any] | None) -> Callable[..., Any]:
    out = tiling if axis is not None else Tiling.of(tiling.sharding.update(spec=spec_of(tiling.partitions[:1])), 1)
    given = tiling.spec if axis is not None else spec_of(tiling.partitions[:1])

    def summed(a: jax.Array) -> Any:
        result = jax.eval_shape(lambda a: jnp.cumsum(a, axis, dtype), jax.ShapeDtypeStruct(a.shape, a.dtype))
        if not a.size:
            return retyped(jnp.zeros(result.shape, result.dtype), out.sharding)

        def local(shard: jax.Array) -> jax.Array:
            sums = jnp.cumsum(shard.astype(result.dtype), axis, _accumulator(result.dtype))
            return _carried(sums, out, axis or 0).astype(result.dtype)

        return per_shard(local, tiling.mesh, (given,), out.spec)(a)

    return program(summed, out.sharding, tiling.mesh)


def _accumulator(dtype: Any) -> Any:
    """A carry of 16 bits would be rounded again at every hop."""
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return jnp.float32
    return jnp.int32 if dtype == jnp.bool_ else dtype


def _carried(sums: jax.Array, tiling: Tiling, axis: int) -> jax.Array:
    """The carry doubles its reach at each hop. Gathering the totals instead would hold one for every device."""
    shards = tiling.shards(axis)
    if shards == 1:
        return sums

    def from_behind(x: jax.Array, distance: int) -> jax.Array:
        return tiling.permute(x, axis, [(shard, shard + distance) for shard in range(shards - distance)])

    carry = from_behind(lax.index_in_dim(sums, -1, axis), 1)
    for hop in range((shards - 2).bit_length()):
        carry += from_behind(carry, 2**hop)
    return sums + carry
