"""An array is moved to a sharding that no operation needs."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs, traffic
from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, subject
from pipeline.results.records import Collective, Record

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench
    from pipeline.hlo.purposes import Purpose

# For each cause: why it is moved, and what to do where no code can be given.
_CAUSES = {
    "cut": (
        "a matmul's result is split along its sharded dimension, so each part must be sharded anew",
        "Give the parts a dimension of their own, as in weights of shape (inputs, 3, outputs), and shard another; "
        "or compute each part by itself.",
    ),
    "round_trip": (
        "it is resharded and then resharded again, with only elementwise work in between",
        "Remove the sharding constraint in between.",
    ),
    "concatenate": ("a concatenation along a sharded dimension", "Use pipeline.ops.concatenate."),
    "inputs_differ": ("inputs that meet element by element are sharded differently", "Give them one sharding."),
}
_LEADS = {
    "ops": "With `from pipeline import ops`",
    "no_constraint": "Leave it as it is sharded",
    "other_axis": "Shard them alike",
}


def collectives(record: Record) -> list[Collective]:
    causes = (traffic.with_excess(record, cause) for cause in _CAUSES)
    return [each for moves in causes if traffic.matters(moves, record) for each in moves]


def detect(record: Record) -> Iterator[Diagnosis]:
    for source, moves in _by_line(record).items():
        why, otherwise = _CAUSES[moves[0]["excess"] or ""]
        count = f" (and {len(moves) - 1} more)" if len(moves) > 1 else ""
        what = f"{subject(record, source)}: {traffic.largest_in_words(moves, record)}{count}: {why}."
        yield advised("needless_reshard", source, what, _LEADS, otherwise, record, costs.of_traffic(moves, record))


def _by_line(record: Record) -> dict[str | None, list[Collective]]:
    """The way there and the way back are one finding, at the first of their lines."""
    trips = [each for each in collectives(record) if each["excess"] == "round_trip"]
    lines = traffic.by_line(each for each in collectives(record) if each["excess"] != "round_trip")
    return lines | ({trips[0]["source"]: lines.get(trips[0]["source"], []) + trips} if trips else {})


def propose(bench: "Workbench") -> Iterator[Proposal]:
    for source, moves in _by_line(bench.record).items():
        for _, _, purpose in bench.largest_by_line(moves[:1]):
            helps = functools.partial(traffic.is_saved, moves, bench.record)
            yield Proposal(source, _fixes(bench, purpose, moves), helps)


def _fixes(bench: "Workbench", purpose: "Purpose", moves: list[Collective]) -> Iterator[Fix]:
    from dataclasses import replace

    from pipeline.findings.rules.full_gather import constraints, rewrites

    if moves[0]["excess"] == "concatenate":
        yield from rewrites.for_gather(bench.reading, replace(purpose, use="concatenate"), moves[0]["source"])
    elif moves[0]["excess"] == "round_trip":
        yield from constraints.each_removed(bench.reading, purpose)
    elif moves[0]["excess"] == "inputs_differ":
        yield from bench.specs.resharding_inputs(purpose)
