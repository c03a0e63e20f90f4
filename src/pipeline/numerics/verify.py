"""Comparing every leaf, shard and replica of a result, on every rank, with the reference on rank 0."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from pipeline.numerics import tolerance
from pipeline.numerics.reference_cache import CachedOutputs
from pipeline.numerics.reference_outputs import SENSITIVITY_UNITS, ReferenceOutputs
from pipeline.numerics.tolerance import Deviation, Gap, Rule
from pipeline.program.dtypes import epsilon, float_bits
from pipeline.runtime.outputs import Bounds, Output, Shard, raw_bytes
from pipeline.runtime.process_group import ProcessGroup

# An error beyond this part of a leaf's largest value is not put down to rounding without a second look.
_DROWNED = 0.1

_Answer = ReferenceOutputs | CachedOutputs
_Signature = list[tuple[str, tuple[int, ...], str]]


@dataclass(frozen=True)
class Judgement:
    status: Literal["ok", "wrong", "unchecked"]
    reason: str | None = None
    error: float | None = None
    tolerance: float | None = None
    replicas_differ: bool = False
    leaves: dict[str, "LeafComparison"] = field(default_factory=dict)  # by path; none if the structures differ

    @property
    def severity(self) -> tuple[int, float]:
        return ("ok", "unchecked", "wrong").index(self.status), math.inf if self.error is None else self.error


@dataclass(frozen=True)
class LeafComparison:
    """One leaf against the reference's."""

    wrong: bool
    gap: Gap
    extent: Gap  # of the reference
    sensitivity: Gap
    allowed: float | None  # about the most that an element may be off; None for integers


def mismatch(outputs: list[Output], answer: _Answer | None, ranks: ProcessGroup) -> Judgement | None:
    """Of leaves, shapes or types. `judge` takes it that there is none."""
    signatures = ranks.gather(_signature(outputs))
    reason = ranks.broadcast(_mismatch(signatures, answer.outputs) if answer else None)
    return Judgement("wrong", reason) if reason else None


def judge(outputs: list[Output], answer: _Answer | None, rule: Rule, ranks: ProcessGroup) -> Judgement:
    """Every rank calls this and gets the same judgement. Only rank 0 has the answer."""
    judgements: list[Judgement] = []
    of_integers: list[Judgement] = []
    leaves = {}
    void = _void(answer) if answer and rule.varied else set()
    for position, output in enumerate(outputs):
        copies, differing = distinct_copies(output, ranks)
        if answer is None or position in void:
            list(_collected(output, copies, ranks))
            continue
        expected, extent = answer.outputs[position], answer.extents[position]
        gaps: dict[Bounds, Gap] = {}
        wrong, offenders = False, 0
        for block in (block for blocks in _collected(output, copies, ranks) for block in blocks):
            judgement, worst = _judge_block(block, expected, extent, answer, rule, offenders)
            gap, offenders = worst.gap, offenders + worst.offenders
            judgement = replace(judgement, replicas_differ=block.bounds in differing)
            is_exact = not float_bits(expected.dtype) and not judgement.replicas_differ
            (of_integers if is_exact else judgements).append(judgement)
            gaps[block.bounds] = max(gap, gaps.get(block.bounds, gap), key=lambda gap: gap.length)
            wrong |= judgement.status == "wrong"
        sensitivity = Gap() if rule.kind == "coarse" or rule.varied else answer.sensitivity.get(output.path, Gap())
        allowed = _most_allowed(expected, extent, sensitivity, answer, rule)
        leaves[output.path] = LeafComparison(wrong, Gap.joined(gaps.values()), extent, sensitivity, allowed)
    if all(judgement.status != "unchecked" for judgement in judgements):  # else they follow floats that are chaotic
        judgements += of_integers
    decisive = max(judgements, key=lambda judgement: judgement.severity, default=Judgement("ok", None, 0.0, 0.0))
    # Copies that differ only by rounding are all right.
    differ = any(judgement.replicas_differ and judgement.status == "wrong" for judgement in judgements)
    return ranks.broadcast(replace(decisive, replicas_differ=differ, leaves=leaves))


def _void(answer: _Answer) -> set[int]:
    """Once varied inputs overflow, two right programs may spread that differently. Only whole finite arrays count."""
    arrays = [output.blocks[0].data for output in answer.outputs]
    finite = {n for n, array in enumerate(arrays) if float_bits(array.dtype) and np.isfinite(array).all()}
    if len(finite) == sum(bool(float_bits(array.dtype)) for array in arrays):
        return set()
    return {n for n, array in enumerate(arrays) if n not in finite or array.size == 1}


def _signature(outputs: list[Output]) -> _Signature:
    return [(output.path, tuple(output.shape), str(output.dtype)) for output in outputs]


def _mismatch(signatures: list[_Signature], expected: list[Output]) -> str | None:
    wanted = _signature(expected)
    if not wanted:
        return "The reference returns no array, so there is nothing to compare; return the result."
    for rank, got in enumerate(signatures):
        where = f" on rank {rank}" if rank else ""
        paths, wanted_paths = [leaf[0] for leaf in got], [leaf[0] for leaf in wanted]
        if paths != wanted_paths:
            return f"The result{where} has the leaves {paths[:8]}, but the reference has {wanted_paths[:8]}."
        for (path, shape, dtype), (_, wanted_shape, wanted_dtype) in zip(got, wanted, strict=True):
            if shape != wanted_shape:
                return f"{path}{where} has shape {shape}, but the reference has {wanted_shape}."
            if dtype != wanted_dtype:
                return f"{path}{where} has dtype {dtype}, but the reference has {wanted_dtype}."
    return None


