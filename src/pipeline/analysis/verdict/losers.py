"""Sentences that say what the other strategies cost, and why where that is known."""

from collections.abc import Sequence

from pipeline.analysis.phrases import GridPhrases, factor_range, interval, some
from pipeline.analysis.ranking import Ranking, Rival
from pipeline.analysis.selection import conditions_of, contender, eligible, grouped, time_of
from pipeline.analysis.statistics import time_ratio
from pipeline.results.records import Record

_MOST_NAMED = 3


def loser_sentences(cells: Sequence[Ranking], points: Sequence[Record], min_difference: float) -> list[str]:
    unplaced = [rival for ranking in cells for rival in _slowed_by_copies(ranking, min_difference)]
    explained = {contender(rival.record) for rival in unplaced}
    behind = [rival for ranking in cells for rival in ranking.behind if contender(rival.record) not in explained]
    by_name = grouped(sorted(behind, key=lambda rival: rival.ratio.value), lambda rival: contender(rival.record))
    named = list(by_name) if len(by_name) <= _MOST_NAMED + 1 else list(by_name)[:_MOST_NAMED]
    sentences = [_cost(name, by_name[name], points) for name in named]
    if others := [name for name in by_name if name not in named]:
        worst = factor_range([max(rival.ratio.value for name in others for rival in by_name[name])])
        sentences.append(f"{some(others, 4)} take up to {worst} as long.")
    if unplaced:
        sentences.insert(
            0,
            "Unplaced inputs make pmap slow: pmap_unplaced copies them at every call, and takes "
            f"{_amount(unplaced, 'pmap', points)}.",
        )
    return sentences


def _slowed_by_copies(ranking: Ranking, min_difference: float) -> list[Rival]:
    """The two pmaps differ only in where their inputs lie, so their ratio is what the copies cost."""
    members = [ranking.leader, *(rival.record for rival in (*ranking.tied, *ranking.behind))]
    placed = {conditions_of(record): record for record in members if record["strategy"] == "pmap"}
    rivals = [
        Rival(record, time_ratio(time_of(record), time_of(placed[conditions_of(record)])))
        for record in members
        if record["strategy"] == "pmap_unplaced"
        and conditions_of(record) in placed
        and "transfer_per_call" in _codes(record)
    ]
    return [rival for rival in rivals if rival.ratio.exceeds(min_difference)]


def _cost(name: str, rivals: list[Rival], points: Sequence[Record]) -> str:
    codes = sorted(set.intersection(*(_codes(rival.record) for rival in rivals)))
    return f"{name} takes {_amount(rivals, 'the fastest', points)}{f'; see {some(codes)}' if codes else ''}."


def _amount(rivals: list[Rival], base: str, points: Sequence[Record]) -> str:
    """With the place, unless that is wherever these strategies were timed."""
    names = {contender(rival.record) for rival in rivals}
    timed = [point for point in eligible(points) if contender(point) in names]
    where = "" if len(rivals) == len(timed) else f" {GridPhrases(timed).where([rival.record for rival in rivals])}"
    sure = interval(rivals[0].ratio) if len(rivals) == 1 else ""
    return f"{factor_range([rival.ratio.value for rival in rivals])} as long as {base}{where}{sure}"


def _codes(record: Record) -> set[str]:
    return {finding["code"] for finding in record["findings"] if not finding["expected"]}
