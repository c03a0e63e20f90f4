"""Comparing every leaf, shard and replica of a result, on every rank, with the reference on rank 0."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.worker import tolerance
from pipeline.worker.inputs import raw_bytes
from pipeline.worker.outputs import Block, Bounds, Output
from pipeline.worker.perturb import float_bits
from pipeline.worker.reference import Reference
from pipeline.worker.team import Team
from pipeline.worker.tolerance import Deviation

# An error beyond this part of a leaf's largest value is not put down to rounding without a second look.
_DROWNED = 0.1

_Signature = list[tuple[str, tuple[int, ...], str]]


@dataclass(frozen=True)
class Judgement:
    status: Literal["ok", "wrong", "unchecked"]
    reason: str | None = None
    error: float | None = None
    tolerance: float | None = None
    replicas_differ: bool = False

    @property
    def severity(self) -> tuple[int, float]:
        return ("ok", "unchecked", "wrong").index(self.status), math.inf if self.error is None else self.error


def judge(outputs: list[Output], reference: Reference | None, fixed: dict[str, float] | None, team: Team) -> Judgement:
    """Every rank calls this and gets the same answer. Only rank 0 has a reference."""
    signatures = team.gather(_signature(outputs))
    mismatch = team.broadcast(_mismatch(signatures, reference.outputs) if reference else None)
    if mismatch:
        return Judgement("wrong", mismatch)
    judgements = []
    for position, output in enumerate(outputs):
        copies, differing = _distinct_copies(output, team)
        for blocks in _collected(output, copies, team):
            if reference:
                for block in blocks:
                    judgement = _judge_block(block, reference.outputs[position], reference, fixed)
                    judgements.append(replace(judgement, replicas_differ=block.bounds in differing))
    worst = max(judgements, key=lambda judgement: judgement.severity, default=Judgement("ok", None, 0.0, 0.0))
    # Copies that differ only by rounding are all right.
    differ = any(judgement.replicas_differ and judgement.status == "wrong" for judgement in judgements)
    return team.broadcast(replace(worst, replicas_differ=differ))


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


def _distinct_copies(output: Output, team: Team) -> tuple[list[list[tuple[int, int]]], set[Bounds]]:
    """For each region, one (rank, block) of every distinct content; and the regions with more than one.

    So a replicated array crosses the network once, however many devices hold it.
    """
    alone = output.sharding is not None and output.sharding.is_fully_addressable == (team.size == 1)
    alone = alone and _holds_each_element_once(output)
    digests = [(block.bounds, b"" if alone else _digest(block)) for block in output.blocks]
    holders: dict[Bounds, dict[bytes, tuple[int, int]]] = defaultdict(dict)
    for rank, blocks in enumerate(team.gather(digests)):
        for position, (bounds, digest) in enumerate(blocks):
            holders[bounds].setdefault(digest, (rank, position))
    copies = [list(by_digest.values()) for by_digest in holders.values()]
    return team.broadcast(copies), {bounds for bounds, by_digest in holders.items() if len(by_digest) > 1}


def _holds_each_element_once(output: Output) -> bool:
    assert output.sharding is not None
    shard = math.prod(output.sharding.shard_shape(tuple(output.shape)))
    return shard * output.sharding.num_devices == math.prod(output.shape)


def _digest(block: Block) -> bytes:
    return hashlib.sha256(raw_bytes(block.data)).digest()


def _collected(output: Output, copies: list[list[tuple[int, int]]], team: Team) -> Iterator[list[Block]]:
    """The blocks on rank 0, one copy of each region at a time, so that it never holds more than one leaf."""
    for wave in range(max(map(len, copies), default=0)):
        wanted = [holders[wave] for holders in copies if wave < len(holders)]
        mine = [output.blocks[position] for rank, position in wanted if rank == team.rank]
        yield [
            replace(block, holder=f"{block.holder} (rank {rank})") if team.size > 1 else block
            for rank, blocks in enumerate(team.gather(mine))
            for block in blocks
        ]


def _judge_block(block: Block, expected: Output, reference: Reference, fixed: dict[str, float] | None) -> Judgement:
    whole, bits = expected.blocks[0].data, float_bits(expected.dtype)
    region = tuple(slice(*bound) for bound in block.bounds)
    while True:  # noise is measured only as far as it takes to explain the error
        worst = tolerance.deviation(block.data, whole, region, reference.noise(expected.path), fixed)
        explicable = bits is not None and fixed is None and math.isfinite(worst.error)
        if not (worst.offenders and explicable and bits and reference.probe(bits)):
            break
    error = worst.error if math.isfinite(worst.error) else None
    if worst.offenders:
        return Judgement("wrong", _describe(worst, expected.path, block, exact=bits is None), error, worst.tolerance)
    if bits and reference.noise(expected.path) and _drowned(worst, expected, reference):
        reason = (
            f"{expected.path} on {block.holder} is off by {worst.error:.3g}, but rounding alone moves it as far, "
            "so right and wrong cannot be told apart; use fewer steps or a wider dtype, or set TOLERANCE."
        )
        return Judgement("unchecked", reason, error, worst.tolerance)
    return Judgement("ok", None, error, worst.tolerance)


def _drowned(worst: Deviation, expected: Output, reference: Reference) -> bool:
    """Whether the computation is chaotic. A sum that cancels is all noise too, but small beside its terms."""
    if worst.error <= _DROWNED * tolerance.magnitude(expected.blocks[0].data).max(initial=0):
        return False
    return 0 < reference.input_mass * min(100 * tolerance.epsilon(expected.dtype), 0.05) < worst.total_error


def _describe(worst: Deviation, path: str, block: Block, *, exact: bool) -> str:
    at = f" at {list(worst.index)}" if worst.index else ""
    values = f"{path} on {block.holder} is {worst.actual!s}{at} where the reference has {worst.expected!s}"
    count = f"; {worst.offenders:,} of its {block.data.size:,} elements there are wrong" if block.data.size > 1 else ""
    if not math.isfinite(worst.error):
        return f"{values}{count}."
    allowed = "integers must be exact" if exact else f"the tolerance is {worst.tolerance:.3g}"
    return f"{values}: an error of {worst.error:.3g}, and {allowed}{count}."
