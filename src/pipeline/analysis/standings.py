"""Each point's place among its rivals. Every table shows these, and the verdict rests on the same rankings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.analysis import predictions
from pipeline.analysis.ranking import Ranking, rankings
from pipeline.analysis.selection import by_workload, contests, different_operations, eligible, never_wrong
from pipeline.analysis.statistics import Ratio
from pipeline.results.records import Record

Placing = Literal["fastest", "tied", "behind", "too few samples", "wrong elsewhere", "may win"]


@dataclass(frozen=True)
class Standing:
    outcome: Placing
    place: int | None = None  # 1 for every member of a tie
    ratio: Ratio | None = None  # of one that is behind: its time over the leader's, for the same work
    bound: bool = False  # the ratio is at least that

    @property
    def best(self) -> bool:
        return self.place == 1


def standings(records: Sequence[Record], min_difference: float) -> dict[str, Standing]:
    """By id. A point with no rival has none."""
    found: dict[str, Standing] = {}
    for points in by_workload(records).values():
        trusted = never_wrong(points)
        ids = {point["id"] for point in trusted}
        found |= {point["id"]: Standing("wrong elsewhere") for point in eligible(points) if point["id"] not in ids}
        for ranking in rankings(trusted, min_difference):
            found |= _measured(ranking)
        for rivals in contests(predictions.runnable(points)):
            if len(rivals) > 1 and not different_operations(points):
                found |= _predicted(rivals)
    return found


def _predicted(rivals: list[Record]) -> Iterator[tuple[str, Standing]]:
    ranked = predictions.standing(rivals)
    for record in ranked.open:
        yield record["id"], Standing("may win")
    for record in ranked.best:
        yield record["id"], Standing("tied" if ranked.best[1:] else "may win" if ranked.open else "fastest", 1)
    for place, record in enumerate(ranked.behind, len(ranked.best) + 1):
        ratio = predictions.pace(ranked.best[0]) / predictions.pace(record)
        yield record["id"], Standing("behind", place, Ratio(ratio, None, None), predictions.is_bound(record))


def _measured(ranking: Ranking) -> Iterator[tuple[str, Standing]]:
    if ranking.outcome == "unopposed":
        return
    for record in (ranking.leader, *(rival.record for rival in ranking.unranked)):
        yield record["id"], Standing("too few samples")
    for record in ranking.best:
        yield record["id"], Standing("tied" if ranking.tied else "fastest", 1)
    for place, rival in enumerate(ranking.behind, len(ranking.best) + 1):
        yield rival.record["id"], Standing("behind", place, rival.ratio)
