"""NumPy's indexing rules, reduced to one selection for each axis."""

import operator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.ops.spmd import as_array
from pipeline.ops.tiling import is_traced


@dataclass(frozen=True)
class FullSlice:
    """Every position, in order."""


@dataclass(frozen=True)
class StridedSlice:
    """`count` positions, `step` apart. The lowest is an operand, so moving a span compiles nothing."""

    count: int
    step: int = 1
    backwards: bool = False
    clamped: bool = False  # moved until it fits, where otherwise what sticks out is dropped


@dataclass(frozen=True)
class Points:
    """The positions in an integer array."""


@dataclass(frozen=True)
class Selection:
    """The static part of an index."""

    axes: tuple[FullSlice | StridedSlice | Points, ...]
    shape: tuple[int, ...]  # of x[index]
    origins: tuple[int | Literal["points", "new"], ...]  # for each axis of x[index], the axis of x that it runs along


def select(index: Any, shape: tuple[int, ...]) -> tuple[Selection, tuple[Any, ...]]:
    """An index as a selection and, for each axis, its operand: None, a span's start or an integer array."""
    entries = _entries(index, shape)
    axes: list[FullSlice | StridedSlice | Points] = []
    operands: list[Any] = []
    result: list[tuple[Any, int]] = []
    advanced: list[int] = []  # where integers and arrays stand among the entries
    points_at = 0
    for place, entry in enumerate(entries):
        axis = len(axes)
        if entry is None:
            result.append(("new", 1))
        elif isinstance(entry, slice):
            positions = _positions(entry, shape[axis])
            selected, start = _span(positions, shape[axis])
            result.append((axis, len(positions)))
            axes.append(selected)
            operands.append(start)
        elif entry is not Ellipsis:
            if not advanced:
                points_at = len(result)
            advanced.append(place)
            axes.append(Points() if np.ndim(entry) else StridedSlice(1))
            operands.append(index_operand(entry, shape[axis]))

    if advanced:
        # NumPy leaves the arrays' axes where the arrays stand if they are neighbours, and else puts them first.
        if advanced[-1] - advanced[0] >= len(advanced):
            points_at = 0
        lengths = _broadcast([np.shape(entries[place]) for place in advanced])
        result[points_at:points_at] = [("points", length) for length in lengths]
    selection = Selection(tuple(axes), tuple(length for _, length in result), tuple(origin for origin, _ in result))
    return selection, tuple(operands)


def index_dtype(length: int) -> np.dtype[Any]:
    """A type that holds every position along an axis, and the difference of two."""
    if length < 2**31 - 1:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(f"an axis of length {length:,} needs 64-bit indices; set jax_enable_x64.")
    return np.dtype(np.int64)


def index_operand(index: Any, length: int) -> Any:
    """An integer or integer array, ready to be passed to a program."""
    if isinstance(index, int):
        return np.asarray(max(-length - 1, min(index, length)), index_dtype(length))
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"an index must be an integer, not {index.dtype}; convert it with astype(int).")
    return index if isinstance(index, jax.Array) else as_index_dtype(index, length, np)


def as_index_dtype(index: Any, length: int, xp: Any) -> Any:
    """Indices in the working type. Those out of range stay so, which a plain cast would not ensure."""
    limits = np.iinfo(index.dtype)
    low, high = (np.asarray(bound, index.dtype) for bound in (max(-length - 1, limits.min), min(length, limits.max)))
    return xp.clip(index, low, high).astype(index_dtype(length))


def _entries(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """One entry for each axis, besides None and Ellipsis. The latter stays, since it separates arrays."""
    given = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    ellipses = sum(entry is Ellipsis for entry in given)
    if ellipses > 1:
        raise IndexError("an index can hold only one Ellipsis.")
    used = sum(entry.ndim if _is_mask(entry) else entry is not None and entry is not Ellipsis for entry in given)
    if used > len(shape):
        raise IndexError(f"too many indices: {used} for an array of rank {len(shape)}.")

    entries: list[Any] = []
    for entry in given if ellipses else [*given, Ellipsis]:
        if entry is Ellipsis:
            entries += [Ellipsis, *[slice(None)] * (len(shape) - used)]
        elif _is_mask(entry):
            axis = sum(earlier is not None and earlier is not Ellipsis for earlier in entries)
            entries += _true_positions(entry, shape[axis : axis + entry.ndim])
        else:
            entries.append(entry)
    return entries


def _entry(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice) or type(entry) is int:
        return entry
    array = as_array(entry)
    # NumPy reads an empty list as floats.
    return array.astype(int) if isinstance(entry, list | tuple | range) and not array.size else array


def _is_mask(entry: Any) -> bool:
    return bool(getattr(entry, "dtype", np.dtype(int)) == np.bool_)


def _true_positions(mask: Any, lengths: tuple[int, ...]) -> tuple[Any, ...]:
    unreadable = is_traced(mask) or (isinstance(mask, jax.Array) and not mask.is_fully_addressable)
    if unreadable or not mask.ndim:
        raise TypeError("a boolean index must be an array that the host can read; use jnp.where(mask, v, x) instead.")
    if mask.shape != lengths:
        raise IndexError(f"a boolean index of shape {mask.shape} does not match the axes {lengths} that it indexes.")
    return np.nonzero(np.asarray(mask))


def _positions(entry: slice, length: int) -> range:
    bounds = (entry.start, entry.stop, entry.step)
    if any(is_traced(bound) for bound in bounds):
        raise TypeError("a slice's bounds cannot be traced; use ops.update_slice(x, v, start) for a traced start.")
    return range(length)[slice(*(None if bound is None else operator.index(bound) for bound in bounds))]


def _span(positions: range, length: int) -> tuple[FullSlice | StridedSlice, Any]:
    if positions == range(length):
        return FullSlice(), None
    if len(positions) <= 1:
        return StridedSlice(len(positions)), index_operand(positions.start, length)
    lowest = min(positions[0], positions[-1])
    return StridedSlice(len(positions), abs(positions.step), positions.step < 0), index_operand(lowest, length)


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {shapes} cannot be broadcast together.") from None
