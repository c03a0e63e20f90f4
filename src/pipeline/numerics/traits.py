"""What an input's values tell of its meaning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.numerics.tolerance import chunks
from pipeline.program.dtypes import float_bits, upcast_type
from pipeline.runtime.outputs import Array

_SPARSE = 1 / 8  # fewer values than this among zeros are sources in a field, and more are a mask
_FEW_ZEROS = 0.01
_MASKED = -1e4  # what is added to a logit to leave it out
_SAMPLE = 64


@dataclass(frozen=True)
class Traits:
    kind: Literal["values", "count", "kept"]  # masks, ids, signs and keys are kept
    shape: Sequence[int] = ()
    largest: float = 0.0  # of the finite magnitudes
    sign: int = 1  # -1 if none is positive
    has_zeros: bool = False
    may_be_mask: bool = False  # one that hides nothing
    copies: bool = False  # the first axis has one for each device, as pmap takes them
    symmetric: bool = False  # in the last two axes
    constant_axes: Sequence[int] = ()
    sorted_axes: Sequence[int] = ()


def traits_of(leaf: jax.Array, devices: int, *, is_state: bool) -> Traits:
    """`is_state` says that the program returns an array for each of its type that it takes."""
    is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
    if not leaf.size or not (float_bits(leaf.dtype) or (is_integer and leaf.shape in ((), (1,), (devices,)))):
        return Traits("kept")
    values = np.asarray(leaf)
    if is_integer:
        return (
            Traits("count", leaf.shape, float(values.flat[0])) if (values == values.flat[0]).all() else Traits("kept")
        )
    zeros, ones, is_whole, least, most = _counted(values)
    lines = [_first_line(values, axis) for axis in range(values.ndim)]
    constant = tuple(n for n, line in enumerate(lines) if (line == line[0]).all() and _is_constant(values, n))
    is_uniform, others = len(constant) == values.ndim, values.size - zeros
    if is_whole and not is_uniform:
        is_one_hot = values.ndim > 1 and others == ones == values.size // values.shape[-1] and not is_state
        if others >= _SPARSE * values.size or is_one_hot or least <= _MASKED:
            return Traits("kept")
    return Traits(
        kind="values",
        shape=leaf.shape,
        largest=max(-least, most),
        sign=-1 if least < 0 and most <= 0 else 1,
        has_zeros=zeros >= _FEW_ZEROS * values.size,
        may_be_mask=is_whole and ones == values.size and not is_state,
        copies=devices > 1 and leaf.shape[:1] == (devices,) and 0 in constant,
        symmetric=not is_uniform and _is_symmetric(values),
        constant_axes=constant,
        sorted_axes=tuple(n for n, line in enumerate(lines) if n not in constant and _is_sorted(line)),
    )


def _counted(values: Array) -> tuple[int, int, bool, float, float]:
    """Its zeros and ones, whether all are whole numbers, and the least and greatest of the finite ones."""
    flat, zeros, ones, is_whole, least, most = values.reshape(-1), 0, 0, True, 0.0, 0.0
    for part in chunks(flat.size):
        chunk = np.abs(flat[part]) if np.iscomplexobj(flat) else np.asarray(flat[part], upcast_type(flat.dtype))
        zeros += chunk.size - int(np.count_nonzero(chunk))
        if is_whole := is_whole and bool((chunk == np.rint(chunk)).all()):
            ones += int(np.count_nonzero(chunk == 1))
        low, high = float(chunk.min()), float(chunk.max())
        if not math.isfinite(high - low):
            finite = np.isfinite(chunk)
            masks = is_whole and low == -np.inf
            low, high = _MASKED if masks else chunk.min(initial=0, where=finite), chunk.max(initial=0, where=finite)
        least, most = min(least, float(low)), max(most, float(high))
    return zeros, ones, is_whole, least, most


def _first_line(values: Array, axis: int) -> Array:
    return np.asarray(np.moveaxis(values, axis, -1)[(0,) * (values.ndim - 1)].real, np.float64)


def _is_constant(values: Array, axis: int) -> bool:
    return bool((values == values.take([0], axis)).all())


def _is_sorted(line: Array) -> bool:
    return bool((line[1:] >= line[:-1]).all() or (line[1:] <= line[:-1]).all())


def _is_symmetric(values: Array) -> bool:
    """As far as a corner shows."""
    if values.ndim < 2 or values.shape[-1] != values.shape[-2]:
        return False
    corner = np.abs(values[(0,) * (values.ndim - 2)][:_SAMPLE, :_SAMPLE].astype(np.complex128))
    return bool(np.allclose(corner, corner.T, rtol=1e-2, atol=0))
