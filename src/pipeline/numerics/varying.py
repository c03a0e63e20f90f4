"""Inputs derived from the given ones, on which a fault shows that a first step would hide.

An element's new value follows from its old one and its place in the whole array, so every layout gets the same.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from pipeline.numerics.traits import Traits
from pipeline.program.perturb import mixed
from pipeline.program.uses import Uses
from pipeline.runtime.outputs import Array, Bounds, bounds_of
from pipeline.wording import listed

_FILL = 2.0**-4  # of a leaf's largest value, or of 1
_FAR = 2.0**10
_MOST_GROUPS = 3  # of arguments, which are scaled one at a time: a clip does not trigger if the weights grow as well
_STEPS = (1000, 3, 1, 7, 15)  # past a warm-up; then short of a schedule's end, and before usual intervals
_SLIGHT, _STEEP = 0.5, 4.0  # in octaves. Values only shrink, so that probabilities and time steps stay valid.


@dataclass(frozen=True)
class _Change:
    """Of one leaf."""

    seed: int
    fill: float = 0.0  # about what its zeros become
    copies: bool = False  # the first axis holds one for each device, and they stay equal
    symmetric: bool = False
    uneven: tuple[int, ...] = ()  # the axes along which it is scaled
    octaves: float = 0.0
    ordered: bool = False  # by a rising ramp alone
    factor: float = 1.0
    infinite: bool = False  # in one element
    advance: int = 0

    def applied(self, block: Array, bounds: Bounds, shape: Sequence[int]) -> Array:
        if self.advance:
            return np.asarray(block + min(self.advance, np.iinfo(block.dtype).max // 8), block.dtype)
        values = block.astype(block.dtype if block.dtype.itemsize >= 4 else np.float32)
        places = np.ix_(*(np.arange(*bound, dtype=np.uint32) for bound in bounds))
        if self.fill:
            np.copyto(values, self._filling(places), where=values == 0)
        for axis in self.uneven:
            values *= self._ramp(places[axis], shape[axis], axis)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.factor != 1:
                values *= self.factor
            within = [5 * length // 8 - start for length, (start, _) in zip(shape, bounds, strict=True)]
            if self.infinite and all(0 <= n < length for n, length in zip(within, values.shape, strict=True)):
                values[tuple(within)] = np.inf
            return values.astype(block.dtype, copy=False)

    def _filling(self, places: Sequence[Array]) -> Array:
        hashes = [self._hash(place, axis).astype(np.uint16) for axis, place in enumerate(places)][self.copies :]
        total = functools.reduce(np.add, hashes, np.zeros((), np.uint16))  # it wraps, so that it has a high rank
        return np.asarray(total * np.float32(self.fill / 2**16) + np.float32(self.fill / 2))

    def _ramp(self, place: Array, length: int, axis: int) -> Array:
        """Each leaf's runs its own way, or a ratio of two would stay as it was."""
        along = (place + 1) / length
        if not self.ordered:
            along = 0.75 * (along if self.seed % 2 else 1 - along) + 0.25 * self._hash(place, axis) / 2**32
        # Rounded, so that the last bit of a processor's exp2 cannot set two processes apart.
        exponents = np.rint(256 * along)
        return np.asarray(_factors(self.octaves / len(self.uneven))[exponents.astype(np.intp)])

    def _hash(self, place: Array, axis: int) -> Array:
        own = -1 if self.symmetric and axis >= place.ndim - 2 else axis
        hashed: Array = mixed(place + np.uint32((self.seed * 7919 + own + 1) * 0x9E3779B9 % 2**32))
        return hashed


@functools.cache
def _factors(octaves: float) -> Array:
    return np.array([2 ** (octaves * (step / 256 - 1)) for step in range(257)], np.float32)


@dataclass(frozen=True)
class Variation:
    words: str  # they follow "with"
    changes: Mapping[int, _Change]  # by position
    is_gentle: bool = False  # so that code which serves the given inputs should serve these
    overflows: bool = False

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(repr(self.changes).encode()).hexdigest()[:12]

    def drawn_again(self) -> "Variation":
        return replace(self, changes={n: replace(each, seed=each.seed + 2**10) for n, each in self.changes.items()})

    def on_host(self, leaves: Sequence[Array]) -> list[Array]:
        return [
            self.changes[n].applied(x, tuple((0, length) for length in x.shape), x.shape) if n in self.changes else x
            for n, x in enumerate(leaves)
        ]

    def on_devices(self, position: int, array: jax.Array) -> jax.Array:
        """Through the host, where it takes no compile."""
        if (change := self.changes.get(position)) is None:
            return array
        blocks = {bounds_of(shard.index, array.shape): shard.data for shard in array.addressable_shards}

        @functools.cache
        def changed(bounds: Bounds) -> Array:
            return change.applied(np.asarray(blocks[bounds]), bounds, array.shape)

        return jax.make_array_from_callback(
            array.shape, array.sharding, lambda index: changed(bounds_of(index or (), array.shape))
        )


