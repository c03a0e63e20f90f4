"""Findings with their repeats across the grid folded together."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.analysis.selection import global_size
from pipeline.results.codes import FINDING_CODES
from pipeline.results.records import Cost, Finding, Record


@dataclass(frozen=True)
class DistinctFinding:
    workload: str
    code: str
    source: str | None
    source_text: str | None
    stack: list[str]
    scope: str | None
    expected: bool
    cost: Cost | None
    message: str  # with the numbers of `example`
    example: Record  # the largest point that has the finding
    strategies: list[str]
    points: int


def distinct_findings(records: Iterable[Record]) -> list[DistinctFinding]:
    """One entry for each workload, code, source line and expectation: unexpected and most serious first."""
    groups: dict[tuple[str, str, str | None, bool], list[tuple[Record, Finding]]] = defaultdict(list)
    for record in records:
        for finding in record["findings"]:
            groups[record["workload"], finding["code"], finding["source"], finding["expected"]].append(
                (record, finding)
            )
    distinct = [_folded(group) for group in groups.values()]
    return sorted(distinct, key=lambda f: (f.expected, gravity(f.code, f.cost), f.workload, f.code, f.source or ""))


def _folded(group: list[tuple[Record, Finding]]) -> DistinctFinding:
    example, finding = max(group, key=lambda pair: (global_size(pair[0]), pair[0]["devices"]))
    return DistinctFinding(
        workload=example["workload"],
        code=finding["code"],
        source=finding["source"],
        source_text=finding["source_text"],
        stack=finding["stack"],
        scope=finding["scope"],
        expected=finding["expected"],
        cost=finding["cost"],
        message=finding["message"],
        example=example,
        strategies=sorted({record["strategy"] for record, _ in group}),
        points=len({record["id"] for record, _ in group}),
    )


def gravity(code: str, cost: Cost | None) -> tuple[float, int]:
    """A key that sorts faults first, then the dearest findings, and last those that are the effect of another."""
    rank = FINDING_CODES.index(code) if code in FINDING_CODES else len(FINDING_CODES)
    return (-2 if rank <= FINDING_CODES.index("recompiles") else -cost["share"] if cost else 0), rank