def distinct_copies(output: Output, ranks: ProcessGroup) -> tuple[list[list[tuple[int, int]]], set[Bounds]]:
    """For each region, one (rank, block) of every distinct content; and the regions with more than one.

    So a replicated array crosses the network once, however many devices hold it.
    """
    alone = output.sharding is not None and output.sharding.is_fully_addressable == (ranks.size == 1)
    alone = alone and _holds_each_element_once(output)
    digests = [(block.bounds, b"" if alone else _digest(block)) for block in output.blocks]
    holders: dict[Bounds, dict[bytes, tuple[int, int]]] = defaultdict(dict)
    for rank, blocks in enumerate(ranks.gather(digests)):
        for position, (bounds, digest) in enumerate(blocks):
            holders[bounds].setdefault(digest, (rank, position))
    copies = [list(by_digest.values()) for by_digest in holders.values()]
    return ranks.broadcast(copies), {bounds for bounds, by_digest in holders.items() if len(by_digest) > 1}


def _holds_each_element_once(output: Output) -> bool:
    assert output.sharding is not None
    shard = math.prod(output.sharding.shard_shape(tuple(output.shape)))
    return shard * output.sharding.num_devices == math.prod(output.shape)


def _digest(block: Shard) -> bytes:
    return hashlib.sha256(raw_bytes(block.data)).digest()


def _collected(output: Output, copies: list[list[tuple[int, int]]], ranks: ProcessGroup) -> Iterator[list[Shard]]:
    """The blocks on rank 0, one copy of each region at a time, so that it never holds more than one leaf."""
    for wave in range(max(map(len, copies), default=0)):
        wanted = [holders[wave] for holders in copies if wave < len(holders)]
        mine = [output.blocks[position] for rank, position in wanted if rank == ranks.rank]
        yield [
            replace(block, holder=f"{block.holder} (rank {rank})") if ranks.size > 1 else block
            for rank, blocks in enumerate(ranks.gather(mine))
            for block in blocks
        ]


def _judge_block(
    block: Shard, expected: Output, extent: Gap, answer: _Answer, rule: Rule, earlier: int
) -> tuple[Judgement, Deviation]:
    """`earlier` elements of the leaf were beyond their allowance."""
    whole, bits = expected.blocks[0].data, float_bits(expected.dtype)
    region = tuple(slice(*bound) for bound in block.bounds)
    while True:  # noise is measured only as far as it takes to explain the error
        noise = answer.noise(expected.path)
        worst = tolerance.deviation(block.data, whole, region, noise, rule, _typical(expected, extent))
        beyond = worst.offenders > (
            rule.strays(block.data.size) if bits else max(0, rule.flips(whole.size, noise) - earlier)
        )
        if not (beyond and rule.kind != "fixed" and math.isfinite(worst.error) and answer.probe(expected.dtype)):
            break
    error = worst.error if math.isfinite(worst.error) else None
    if beyond:
        reason = _describe(worst, expected.path, block, exact=bits is None)
        if (
            bits
            and answer.lacked_memory
            and error is not None
            and (noise is None or error <= _DROWNED * extent.largest)
        ):
            reason += " That may be rounding, which there is too little memory to measure."
            return Judgement("unchecked", reason, error, worst.tolerance), worst
        return Judgement("wrong", reason, error, worst.tolerance), worst
    if bits and noise and rule.kind in ("full", "loose") and _drowned(worst, expected, extent, answer):
        reason = (
            f"{expected.path} on {block.holder} is off by {worst.error:.3g}, but rounding alone moves it as far, "
            "so right and wrong cannot be told apart; use fewer steps or a wider dtype."
        )
        return Judgement("unchecked", reason, error, worst.tolerance), worst
    return Judgement("ok", None, error, worst.tolerance), worst


def _drowned(worst: Deviation, expected: Output, extent: Gap, answer: _Answer) -> bool:
    """Whether the computation is chaotic. A sum that cancels is all noise too, but small beside its terms."""
    if worst.error <= _DROWNED * extent.largest:
        return False
    eps = answer.low_precision_step or epsilon(expected.dtype)
    return answer.input_mass * min(100 * eps, 0.05) < worst.total_error


def _typical(expected: Output, extent: Gap) -> float:
    return extent.length / math.sqrt(max(1, math.prod(expected.shape)))


def _most_allowed(expected: Output, extent: Gap, sensitivity: Gap, answer: _Answer, rule: Rule) -> float | None:
    """The allowance of a leaf's largest element, once the noise is measured in full. The sensitivity foretells that."""
    if not float_bits(expected.dtype):
        return None
    largest = np.array(extent.largest).astype(np.abs(np.zeros((), expected.dtype)).dtype)
    allowed = float(rule.allowance(largest, None, None, _typical(expected, extent)))
    if rule.kind == "fixed":
        return allowed
    noise = answer.noise(expected.path)
    foretold = sensitivity.largest / (1 if answer.low_precision_step else SENSITIVITY_UNITS)
    return max(allowed, tolerance.NOISE_FACTOR * max(foretold, noise.largest if noise else 0.0))


def _describe(worst: Deviation, path: str, block: Shard, *, exact: bool) -> str:
    at = f" at {list(worst.index)}" if worst.index else ""
    values = f"{path} on {block.holder} is {worst.actual!s}{at} where the reference has {worst.expected!s}"
    count = f"; {worst.offenders:,} of its {block.data.size:,} elements there are wrong" if block.data.size > 1 else ""
    if not math.isfinite(worst.error):
        return f"{values}{count}."
    allowed = "integers must be exact" if exact else f"the tolerance is {worst.tolerance:.3g}"
    return f"{values}: an error of {worst.error:.3g}, and {allowed}{count}."