def variations(
    leaves: Sequence[Traits], arguments: Sequence[str], uses: Sequence[Uses], *, keep_order: bool
) -> list[Variation]:
    """The gentlest first. `arguments` names the one that each leaf belongs to.

    A function that is compared with another may rely on the order of its values and on the zeros among them.
    """
    indices = frozenset[int]().union(*(each.indices for each in uses))
    counters = frozenset[int]().union(*(each.counters for each in uses))
    ending = frozenset[int]().union(*(each.ending_loops for each in uses))
    numbers = frozenset[int]().union(*(each.in_arithmetic for each in uses))
    floats = {n: leaf for n, leaf in enumerate(leaves) if leaf.kind == "values" and n not in indices}
    counts = {n: leaf for n, leaf in enumerate(leaves) if leaf.kind == "count" and n not in indices | ending}
    steps = [n for n, leaf in counts.items() if n in counters or (not leaf.largest and n in numbers)]

    def changes(number: int, octaves: float) -> dict[int, _Change]:
        advanced = {n: _Change(n, advance=_STEPS[number % len(_STEPS)]) for n in steps}
        return advanced | {n: _change(n, leaf, octaves, keep_order=keep_order) for n, leaf in floats.items()}

    def listing() -> Iterator[Variation]:
        first = changes(0, _SLIGHT)
        done = {
            "zeros filled": any(each.fill for each in first.values()),
            "counters advanced": steps,
            "values made slightly uneven": any(each.uneven for each in first.values()),
        }
        yield Variation(listed([words for words, is_done in done.items() if is_done]), first, is_gentle=True)
        yield Variation("values that rise steeply along each axis", changes(1, _STEEP))
        # Far from the given values, a solver may never reach its tolerance.
        arrays = [n for n, leaf in floats.items() if math.prod(leaf.shape) > 1 and n not in ending]
        names = list(dict.fromkeys(arguments[n] for n in arrays))
        groups = [names[start::_MOST_GROUPS] for start in range(min(len(names), _MOST_GROUPS))]
        wanted: list[tuple[str, Sequence[str], float]] = []
        if any(each.has_thresholds for each in uses):
            wanted += [(f"{listed(group[:3])} {_FAR:,.0f} times as large", group, _FAR) for group in groups]
            wanted += [(f"arrays {_FAR:,.0f} times as small", names, 1 / _FAR)] if names else []
        if any(each.tests_for_overflow for each in uses):
            wanted += [(f"an infinity in {listed(group[:3])}", group, math.inf) for group in groups]
        for number, (words, group, factor) in enumerate(wanted, 2):
            base, overflows = changes(number, _SLIGHT), factor == math.inf
            own = [n for n in arrays if arguments[n] in group]
            changed = {n: replace(base[n], infinite=overflows, factor=1 if overflows else factor) for n in own}
            yield Variation(words, base | changed, overflows=overflows)

    effective = (replace(each, changes=_effective(each.changes)) for each in listing())
    return [each for each in effective if each.changes]


def _change(position: int, leaf: Traits, octaves: float, *, keep_order: bool) -> _Change:
    axes = [axis for axis, length in enumerate(leaf.shape) if length > 1 and not (axis == 0 and leaf.copies)]
    if math.prod(leaf.shape[leaf.copies :]) == 1:
        axes = []
    elif keep_order:
        axes = [axis for axis in axes if axis not in leaf.sorted_axes]
        axes = [axis for axis in axes if (axis in leaf.constant_axes and not leaf.may_be_mask) or octaves > _SLIGHT]
    fills = not leaf.largest or (leaf.has_zeros and not keep_order)
    return _Change(
        seed=position,
        fill=leaf.sign * _FILL * (leaf.largest or 1) if fills else 0.0,
        copies=leaf.copies,
        symmetric=leaf.symmetric,
        uneven=tuple(axes),
        octaves=octaves,
        ordered=keep_order and octaves == _SLIGHT,
    )


def _effective(changes: Mapping[int, _Change]) -> dict[int, _Change]:
    return {n: c for n, c in changes.items() if c.fill or c.uneven or c.factor != 1 or c.infinite or c.advance}
