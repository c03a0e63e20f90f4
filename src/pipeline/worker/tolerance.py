"""How far a block of a result is from the reference, and how far it may be. docs/checking.md gives the reasons."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from pipeline.worker.outputs import Array

# Allowed whatever the noise, in units of the type's epsilon, by its width in bits.
_EPSILONS = {16: 2, 32: 32, 64: 4096}
_NOISE_FACTOR = 4
# An element is allowed its leaf's noise only up to this many times its own, so a huge neighbour excuses nothing.
_OWN_NOISE_FACTOR = 1000
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Noise:
    """How far each element of a leaf has been seen to move when only the rounding changed."""

    elements: Array
    largest: float
    typical: float

    @classmethod
    def of(cls, elements: Array) -> "Noise":
        moved = elements[elements > 0]
        return cls(elements, float(moved.max(initial=0)), float(np.median(moved)) if moved.size else 0.0)


@dataclass(frozen=True)
class Deviation:
    """The element that is furthest out: among those beyond their tolerance, if there are any."""

    offenders: int
    error: float  # infinite for a NaN or an infinity that the other side lacks
    tolerance: float
    index: tuple[int, ...]
    actual: Any
    expected: Any
    total_error: float

    @property
    def severity(self) -> tuple[bool, float]:
        return self.offenders > 0, self.error


def distance(actual: Array, expected: Array) -> Array:
    """Element by element. Equal infinities and two NaNs agree."""
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        # Exact for 64-bit integers, which floats cannot tell apart.
        gap = np.maximum(actual, expected).astype(np.uint64) - np.minimum(actual, expected).astype(np.uint64)
        return np.asarray(gap, np.float64)
    actual, expected = _widened(actual), _widened(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(actual - expected)
    agree = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(agree, 0.0, np.where(np.isnan(gap), np.inf, gap))


def magnitude(values: Array) -> Array:
    """Absolute values, with 0 for those that are not finite."""
    return np.asarray(np.nan_to_num(np.abs(_widened(values)), nan=0.0, posinf=0.0))


def deviation(
    actual: Array, expected: Array, region: tuple[slice, ...], noise: Noise | None, fixed: dict[str, float] | None
) -> Deviation:
    """`actual` against that region of the whole leaf `expected`."""
    window: Any = (*region, ...)
    got, wanted = actual.reshape(-1), expected[window].reshape(-1)
    own_noise = None if noise is None else noise.elements[window].reshape(-1)
    worst, place, offenders, total = (False, 0.0, 0.0), None, 0, 0.0
    for start in range(0, got.size, _CHUNK):  # in chunks, to bound the float64 temporaries
        part = slice(start, start + _CHUNK)
        if place is not None and np.array_equal(got[part], wanted[part]):
            continue
        error = distance(got[part], wanted[part])
        allowed = _allowance(wanted[part], noise, None if own_noise is None else own_noise[part], fixed)
        beyond = error > allowed
        at = int(np.argmax(np.where(beyond, error, -1) if beyond.any() else error))
        offenders, total = offenders + int(beyond.sum()), total + float(error.sum())
        if place is None or (beyond[at], error[at]) > worst[:2]:
            worst, place = (bool(beyond[at]), float(error[at]), float(allowed[at])), start + at
    if place is None:
        return Deviation(0, 0.0, 0.0, (), None, None, 0.0)
    within = np.unravel_index(place, actual.shape)
    index = tuple(int(offset) + part.start for offset, part in zip(within, region, strict=False))
    return Deviation(offenders, worst[1], worst[2], index, got[place], wanted[place], total)


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def _allowance(expected: Array, noise: Noise | None, own_noise: Array | None, fixed: dict[str, float] | None) -> Array:
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        return np.zeros(expected.shape)
    size = magnitude(expected)
    if fixed is not None:
        return fixed["atol"] + fixed["rtol"] * size
    info, eps = jnp.finfo(expected.dtype), epsilon(expected.dtype)
    # Below the smallest normal number some devices flush to zero. Half precision's is too large to waive.
    floor = float(info.tiny) if float(info.tiny) < 1e-30 else float(info.smallest_subnormal)
    allowed: Array = np.maximum(_EPSILONS.get(info.bits, 1) * eps * size, floor)
    if noise is None or own_noise is None:
        return allowed
    own = np.maximum(own_noise, eps * size)
    cap = min(_OWN_NOISE_FACTOR, eps**-0.5) * np.where(own > 0, own, noise.typical * eps**0.25)
    return np.asarray(np.maximum(allowed, np.minimum(_NOISE_FACTOR * noise.largest, cap)))


def _widened(values: Array) -> Array:
    return values.astype(np.complex128 if np.iscomplexobj(values) else np.float64)
