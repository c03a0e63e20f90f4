"""A few numbers for each input and output, from which `compare` can tell how far two runs' values are apart.

Each element is added to one of eight sums, with a weight that follows from its place in the whole array (a count
sketch). Two arrays' sums are then about as far apart as the arrays, however either was laid out.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import jax
import numpy as np

from pipeline.numerics.comparison import Comparison
from pipeline.numerics.problem import Candidate, Problem
from pipeline.program.dtypes import Precision, epsilon, float_bits, upcast_type
from pipeline.program.perturb import mixed
from pipeline.results.records import Fingerprint, Fingerprints
from pipeline.runtime.outputs import Array, Bounds, Output, Shard, to_host
from pipeline.runtime.process_group import ProcessGroup

_SUMS = 8
_CHUNK = 1 << 16  # small enough for the cache
_MOST_OF_AN_INPUT = 1 << 20  # elements
# Rounding is taken to reach this many times what was seen of it, and at least this many epsilons of a wide type.
_MARGIN, _EPSILONS = 3, 256
_OWN_ROUNDING = 1e-12  # of the sums, whose order depends on the layout
_LARGEST = 1e140  # beyond which sums of squares overflow

_inputs_of: WeakKeyDictionary[Problem, list[Fingerprint]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Sketch:
    sums: Array
    squares: float = 0.0
    not_finite: int = 0

    def __add__(self, other: "_Sketch") -> "_Sketch":
        return _Sketch(self.sums + other.sums, self.squares + other.squares, self.not_finite + other.not_finite)


_EMPTY = _Sketch(np.zeros(_SUMS))


def of_comparison(comparison: Comparison) -> list[Fingerprint]:
    """Of the outputs that were judged, with the rounding that the check saw in them."""
    leaves, prints = comparison.judgement.leaves, []
    coarse = comparison.low_precision_types if comparison.rounds_coarsely else ()
    if not leaves or comparison.rule.kind == "coarse":
        return unjudged(comparison.outputs, coarse, comparison.problem.ranks)
    for output, sketch in zip(comparison.outputs, _sketches(comparison.outputs, comparison.problem.ranks), strict=True):
        leaf = leaves[output.path]
        seen = max(
            leaf.sensitivity.length, 0.0 if leaf.wrong or not math.isfinite(leaf.gap.length) else leaf.gap.length
        )
        if float_bits(output.dtype):
            least = epsilon(coarse[0]) if coarse else _EPSILONS * epsilon(output.dtype)
            rounding = max(_MARGIN * seen, least * math.sqrt(sketch.squares))
        else:  # each element that flips counts about once, however far
            rounding = 2 * _MARGIN * seen / max(1.0, leaf.sensitivity.largest, 0.0 if leaf.wrong else leaf.gap.largest)
        prints.append(_written(output.path, sketch, rounding))
    return prints


def unjudged(
    outputs: Sequence[Output], low_precision_types: Sequence[Precision], ranks: ProcessGroup
) -> list[Fingerprint]:
    """With nothing known of the rounding, half of the digits are put down to it."""
    prints = []
    for output, sketch in zip(outputs, _sketches(outputs, ranks), strict=True):
        types = [*low_precision_types, *([output.dtype] if float_bits(output.dtype) else [])]
        part = math.sqrt(max(map(epsilon, types), default=0.0))
        prints.append(_written(output.path, sketch, part * math.sqrt(sketch.squares)))
    return prints


def completed(outputs: list[Fingerprint], comparison: Comparison | None, candidate: Candidate) -> Fingerprints:
    """With the inputs', and with what tells whether the program's rounded constants changed."""
    problem, executable = candidate.problem, candidate.executable
    if problem not in _inputs_of:
        named = list(map(_sampled, executable.inputs.paths, problem.input_cache.placed(executable)))
        _inputs_of[problem] = [
            _written(leaf.path, sketch, _input_rounding(leaf) * math.sqrt(sketch.squares))
            for leaf, sketch in zip(named, _sketches(named, problem.ranks), strict=True)
        ]
    constants = sorted(map(repr, comparison.upcast.constants)) if comparison and comparison.upcast else []
    return Fingerprints(
        inputs=_inputs_of[problem],
        outputs=outputs,
        constants=hashlib.sha256(repr(constants).encode()).hexdigest()[:8] if constants else None,
        constants_rounding=0.75 * epsilon(comparison.low_precision_types[0]) if comparison and constants else None,
    )


def _sampled(path: str, leaf: jax.Array) -> Output:
    """Of a large input, evenly spaced slices along its longest axis: the rest need not leave the devices."""
    stride, axis = math.ceil(leaf.size / _MOST_OF_AN_INPUT), int(np.argmax(leaf.shape or [0]))
    blocks = {}
    for shard in leaf.addressable_shards:
        bounds = [part.indices(length)[:2] for part, length in zip(shard.index, leaf.shape, strict=False)]
        if (region := tuple(bounds)) not in blocks:
            data = shard.data
            if stride > 1:
                start, stop = bounds[axis]
                data = to_host(data) if shard.device.platform == "cpu" else data  # a view, and no compile
                data = data[(*[slice(None)] * axis, slice(-start % stride, None, stride))]
                bounds[axis] = math.ceil(start / stride), math.ceil(stop / stride)
            blocks[region] = Shard("", tuple(bounds), to_host(data))
    return Output(path, leaf.shape, leaf.dtype, None, list(blocks.values()))


def _input_rounding(leaf: Output) -> float:
    """Random numbers are not rounded alike by every compiler."""
    return _EPSILONS * epsilon(upcast_type(leaf.dtype)) if float_bits(leaf.dtype) else 0.0


def _written(path: str, sketch: _Sketch, rounding: float) -> Fingerprint:
    def short(number: float, digits: int) -> float:
        return float(f"{number:.{digits}g}")

    norm = math.sqrt(sketch.squares)
    rounding = min(max(rounding, _OWN_ROUNDING * norm), _LARGEST)
    # Enough digits that cutting the rest stays well within the rounding.
    digits = 3 + math.ceil(math.log10(norm / rounding)) if rounding < norm else 3
    return Fingerprint(
        path=path,
        sums=[short(number, digits) for number in sketch.sums],
        norm=short(norm, digits),
        rounding=short(rounding, 2),
        not_finite=sketch.not_finite,
    )


def _sketches(outputs: Sequence[Output], ranks: ProcessGroup) -> list[_Sketch]:
    """From one copy of each region: the first rank's that holds it."""
    mine = [
        {bounds: _sketch(block, output.shape) for bounds, block in {b.bounds: b for b in output.blocks[::-1]}.items()}
        for output in outputs
    ]
    by_rank = ranks.gather(mine)
    totals = []
    for position in range(len(outputs) if ranks.leads else 0):
        regions: dict[Bounds, _Sketch] = {}
        for rank in reversed(by_rank):
            regions |= rank[position] if position < len(rank) else {}
        totals.append(sum((regions[bounds] for bounds in sorted(regions)), _EMPTY))
    return [*ranks.broadcast(totals), *[_EMPTY] * len(outputs)][: len(outputs)]


