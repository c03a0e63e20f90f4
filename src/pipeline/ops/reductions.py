"""Reductions of a padded array in which the padding does not count, whatever it holds."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from pipeline.ops.indexing import index_dtype
from pipeline.ops.padding import even_part, padded_shape
from pipeline.ops.spmd import CACHED_PROGRAMS, constrained, per_shard, program
from pipeline.ops.tiling import Tiling, spec_of

Reduction = Literal["sum", "mean", "min", "max"]


@functools.lru_cache(CACHED_PROGRAMS)
def reducer(
    kind: Reduction, shape: tuple[int, ...], tiling: Tiling, axes: tuple[int, ...], keepdims: bool
) -> Callable[..., jax.Array]:
    """A program from the padded data to what `jnp` would give for the array of `shape` within it."""
    reduction = _Reduction(shape, tiling, axes)
    kept = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
    result_shape = tuple(1 if axis in axes else shape[axis] for axis in kept)
    partitions = [() if axis in axes else tiling.partitions[axis] for axis in kept]
    result_tiling = Tiling.of(NamedSharding(tiling.mesh, spec_of(partitions)), len(kept))
    sharding = even_part(result_shape, result_tiling)

    def reduce(data: jax.Array) -> Any:
        if not data.size:
            return getattr(jnp, kind)(jnp.zeros(shape, data.dtype), axes, keepdims=keepdims)
        reduced = reduction.extreme(data, kind) if kind in ("min", "max") else reduction.total(data, kind)
        padded = constrained(reduced if keepdims else reduced.squeeze(axes), sharding)
        return padded[tuple(slice(length) for length in result_shape)]

    return program(reduce, sharding, tiling.mesh)


@dataclass(frozen=True)
class _Reduction:
    shape: tuple[int, ...]  # without padding
    tiling: Tiling
    axes: tuple[int, ...]

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        """Those along which partial results are combined."""
        return tuple(
            name for axis in self.axes if self.tiling.shards(axis) > 1 for name in self.tiling.partitions[axis]
        )

    @property
    def padding(self) -> dict[int, int]:
        """How much was added to each reduced axis that has padding."""
        full = padded_shape(self.shape, self.tiling)
        return {axis: full[axis] - self.shape[axis] for axis in self.axes if full[axis] > self.shape[axis]}

    def total(self, data: jax.Array, kind: Reduction) -> jax.Array:
        dtype = jax.eval_shape(getattr(jnp, kind), jax.ShapeDtypeStruct((1,), data.dtype)).dtype
        accumulator = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
        total = self._on_shards(lambda shard: lax.psum(self._shard_sum(shard, accumulator), self.mesh_axes), data)
        count = float(math.prod(self.shape[axis] for axis in self.axes))
        return (total / count if kind == "mean" else total).astype(dtype)

    def extreme(self, data: jax.Array, kind: Reduction) -> jax.Array:
        pick = getattr(jnp, kind)

        def of_shard(shard: jax.Array) -> Any:
            real = jnp.where(self._is_real(shard), shard, _neutral(shard.dtype, kind))
            # pmin and pmax can lose a NaN, and know no complex numbers.
            return pick(lax.all_gather(pick(real, self.axes, keepdims=True), self.mesh_axes), 0)

        def of_shard_alone(shard: jax.Array) -> Any:
            return pick(shard, self.axes, keepdims=True)

        def slope(shard: jax.Array, tangent: jax.Array, best: jax.Array) -> Any:
            """As in `jnp`, equal extremes share the derivative evenly."""
            ties = self._is_real(shard) & (shard == best)
            count = lax.psum(ties.sum(self.axes, keepdims=True), self.mesh_axes)
            total = lax.psum(jnp.where(ties, tangent, 0).sum(self.axes, keepdims=True), self.mesh_axes)
            return total / count.astype(total.dtype)

        @jax.custom_jvp
        def extreme(data: jax.Array) -> jax.Array:
            return self._on_shards(of_shard if self.mesh_axes else of_shard_alone, data)

        @extreme.defjvp
        def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
            best = extreme(*primals)
            in_specs = (self.tiling.spec, self.tiling.spec, self._result_spec)
            slopes = per_shard(slope, self.tiling.mesh, in_specs, self._result_spec, check_vma=False)
            return best, slopes(*primals, *tangents, best)

        return extreme(data)

    @property
    def _result_spec(self) -> jax.P:
        return spec_of([() if axis in self.axes else names for axis, names in enumerate(self.tiling.partitions)])

    def _on_shards(self, fn: Callable[[jax.Array], Any], data: jax.Array) -> jax.Array:
        result: jax.Array = per_shard(fn, self.tiling.mesh, (self.tiling.spec,), self._result_spec, False)(data)
        return result

    def _is_real(self, shard: jax.Array) -> jax.Array:
        real = jnp.ones((), bool)
        for axis in self.padding:
            real &= lax.broadcasted_iota(index_dtype(self.shape[axis]), shard.shape, axis) < self._real_in(shard, axis)
        return real

    def _real_in(self, shard: jax.Array, axis: int) -> jax.Array:
        """How far the real elements reach, counted from the start of this device's shard."""
        index = jnp.asarray(self.tiling.shard_index(axis), index_dtype(self.shape[axis]))
        return self.shape[axis] - index * shard.shape[axis]

    def _shard_sum(self, shard: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
        def plain(shard: jax.Array) -> jax.Array:
            return jnp.sum(shard, self.axes, dtype, keepdims=True)

        def masked(shard: jax.Array) -> jax.Array:
            return plain(jnp.where(self._is_real(shard), shard, jnp.zeros((), shard.dtype)))

        # XLA's CPU backend writes out the masked shard before it sums it. Padding that is still zero needs no mask.
        @jax.custom_jvp
        def masked_if_needed(shard: jax.Array) -> jax.Array:
            total: jax.Array = lax.cond(self._padding_is_zero(shard), plain, masked, shard)
            return total

        masked_if_needed.defjvps(lambda tangent, _total, _shard: masked(tangent))
        if not self.padding:
            return plain(shard)
        total: jax.Array = lax.platform_dependent(shard, cpu=masked_if_needed, default=masked)
        return total

    def _padding_is_zero(self, shard: jax.Array) -> jax.Array:
        is_zero = jnp.ones((), bool)
        for axis, added in self.padding.items():
            start = max(shard.shape[axis] - added, 0)
            tail = lax.slice_in_dim(shard, start, None, axis=axis)
            positions = start + lax.broadcasted_iota(index_dtype(self.shape[axis]), tail.shape, axis)
            is_zero &= jnp.all((positions < self._real_in(shard, axis)) | (tail == 0))
        return is_zero


def _neutral(dtype: np.dtype[Any], kind: Reduction) -> jax.Array:
    """The value that never wins."""
    low: Any
    high: Any
    if jnp.issubdtype(dtype, jnp.bool):
        low, high = False, True
    elif jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    elif jnp.issubdtype(dtype, jnp.complexfloating):
        low, high = complex(-math.inf, -math.inf), complex(math.inf, math.inf)
    elif math.isinf(dtype.type(math.inf)):
        low, high = -math.inf, math.inf
    else:  # some 8-bit floats have no infinity
        low, high = jnp.finfo(dtype).min, jnp.finfo(dtype).max
    return jnp.asarray(high if kind == "min" else low, dtype)
