"""Which strategy is fastest among points that differ only in strategy and XLA flags."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.analysis.points import (
    by_workload,
    cell_of,
    contender,
    different_operations,
    eligible,
    fastest,
    grouped,
    time_of,
)
from pipeline.analysis.statistics import ERROR_RATE, Ratio, has_interval, time_ratio
from pipeline.sweep.records import Record

Outcome = Literal["winner", "tie", "unopposed", "too few samples"]


@dataclass(frozen=True)
class Rival:
    record: Record
    ratio: Ratio  # its time over the leader's

    def trails(self, leader: Record, min_difference: float, error_rate: float = ERROR_RATE) -> bool:
        """The medians must show the gap too, or a verdict from paired rounds could contradict the table."""
        visible = time_of(self.record)["median_s"] >= (1 + min_difference) * time_of(leader)["median_s"]
        return visible and self.ratio.exceeds(min_difference, error_rate)


@dataclass(frozen=True)
class Ranking:
    leader: Record  # has the lowest median, which alone does not make a winner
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

    def widest_gap(self, names: Collection[str]) -> float:
        """How many times slower than another member of the tie the intervals allow one of `names` to be."""
        ends = {contender(self.leader): (1.0, 1.0)}
        ends |= {contender(rival.record): (rival.ratio.low or 1.0, rival.ratio.high or 1.0) for rival in self.tied}
        lowest = sorted(ends, key=lambda name: ends[name][0])[:2]
        return max((ends[name][1] / ends[other][0] for name in names for other in lowest if other != name), default=1.0)


def rankings(records: Iterable[Record], min_difference: float) -> list[Ranking]:
    """A ranking for each workload, size, device count and process count that has a correct, timed point."""
    return [
        rank(cell, min_difference)
        for points in by_workload(records).values()
        if not different_operations(points)
        for cell in grouped(eligible(points), cell_of).values()
    ]


def rank(records: Sequence[Record], min_difference: float) -> Ranking:
    """Rank the `ok` points among `records`, of which there must be one."""
    candidates = eligible(records)
    leader = fastest(candidates)
    rivals = [Rival(r, time_ratio(time_of(r), time_of(leader))) for r in candidates if r is not leader]
    rivals.sort(key=lambda rival: rival.ratio.value)
    sampled = has_interval(time_of(leader))
    unranked = [rival for rival in rivals if not sampled or rival.ratio.low is None]
    tied, behind = _split(leader, [r for r in rivals if sampled and r.ratio.low is not None], min_difference)
    return Ranking(leader, tied, behind, unranked)


def _split(leader: Record, rivals: list[Rival], min_difference: float) -> tuple[list[Rival], list[Rival]]:
    # Beating everyone is one claim that needs every comparison to hold, so it needs no correction for their number.
    if all(rival.trails(leader, min_difference) for rival in rivals):
        return [], rivals
    # Among many equals some pair always looks unequal: share the error rate among the pairs that are left.
    tied = rivals
    behind: list[Rival] = []
    while True:
        error_rate = ERROR_RATE / math.comb(len(tied) + 1, 2)
        beaten = [rival.trails(leader, min_difference, error_rate) for rival in tied]
        if not any(beaten):
            return tied, sorted(behind, key=lambda rival: rival.ratio.value)
        behind += [rival for rival, lost in zip(tied, beaten, strict=True) if lost]
        tied = [rival for rival, lost in zip(tied, beaten, strict=True) if not lost]
