"""One device's part of an update: write what falls into its shard, and drop the rest."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from pipeline.ops.indexing import FullSlice, Points, Selection, StridedSlice, as_index_dtype
from pipeline.ops.tiling import Tiling

Mode = Literal["set", "add"]


def update_shard(
    shard: jax.Array, update: jax.Array, operands: tuple[Any, ...], *, selection: Selection, tiling: Tiling, mode: Mode
) -> jax.Array:
    """`update` has the rank of `x[index]`, and is sharded like `x` along the axes that are selected by `:`."""
    positions = [
        _local(operand, selected, shard.shape[axis], tiling, axis)
        for axis, (selected, operand) in enumerate(zip(selection.axes, operands, strict=True))
    ]
    update = _in_axis_order(update, selection)
    is_box = all(
        isinstance(axis, FullSlice) or (isinstance(axis, StridedSlice) and axis.step == 1) for axis in selection.axes
    )
    if is_box and not jnp.issubdtype(shard.dtype, jax.dtypes.prng_key):  # random keys cannot be padded
        return _write_box(shard, update, positions, selection, mode)
    return _scatter(shard, update, positions, selection, mode)


def _local(operand: Any, selected: FullSlice | StridedSlice | Points, size: int, tiling: Tiling, axis: int) -> Any:
    """Positions counted from the start of this device's shard."""
    if isinstance(selected, FullSlice):
        return None
    length = size * tiling.shards(axis)
    index = as_index_dtype(operand, length, jnp)
    index = jnp.where(index < 0, index + length, index)
    if isinstance(selected, StridedSlice) and selected.clamped:
        index = jnp.clip(index, 0, length - selected.count)
    return index - jnp.asarray(tiling.shard_index(axis), index.dtype) * size


def _in_axis_order(update: jax.Array, selection: Selection) -> jax.Array:
    """The index arrays' axes first, then one for each other axis of `x`, ascending. Broadcast axes keep length 1."""
    points = [place for place, origin in enumerate(selection.origins) if origin == "points"]
    lengths = dict(zip(selection.origins, update.shape, strict=True))
    others = [axis for axis, selected in enumerate(selection.axes) if not isinstance(selected, Points)]
    update = jnp.moveaxis(update, points, range(len(points)))
    update = update.reshape(update.shape[: len(points)] + tuple(lengths.get(axis, 1) for axis in others))
    backwards = [place for place, axis in enumerate(others) if getattr(selection.axes[axis], "backwards", False)]
    return lax.rev(update, [len(points) + place for place in backwards])


def _write_box(
    shard: jax.Array, update: jax.Array, starts: list[jax.Array], selection: Selection, mode: Mode
) -> jax.Array:
    """Read a window the size of the update, change the part that the update covers, and write it back."""
    spans = {axis: selected for axis, selected in enumerate(selection.axes) if isinstance(selected, StridedSlice)}
    window = tuple(min(spans[axis].count, size) if axis in spans else size for axis, size in enumerate(shard.shape))
    corner: list[Any] = [0] * shard.ndim
    covered = jnp.ones(window, bool)
    for axis, span in spans.items():
        width = window[axis]
        corner[axis] = jnp.clip(starts[axis], 0, shard.shape[axis] - width)
        shift = corner[axis] - starts[axis]  # where in the update the window starts
        source = shift + lax.broadcasted_iota(shift.dtype, window, axis)
        covered &= (source >= 0) & (source < span.count)
        if update.shape[axis] > 1:
            # The margins, which XLA never builds, keep dynamic_slice from clamping a window that overhangs.
            margins = [(width, width, 0) if other == axis else (0, 0, 0) for other in range(shard.ndim)]
            update = lax.pad(update, jnp.zeros((), update.dtype), margins)
            update = lax.dynamic_slice_in_dim(update, shift + width, width, axis, allow_negative_indices=False)
    corner = _of_one_type(corner)
    old = lax.dynamic_slice(shard, corner, window, allow_negative_indices=False)
    new = jnp.where(covered, update if mode == "set" else old + update, old)
    return lax.dynamic_update_slice(shard, new, corner, allow_negative_indices=False)


def _scatter(
    shard: jax.Array, update: jax.Array, positions: list[jax.Array], selection: Selection, mode: Mode
) -> jax.Array:
    """One scatter that drops what is out of range. Full slices are its window; other axes span a grid of indices."""
    points = tuple(n for n, origin in zip(selection.shape, selection.origins, strict=True) if origin == "points")
    shape, grid, window_axes = list(points), list(points), []
    coordinates: list[tuple[Any, int]] = []  # for each axis, its positions and the grid's axis that they end on
    for axis, selected in enumerate(selection.axes):
        if isinstance(selected, Points):
            coordinates.append((positions[axis], len(points)))
        elif isinstance(selected, FullSlice):
            # Indexing every axis, if only with 0, spares XLA from transposing the shard.
            coordinates.append((0, 0))
            window_axes.append(len(shape))
            shape.append(shard.shape[axis])
        else:
            reach = min(selected.count, -(-shard.shape[axis] // selected.step))  # the most that one shard can hold
            first = jnp.clip(-(positions[axis] // selected.step), 0, selected.count - reach)
            if update.shape[len(shape)] > 1:
                update = lax.dynamic_slice_in_dim(update, first, reach, len(shape))
            shape.append(reach)
            grid.append(reach)
            steps = first + jnp.arange(reach, dtype=first.dtype)
            coordinates.append((positions[axis] + steps * selected.step, len(grid)))

    columns = [
        jnp.broadcast_to(column.reshape(column.shape + (1,) * (len(grid) - end)), grid)
        for column, (_, end) in zip(_of_one_type([column for column, _ in coordinates]), coordinates, strict=True)
    ]
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(window_axes),
        inserted_window_dims=tuple(axis for axis, kind in enumerate(selection.axes) if not isinstance(kind, FullSlice)),
        scatter_dims_to_operand_dims=tuple(range(shard.ndim)),
    )
    scatter: Any = lax.scatter if mode == "set" else lax.scatter_max if shard.dtype == bool else lax.scatter_add
    indices, update = jnp.stack(columns, -1), jnp.broadcast_to(update, shape)
    result: jax.Array = scatter(shard, indices, update, numbers, unique_indices=not points, mode="drop")
    return result


def _of_one_type(indices: list[jax.Array]) -> list[jax.Array]:
    return [jnp.asarray(index, jnp.result_type(*indices)) for index in indices]
