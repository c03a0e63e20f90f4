"""Findings with their repeats across the grid folded together."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.analysis.selection import global_size, grouped
from pipeline.results.codes import FINDING_CODES
from pipeline.results.records import Cost, Finding, Record

_FIGURE = re.compile(r"\d[\d.,]*(e[-+]\d+)?( ?([KMGTP]i)?B\b| ?[µm]?s\b)?")


@dataclass(frozen=True)
class DistinctFinding:
    finding: Finding  # with the numbers of `example`
    example: Record  # the largest point that has the finding
    points: list[Record]

    @property
    def strategies(self) -> list[str]:
        return sorted({point["strategy"] for point in self.points})


def distinct_findings(records: Iterable[Record]) -> list[DistinctFinding]:
    """One for each workload, code, line, expectation and advice: unexpected and most serious first."""

    def key(pair: tuple[Record, Finding]) -> tuple[object, ...]:
        record, finding = pair
        # What does not fit is told by its largest part, which is the cause.
        causes = finding["facts"][1:] if finding["code"] == "wont_fit" else []
        lines = re.findall(r"\S+:\d+", " ".join(causes))
        words = _FIGURE.sub("", " ".join([*causes, (finding["advice"] or "").partition(" Compiled with")[0]]))
        return record["workload"], finding["code"], finding["source"], finding["expected"], words, *lines

    def order(each: DistinctFinding) -> tuple[object, ...]:
        code, source = each.finding["code"], each.finding["source"] or ""
        return each.finding["expected"], gravity(code, each.finding["cost"]), each.example["workload"], code, source

    groups = grouped(((record, finding) for record in records for finding in record["findings"]), key)
    return sorted(map(_folded, groups.values()), key=order)


def _folded(group: list[tuple[Record, Finding]]) -> DistinctFinding:
    example, finding = max(group, key=lambda pair: (global_size(pair[0]), pair[0]["devices"]))
    return DistinctFinding(finding, example, list({record["id"]: record for record, _ in group}.values()))


def gravity(code: str, cost: Cost | None) -> tuple[float, int]:
    """A key that sorts faults first, then the dearest findings, and last those that are the effect of another."""
    rank = FINDING_CODES.index(code) if code in FINDING_CODES else len(FINDING_CODES)
    return (-2 if rank <= FINDING_CODES.index("recompiles") else -cost["share"] if cost else 0), rank