def _sketch(block: Shard, whole: tuple[int, ...]) -> _Sketch:
    data = block.data
    if np.iscomplexobj(data):
        data = np.stack([data.real, data.imag], -1)
    # Complex numbers and PRNG keys have further axes, which are never split.
    starts = [*(start for start, _ in block.bounds), *[0] * data.ndim][: data.ndim]
    return _sketch_box(data, starts, (*whole, *data.shape[len(whole) :]))


def _sketch_box(data: Array, starts: list[int], whole: tuple[int, ...]) -> _Sketch:
    if data.size > _CHUNK:
        axis = next(axis for axis, length in enumerate(data.shape) if length > 1)
        half = data.shape[axis] // 2
        first, second = np.split(data, [half], axis)
        later = [start + half * (other == axis) for other, start in enumerate(starts)]
        return _sketch_box(first, starts, whole) + _sketch_box(second, later, whole)
    places = np.zeros((), np.uint32)
    for start, length, whole_length in zip(starts, data.shape, whole, strict=True):
        places = places[..., None] * np.uint32(whole_length % 2**32) + np.arange(start, start + length).astype(
            np.uint32
        )
    return _sketch_chunk(data.reshape(-1), places.reshape(-1))


def _sketch_chunk(values: Array, places: Array) -> _Sketch:
    hashes = mixed(places + np.uint32(0x9E3779B9))
    if not float_bits(values.dtype):  # an integer is as wrong by 1 as by 1,000
        bits = values.astype(np.int64).view(np.uint64)
        hashed = mixed(mixed(hashes ^ bits.astype(np.uint32)) ^ (bits >> np.uint64(32)).astype(np.uint32))
        return _Sketch(np.bincount(hashes % _SUMS, _weights(hashed), _SUMS), float(values.size))
    terms = values.astype(np.float64)
    finite = np.abs(terms) < _LARGEST
    if strange := int(terms.size - np.count_nonzero(finite)):
        terms = np.where(finite, terms, 0.0)
    sums = np.bincount(hashes % _SUMS, terms * _weights(hashes), _SUMS)
    return _Sketch(sums, float(np.square(terms).sum()), strange)


def _weights(hashes: Array) -> Array:
    """From 0.5 to 1.5, of either sign. Were they all alike, two elements of one sum could change places unseen."""
    signed = hashes.view(np.int32) * 2.0**-31
    return np.asarray(signed + np.copysign(0.5, signed))
