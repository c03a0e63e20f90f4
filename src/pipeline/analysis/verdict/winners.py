"""Sentences about winners and ties, one for all the cells that share an outcome."""

from collections import Counter
from collections.abc import Sequence

from pipeline.analysis.phrases import Grid, capitalised, factor_range, gap, interval, some
from pipeline.analysis.points import contender, grouped, time_of
from pipeline.analysis.ranking import Outcome, Ranking, Rival, rankings
from pipeline.analysis.statistics import MIN_BLOCKS, has_interval
from pipeline.sweep.records import Record
from pipeline.wording import format_seconds, listed

_MOST_OUTCOMES = 4
_MOST_RIVALS = 4
# A tie that leaves room for a larger ratio than this says more about the samples than about the strategies.
_LOOSE_TIE = 1.25


def ranking_sentences(points: Sequence[Record], min_difference: float) -> list[str]:
    grid = Grid(points)
    # People run the largest case, so its outcome comes first.
    cells = sorted(rankings(points, min_difference), key=lambda r: (-r.leader["devices"], -r.leader["size"]))
    decided = [ranking for ranking in cells if ranking.best]
    groups = list(grouped(decided, _outcome).values())
    varied = len(groups) > _MOST_OUTCOMES
    shown = groups[: _MOST_OUTCOMES // 2] if varied else groups
    return [
        *([_tally(decided, grid)] if varied else _safe_choice(groups, points, grid)),
        *(f"{capitalised(grid.where([r.leader for r in group]))}, {_result(group)}." for group in shown),
        *_too_few_samples(cells, grid),
    ]


def _outcome(ranking: Ranking) -> tuple[Outcome, tuple[str, ...], bool]:
    return ranking.outcome, tuple(sorted(map(contender, ranking.best))), bool(ranking.unranked)


def _safe_choice(groups: list[list[Ranking]], points: Sequence[Record], grid: Grid) -> list[str]:
    """Where outcomes vary, the strategies that are among the best in all of them."""
    if sum(group[0].outcome != "unopposed" for group in groups) < 2:
        return []
    unsound = {contender(point) for point in points if point["status"] in ("wrong", "failed")}
    for scope in (groups, [[r for r in group if r.leader["devices"] > 1] for group in groups]):
        best = [set(map(contender, group[0].best)) for group in scope if group]
        names = sorted(set.intersection(*best) - unsound) if len(best) > 1 else []
        cells = [ranking for group in scope for ranking in group]
        if names and not any(ranking.unranked for ranking in cells):
            subject = f"{some(names)} {'is a safe choice' if len(names) == 1 else 'are safe choices'}"
            return [f"{subject}: fastest or tied for fastest {grid.where([r.leader for r in cells])}."]
    return []


def _result(group: list[Ranking]) -> str:
    first = group[0]
    names = some(sorted(map(contender, first.best)))
    median = f" ({format_seconds(time_of(first.leader)['median_s'])})" if len(group) == 1 else ""
    among = " among those with enough samples" if first.unranked else ""
    behind = _behind([rival for ranking in group for rival in ranking.behind])
    if first.outcome == "unopposed":
        return f"{names}{median} is the only strategy that ran and passed the check"
    if first.outcome == "winner":
        return f"{names} is fastest{among}{median}: {behind}"
    widest = max(ranking.widest_gap for ranking in group)
    doubt = "any gap is under" if widest <= _LOOSE_TIE else "the samples cannot rule out a gap of"
    return f"{names} tie{among} ({doubt} {gap(widest)})" + (f"; {behind}" if behind else "")


def _behind(rivals: list[Rival]) -> str:
    by_name = grouped(sorted(rivals, key=lambda rival: rival.ratio.value), lambda rival: contender(rival.record))
    named = list(by_name) if len(by_name) <= _MOST_RIVALS else list(by_name)[: _MOST_RIVALS - 1]
    parts: list[str] = []
    for name in named:
        ratios = [rival.ratio for rival in by_name[name]]
        amount = factor_range([ratio.value for ratio in ratios])
        if parts:
            parts.append(f"{name} {amount}")
        else:
            sure = interval(ratios[0]) if len(ratios) == 1 else " (each gap holds at 95% confidence)"
            parts.append(f"{name} takes {amount} as long{sure}")
    if others := [rival.ratio.value for name in list(by_name)[len(named) :] for rival in by_name[name]]:
        parts.append(f"{len(by_name) - len(named):,} others {factor_range(others)}")
    return listed(parts)


def _tally(cells: list[Ranking], grid: Grid) -> str:
    tally = Counter(contender(record) for ranking in cells for record in ranking.best)
    (name, count), *others = sorted(tally.items(), key=lambda item: (-item[1], item[0]))
    parts = [f"{name} is fastest or tied in {count:,}", *(f"{name} in {count:,}" for name, count in others)]
    return f"Outcomes vary: of {grid.combinations(len(cells))}, {some(parts, 5)}. The report ranks each."


def _too_few_samples(cells: list[Ranking], grid: Grid) -> list[str]:
    short = [ranking for ranking in cells if ranking.unranked]
    if not short:
        return []
    members = [record for ranking in short for record in (ranking.leader, *(r.record for r in ranking.unranked))]
    names = sorted({contender(record) for record in members if not has_interval(time_of(record))})
    where = capitalised(grid.where([ranking.leader for ranking in short]))
    return [
        f"{where}, there are too few samples to rank {some(names)}: that takes {MIN_BLOCKS} rounds, "
        "so raise timing.samples."
    ]
