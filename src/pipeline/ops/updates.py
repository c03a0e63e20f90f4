"""`at` and `update_slice`: write into a sharded array without gathering it."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from pipeline.ops.indexing import FullSlice, Selection, StridedSlice, as_index_dtype, index_operand, select
from pipeline.ops.shard_update import Mode, update_shard
from pipeline.ops.spmd import CACHED_PROGRAMS, as_array, constrained, per_shard, placed, program, with_tiling
from pipeline.ops.tiling import ShardingLike, Tiling, checked_axis, spec_of


def at(x: ArrayLike, sharding: ShardingLike | None = None) -> "Indexable":
    """`x.at` for a sharded array: `at(x)[index].set(v)` and `.add(v)`. Under `jit` or `grad`, pass `sharding`.

    - An index holds integers, slices, `...`, `None`, integer arrays and boolean arrays. Integers and integer arrays may
      be traced. For a traced slice use `update_slice`, and for a traced mask `jnp.where`.
    - Indices out of range are dropped.
    - A sharded update is gathered, except along axes that the index takes in full and that are sharded as in `x`.
    - An update that would lose precision warns, as in JAX. Adding one to integers or booleans is an error.
    - With JAX 0.10 on CPU, XLA copies each device's shard of a bfloat16 array even when it is donated.
    """
    return Indexable(*with_tiling(x, sharding, "at"))


def update_slice(
    x: ArrayLike,
    v: ArrayLike,
    start: ArrayLike,
    *,
    axis: int = 0,
    batch_axis: int = 0,
    sharding: ShardingLike | None = None,
) -> jax.Array:
    """`lax.dynamic_update_slice_in_dim` for a sharded array. It makes the promises of `at`.

    `start` may be traced. A negative one counts from the end, and it is then clamped so that `v` fits.
    It may be a vector, with a start for each index of `batch_axis`, as for a KV cache. `v` is then as long as `x` in
    every axis but `axis`.
    """
    array, tiling = with_tiling(x, sharding, "update_slice")
    update = as_array(v)
    axis = checked_axis(axis, array.ndim)
    if update.ndim != array.ndim or any(np.greater(update.shape, array.shape)):
        raise ValueError(
            f"an update of shape {update.shape} does not fit into {array.shape}; "
            "it needs the same rank, and no axis longer."
        )
    first = start if type(start) is int else as_array(start)
    if np.ndim(first):
        return _update_rows(array, update, first, axis, checked_axis(batch_axis, array.ndim), tiling)

    axes, operands = [], []
    for other, (count, length) in enumerate(zip(update.shape, array.shape, strict=True)):
        operand = index_operand(first if other == axis else 0, length)
        axes.append(FullSlice() if count == length else StridedSlice(count, clamped=True))
        operands.append(None if count == length else operand)
    selection = Selection(tuple(axes), update.shape, tuple(range(array.ndim)))
    return Indexed(array, tiling, selection, tuple(operands)).set(update)


def _update_rows(x: Any, v: Any, starts: Any, axis: int, batch_axis: int, tiling: Tiling) -> jax.Array:
    if batch_axis == axis or starts.shape != (x.shape[batch_axis],):
        raise ValueError(
            f"start must be one integer, the position along axis {axis}, or one for each index of another axis, "
            f"batch_axis; it has shape {starts.shape}, and batch_axis={batch_axis} has length {x.shape[batch_axis]}."
        )
    if not jnp.issubdtype(starts.dtype, jnp.integer):
        raise TypeError(f"start must hold integers, not {starts.dtype}.")
    if any(v.shape[other] != x.shape[other] for other in range(x.ndim) if other != axis):
        raise ValueError(f"an update of shape {v.shape} for each row of {x.shape} may be shorter only in axis {axis}.")
    write, length = _row_writer(tiling, axis, batch_axis), x.shape[axis]
    result: jax.Array = write(placed(x, tiling.sharding), _checked_update(v, x, "set"), index_operand(starts, length))
    return result


@functools.lru_cache(CACHED_PROGRAMS)
def _row_writer(tiling: Tiling, axis: int, batch_axis: int) -> Callable[..., Any]:
    along = axis - (batch_axis < axis)  # in a row

    def write_row(row: jax.Array, update: jax.Array, start: jax.Array) -> jax.Array:
        length, count = row.shape[along], update.shape[along]
        total = length * tiling.shards(axis)
        start = as_index_dtype(start, total, jnp)
        start = jnp.clip(jnp.where(start < 0, start + total, start), 0, total - count)
        if length == total:
            return jax.lax.dynamic_update_slice_in_dim(row, update, start, along)
        places = start + jnp.arange(count) - length * tiling.shard_index(axis)
        return row.at[(*[slice(None)] * along, jnp.where(places < 0, length, places))].set(update, mode="drop")

    def write(x: jax.Array, update: jax.Array, starts: jax.Array) -> Any:
        if not update.size:
            return constrained(x, tiling.sharding)
        partitions = [() if other == axis else names for other, names in enumerate(tiling.partitions)]
        in_specs = (tiling.spec, spec_of(partitions), spec_of([partitions[batch_axis]]))
        local = jax.vmap(write_row, (batch_axis, batch_axis, 0), batch_axis)
        return per_shard(local, tiling.mesh, in_specs, tiling.spec)(x, update.astype(x.dtype), starts)

    return program(write, tiling.sharding, tiling.mesh)


@dataclass(frozen=True, eq=False)
class Indexable:
    """What `at` returns."""

    x: Any
    tiling: Tiling

    __iter__ = None  # or Python would iterate by indexing, for ever

    def __getitem__(self, index: Any) -> "Indexed":
        return Indexed(self.x, self.tiling, *select(index, self.x.shape))


@dataclass(frozen=True, eq=False)
class Indexed:
    """What `at(x)[index]` returns."""

    x: Any
    tiling: Tiling
    selection: Selection
    operands: tuple[Any, ...]

    def set(self, v: ArrayLike) -> jax.Array:
        """`x` with `v` at the index. The winner among duplicate indices is unspecified."""
        return self._update(v, "set")

    def add(self, v: ArrayLike) -> jax.Array:
        """`x` with `v` added at the index, once for each duplicate."""
        return self._update(v, "add")

    def _update(self, v: Any, mode: Mode) -> jax.Array:
        update = _checked_update(v, self.x, mode)
        shape, target = np.shape(update), self.selection.shape
        fits = len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))
        if not fits and 0 not in target:
            raise ValueError(f"an update of shape {shape} cannot be broadcast to {target}, the shape of x[index].")
        write = _writer(self.selection, self.tiling, mode)
        result: jax.Array = write(placed(self.x, self.tiling.sharding), update, self.operands)
        return result


def _checked_update(v: Any, x: Any, mode: Mode) -> Any:
    if isinstance(v, jax.Array) and v.dtype == x.dtype:
        return v
    dtype = jnp.result_type(x.dtype)
    if type(v) is int and jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(v).astype(dtype)  # jit would take it for an int32, which 2**31 overflows
    update = v if type(v) in (bool, int, float, complex) else as_array(v)  # Python's numbers are weakly typed
    if jnp.result_type(dtype, update) != dtype:
        problem = f"an update of type {jnp.result_type(update)} cannot safely be cast to x's {dtype}"
        rounds_early = mode == "add" and not jnp.issubdtype(dtype, jnp.inexact)
        if rounds_early:
            raise TypeError(f"{problem}; convert it with astype.")
        warnings.warn(f"{problem}; convert it with astype.", FutureWarning, stacklevel=4)  # as x.at does
    return update


@functools.lru_cache(CACHED_PROGRAMS)
def _writer(selection: Selection, tiling: Tiling, mode: Mode) -> Callable[..., Any]:
    def write(x: jax.Array, update: jax.Array, operands: tuple[Any, ...]) -> Any:
        if 0 in selection.shape or not x.size:
            return constrained(x, tiling.sharding)
        if update.dtype != x.dtype:
            update = update.astype(x.dtype)
        update = jnp.expand_dims(update, range(len(selection.shape) - update.ndim))
        # Along a full slice each device needs only its own part of the update, which may be all that it has.
        partitions = [
            tiling.partitions[origin]
            if isinstance(origin, int) and selection.axes[origin] == FullSlice() and n > 1
            else ()
            for origin, n in zip(selection.origins, update.shape, strict=True)
        ]
        local = functools.partial(update_shard, selection=selection, tiling=tiling, mode=mode)
        in_specs = (tiling.spec, spec_of(partitions), PartitionSpec())
        return per_shard(local, tiling.mesh, in_specs, tiling.spec)(x, update, operands)

    return program(write, tiling.sharding, tiling.mesh)
