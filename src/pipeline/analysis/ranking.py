"""Which point is fastest among those that compete: by time for one problem, or by throughput for one unit of work."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.analysis.selection import (
    by_workload,
    contender,
    contests,
    different_operations,
    eligible,
    time_of,
    work_of,
)
from pipeline.analysis.statistics import ERROR_RATE, Ratio, has_interval, time_ratio
from pipeline.results.records import Record

Outcome = Literal["winner", "tie", "unopposed", "too few samples"]


@dataclass(frozen=True)
class Rival:
    record: Record
    ratio: Ratio  # its median over the leader's, for the same work


@dataclass(frozen=True)
class Ranking:
    leader: Record  # has the lowest median for the same work, which alone does not make a winner
    tied: list[Rival]
    behind: list[Rival]  # nearest first
    unranked: list[Rival]  # too few samples, theirs or the leader's

    @property
    def outcome(self) -> Outcome:
        if self.tied:
            return "tie"
        if self.behind:
            return "winner"
        return "too few samples" if self.unranked else "unopposed"

    @property
    def best(self) -> list[Record]:
        """The winner, the members of the tie, or the only point; nobody with too few samples."""
        return [] if self.outcome == "too few samples" else [self.leader, *(rival.record for rival in self.tied)]

    def widest_gap(self, advised: Collection[Record]) -> float:
        """How many times slower than another member of the tie the intervals allow one of `advised` to be."""
        names = [record["id"] for record in advised]
        ends = {self.leader["id"]: (1.0, 1.0)}
        ends |= {rival.record["id"]: (rival.ratio.low or 1.0, rival.ratio.high or 1.0) for rival in self.tied}
        lowest = sorted(ends, key=lambda name: ends[name][0])[:2]
        return max((ends[name][1] / ends[other][0] for name in names for other in lowest if other != name), default=1.0)


def rankings(records: Iterable[Record], min_difference: float) -> list[Ranking]:
    """A ranking for each contest that has a correct, timed point."""
    return [
        rank(cell, min_difference)
        for points in by_workload(records).values()
        if not different_operations(points)
        for cell in contests(eligible(points))
    ]


def rank(records: Sequence[Record], min_difference: float) -> Ranking:
    """Rank the `ok` points among `records`, of which there must be one."""
    candidates = eligible(records)
    by_work = all(map(work_of, candidates))

    def work(record: Record) -> float:
        return (by_work and work_of(record)) or 1

    leader = min(candidates, key=lambda r: (time_of(r)["median_s"] / work(r), contender(r), r["id"]))
    rivals = [
        Rival(record, time_ratio(time_of(record), time_of(leader)).scaled(work(leader) / work(record)))
        for record in candidates
        if record is not leader
    ]
    rivals.sort(key=lambda rival: rival.ratio.value)
    sampled = has_interval(time_of(leader))
    unranked = [rival for rival in rivals if not sampled or rival.ratio.low is None]
    tied, behind = _tied_and_behind([r for r in rivals if sampled and r.ratio.low is not None], min_difference)
    return Ranking(leader, tied, behind, unranked)


def _tied_and_behind(rivals: list[Rival], min_difference: float) -> tuple[list[Rival], list[Rival]]:
    # Beating everyone is one claim that needs every comparison to hold, so it needs no correction for their number.
    if all(rival.ratio.exceeds(min_difference) for rival in rivals):
        return [], rivals
    # Among many equals some pair always looks unequal: share the error rate among the pairs that are left.
    tied = rivals
    behind: list[Rival] = []
    while True:
        error_rate = ERROR_RATE / math.comb(len(tied) + 1, 2)
        beaten = [rival.ratio.exceeds(min_difference, error_rate) for rival in tied]
        if not any(beaten):
            return tied, sorted(behind, key=lambda rival: rival.ratio.value)
        behind += [rival for rival, lost in zip(tied, beaten, strict=True) if lost]
        tied = [rival for rival, lost in zip(tied, beaten, strict=True) if not lost]
