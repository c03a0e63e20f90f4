"""Reductions of a padded array in which the padding does not count, whatever it holds."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from pipeline.ops.indexing import index_dtype
from pipeline.ops.layout import Layout, spec_of
from pipeline.ops.padding import even_part, padded_shape
from pipeline.ops.spmd import CACHED_PROGRAMS, constrained, per_block, program

Kind = Literal["sum", "mean", "min", "max"]


@functools.lru_cache(CACHED_PROGRAMS)
def reducer(
    kind: Kind, shape: tuple[int, ...], layout: Layout, axes: tuple[int, ...], keepdims: bool
) -> Callable[..., jax.Array]:
    """A program from the padded data to what `jnp` would give for the array of `shape` within it."""
    reduction = _Reduction(shape, layout, axes)
    kept = [axis for axis in range(len(shape)) if keepdims or axis not in axes]
    result_shape = tuple(1 if axis in axes else shape[axis] for axis in kept)
    splits = [() if axis in axes else layout.splits[axis] for axis in kept]
    result_layout = Layout.of(NamedSharding(layout.mesh, spec_of(splits)), len(kept))
    sharding = even_part(result_shape, result_layout)

    def reduce(data: jax.Array) -> Any:
        if not data.size:
            return getattr(jnp, kind)(jnp.zeros(shape, data.dtype), axes, keepdims=keepdims)
        whole = reduction.extreme(data, kind) if kind in ("min", "max") else reduction.total(data, kind)
        padded = constrained(whole if keepdims else whole.squeeze(axes), sharding)
        return padded[tuple(slice(length) for length in result_shape)]

    return program(reduce, sharding, layout.mesh)


@dataclass(frozen=True)
class _Reduction:
    shape: tuple[int, ...]  # without padding
    layout: Layout
    axes: tuple[int, ...]

    @property
    def mesh_axes(self) -> tuple[Any, ...]:
        """Those along which partial results are combined."""
        return tuple(name for axis in self.axes if self.layout.blocks(axis) > 1 for name in self.layout.splits[axis])

    @property
    def padding(self) -> dict[int, int]:
        """How much was added to each reduced axis that has padding."""
        full = padded_shape(self.shape, self.layout)
        return {axis: full[axis] - self.shape[axis] for axis in self.axes if full[axis] > self.shape[axis]}

    def total(self, data: jax.Array, kind: Kind) -> jax.Array:
        dtype = jax.eval_shape(getattr(jnp, kind), jax.ShapeDtypeStruct((1,), data.dtype)).dtype
        accumulator = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
        total = self._on_blocks(lambda block: lax.psum(self._block_sum(block, accumulator), self.mesh_axes), data)
        count = float(math.prod(self.shape[axis] for axis in self.axes))
        return (total / count if kind == "mean" else total).astype(dtype)

    def extreme(self, data: jax.Array, kind: Kind) -> jax.Array:
        pick = getattr(jnp, kind)

        def of_block(block: jax.Array) -> Any:
            real = jnp.where(self._is_real(block), block, _neutral(block.dtype, kind))
            # pmin and pmax can lose a NaN, and know no complex numbers.
            return pick(lax.all_gather(pick(real, self.axes, keepdims=True), self.mesh_axes), 0)

        def of_block_alone(block: jax.Array) -> Any:
            return pick(block, self.axes, keepdims=True)

        def slope(block: jax.Array, tangent: jax.Array, best: jax.Array) -> Any:
            """As in `jnp`, equal extremes share the derivative evenly."""
            ties = self._is_real(block) & (block == best)
            count = lax.psum(ties.sum(self.axes, keepdims=True), self.mesh_axes)
            total = lax.psum(jnp.where(ties, tangent, 0).sum(self.axes, keepdims=True), self.mesh_axes)
            return total / count.astype(total.dtype)

        @jax.custom_jvp
        def extreme(data: jax.Array) -> jax.Array:
            return self._on_blocks(of_block if self.mesh_axes else of_block_alone, data)

        @extreme.defjvp
        def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
            best = extreme(*primals)
            in_specs = (self.layout.spec, self.layout.spec, self._result_spec)
            slopes = per_block(slope, self.layout.mesh, in_specs, self._result_spec, check_vma=False)
            return best, slopes(*primals, *tangents, best)

        return extreme(data)

    @property
    def _result_spec(self) -> Any:
        return spec_of([() if axis in self.axes else names for axis, names in enumerate(self.layout.splits)])

    def _on_blocks(self, fn: Callable[[jax.Array], Any], data: jax.Array) -> jax.Array:
        result: jax.Array = per_block(fn, self.layout.mesh, (self.layout.spec,), self._result_spec, False)(data)
        return result

    def _is_real(self, block: jax.Array) -> jax.Array:
        real = jnp.ones((), bool)
        for axis in self.padding:
            real &= lax.broadcasted_iota(index_dtype(self.shape[axis]), block.shape, axis) < self._real_in(block, axis)
        return real

    def _real_in(self, block: jax.Array, axis: int) -> jax.Array:
        """How far the real elements reach, counted from the start of this device's block."""
        index = jnp.asarray(self.layout.block_index(axis), index_dtype(self.shape[axis]))
        return self.shape[axis] - index * block.shape[axis]

    def _block_sum(self, block: jax.Array, dtype: Any) -> jax.Array:
        def plain(block: jax.Array) -> jax.Array:
            return jnp.sum(block, self.axes, dtype, keepdims=True)

        def masked(block: jax.Array) -> jax.Array:
            return plain(jnp.where(self._is_real(block), block, jnp.zeros((), block.dtype)))

        # XLA's CPU backend writes out the masked block before it sums it. Padding that is still zero needs no mask.
        @jax.custom_jvp
        def masked_if_needed(block: jax.Array) -> jax.Array:
            total: jax.Array = lax.cond(self._padding_is_zero(block), plain, masked, block)
            return total

        masked_if_needed.defjvps(lambda tangent, _total, _block: masked(tangent))
        if not self.padding:
            return plain(block)
        total: jax.Array = lax.platform_dependent(block, cpu=masked_if_needed, default=masked)
        return total

    def _padding_is_zero(self, block: jax.Array) -> jax.Array:
        is_zero = jnp.ones((), bool)
        for axis, added in self.padding.items():
            start = max(block.shape[axis] - added, 0)
            tail = lax.slice_in_dim(block, start, None, axis=axis)
            positions = start + lax.broadcasted_iota(index_dtype(self.shape[axis]), tail.shape, axis)
            is_zero &= jnp.all((positions < self._real_in(block, axis)) | (tail == 0))
        return is_zero


def _neutral(dtype: Any, kind: Kind) -> jax.Array:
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
