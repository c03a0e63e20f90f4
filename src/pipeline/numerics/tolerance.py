"""How far a block of a result is from the reference, and how far it may be. docs/checking.md gives the reasons.

The noise comes from up to 16 runs of the reference, the last four with every sum taken in parts. An element is allowed
4 times the furthest that any of its leaf moved, but at most 1,000 times its own movement, so that a huge neighbour
excuses nothing. Equal values move alike, and whole numbers that are compared or rounded stay, so that ties, masks and
ids keep their meaning.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from pipeline.program.dtypes import epsilon
from pipeline.runtime.outputs import Array, Output

# Allowed whatever the noise, in units of the type's epsilon, by its width in bits.
_EPSILONS = {16: 2, 32: 32, 64: 4096}
NOISE_FACTOR = 4
# An element is allowed its leaf's noise only up to this many times its own, so a huge neighbour excuses nothing.
_OWN_NOISE_FACTOR = 1000
# In low precision, rounding carries no more than this share of the elements beyond this many times their own noise.
_STRAYS, _CLOSE_NOISE_FACTOR = 0.02, 1.5
# Varied inputs are compared many times, and nobody chose them to be well conditioned.
_VARIED_FACTOR, _VARIED_STRAYS = 8, 0.001
_LOW_PRECISION = ("coarse", "loose", "close")
_CHUNK = 1 << 17


@dataclass(frozen=True)
class Noise:
    """How far each element of a leaf has been seen to move when only the rounding changed."""

    elements: Array

    @cached_property
    def largest(self) -> float:
        return float(self.elements.max(initial=0))

    @cached_property
    def moved(self) -> int:
        return int(np.count_nonzero(self.elements))

    @cached_property
    def typical(self) -> float:
        moved = self.elements[self.elements > 0]
        return float(np.median(moved)) if moved.size else 0.0


@dataclass(frozen=True)
class Rule:
    """What an element is allowed. The last three are for results that were computed in a low-precision type.

    `coarse` follows an upcast check, and is after gross errors only. Without one, what fails `loose` is an error, and
    what passes `close` is rounding.
    """

    kind: Literal["full", "fixed", "coarse", "loose", "close"] = "full"
    rtol: float = 0.0  # the user's, or the low-precision type's epsilon
    atol: float = 0.0
    varied: bool = False

    def strays(self, elements: int) -> int:
        """How many of a block's elements may be beyond their allowance."""
        return max(1, int(_STRAYS * elements)) if self.kind == "close" else 0

    def flips(self, elements: int, noise: Noise | None) -> int:
        """The same for a leaf of integers. Others than those that were seen to move may, but no more of them."""
        moved = noise.moved if noise and self.kind in _LOW_PRECISION else 0
        return max(moved, int(_VARIED_STRAYS * elements) if self.varied else 0)

    def allowance(self, expected: Array, noise: Noise | None, own: Array | None, scale: float = 0.0) -> Array:
        """`own` is the noise of these elements, and `scale` the root mean square of their leaf."""
        if not jnp.issubdtype(expected.dtype, jnp.inexact):
            if self.kind not in _LOW_PRECISION or noise is None or own is None:
                return np.zeros(expected.shape)
            return np.where(own > 0, NOISE_FACTOR * noise.largest, 0.0)
        size = magnitude(expected)
        if self.varied and self.kind in ("full", "fixed"):
            return _VARIED_FACTOR * self._of_floats(expected, size + scale, noise, own, scale)
        return self._of_floats(expected, size, noise, own, scale)

    def _of_floats(self, expected: Array, size: Array, noise: Noise | None, own: Array | None, scale: float) -> Array:
        if self.kind == "fixed":
            return self.atol + self.rtol * size
        info, eps = jnp.finfo(expected.dtype), epsilon(expected.dtype)
        # Below the smallest normal number some devices flush to zero. Half precision's is too large to waive.
        floor = float(info.tiny) if float(info.tiny) < 1e-30 else float(info.smallest_subnormal)
        if self.kind == "full":
            allowed: Array = np.maximum(_EPSILONS.get(info.bits, 1) * eps * size, floor)
            if noise is None or own is None:
                return allowed
            own = np.maximum(own, eps * size)
            cap = min(_OWN_NOISE_FACTOR, eps**-0.5) * np.where(own > 0, own, noise.typical * eps**0.25)
            return np.asarray(np.maximum(allowed, np.minimum(NOISE_FACTOR * noise.largest, cap)))
        if self.kind == "close":
            return np.asarray(np.maximum(2 * self.rtol * size + floor, 0 if own is None else _CLOSE_NOISE_FACTOR * own))
        part = math.sqrt(self.rtol) if self.kind == "coarse" else 2 * self.rtol
        allowed = np.maximum(part * (size + scale) + floor, NOISE_FACTOR * noise.largest if noise else 0)
        # Where only the reference overflows, the upcast check has shown that the result is the better one.
        return np.where(np.isfinite(expected) | (self.kind == "loose"), allowed, np.inf)


@dataclass(frozen=True)
class Gap:
    """Between two versions of an array."""

    length: float = 0.0  # Euclidean
    largest: float = 0.0

    @classmethod
    def of(cls, distances: Array) -> "Gap":
        with np.errstate(over="ignore"):
            return cls(math.sqrt(float(np.square(distances).sum())), float(distances.max(initial=0)))

    @classmethod
    def joined(cls, parts: Iterable["Gap"]) -> "Gap":
        """Of an array, from those of its parts."""
        parts = [cls(), *parts]
        return cls(math.hypot(*(part.length for part in parts)), max(part.largest for part in parts))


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
    gap: Gap


def distance(actual: Array, expected: Array) -> Array:
    """Element by element. Equal infinities and two NaNs agree."""
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        # Exact for 64-bit integers, which floats cannot tell apart.
        gap = np.maximum(actual, expected).astype(np.uint64) - np.minimum(actual, expected).astype(np.uint64)
        return np.asarray(gap, np.float64)
    actual, expected = in_double(actual), in_double(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.asarray(np.abs(actual - expected))
    if np.isfinite(gap).all():
        return gap
    agree = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(agree, 0.0, np.where(np.isnan(gap), np.inf, gap))


def finite_gap(first: Array, second: Array) -> Gap:
    first, second = first.reshape(-1), second.reshape(-1)
    distances = (distance(first[part], second[part]) for part in chunks(first.size))
    return Gap.joined(Gap.of(np.where(np.isfinite(each), each, 0)) for each in distances)


def gaps(first: Sequence[Output], second: Sequence[Output]) -> dict[str, Gap]:
    """Between two results on one device."""
    pairs = zip(first, second, strict=True)
    return {a.path: finite_gap(a.blocks[0].data, b.blocks[0].data) for a, b in pairs if a.shape == b.shape}


def magnitude(values: Array) -> Array:
    """Absolute values, with 0 for those that are not finite."""
    size = np.abs(in_double(values))
    return np.where(np.isfinite(size), size, 0.0)


def extent(values: Array) -> Gap:
    """From zero, for the finite values."""
    flat = values.reshape(-1)
    return Gap.joined(Gap.of(magnitude(flat[part])) for part in chunks(flat.size))


def deviation(
    actual: Array, expected: Array, region: tuple[slice, ...], noise: Noise | None, rule: Rule, scale: float = 0.0
) -> Deviation:
    """`actual` against that region of the whole leaf `expected`."""
    window: Any = (*region, ...)
    got, wanted = actual.reshape(-1), expected[window].reshape(-1)
    own_noise = None if noise is None else noise.elements[window].reshape(-1)
    worst, place, offenders, total, parts = (False, 0.0, 0.0), None, 0, 0.0, []
    for part in chunks(got.size):
        if place is not None and np.array_equal(got[part], wanted[part]):
            continue
        error = distance(got[part], wanted[part])
        allowed = rule.allowance(wanted[part], noise, None if own_noise is None else own_noise[part], scale)
        beyond = error > allowed
        error = np.where(np.isinf(allowed), 0.0, error)
        at = int(np.argmax(np.where(beyond, error, -1) if beyond.any() else error))
        offenders, total = offenders + int(beyond.sum()), total + float(error.sum())
        parts.append(Gap.of(error))
        if place is None or (beyond[at], error[at]) > worst[:2]:
            bound = float(allowed[at]) if np.isfinite(allowed[at]) else 0.0
            worst, place = (bool(beyond[at]), float(error[at]), bound), part.start + at
    if place is None:
        return Deviation(0, 0.0, 0.0, (), None, None, 0.0, Gap())
    within = np.unravel_index(place, actual.shape)
    index = tuple(int(offset) + part.start for offset, part in zip(within, region, strict=False))
    return Deviation(offenders, worst[1], worst[2], index, got[place], wanted[place], total, Gap.joined(parts))


def chunks(size: int) -> Iterable[slice]:
    """To bound the float64 temporaries."""
    return (slice(start, min(size, start + _CHUNK)) for start in range(0, size, _CHUNK))


def in_double(values: Array) -> Array:
    return values.astype(np.complex128 if np.iscomplexobj(values) else np.float64)
