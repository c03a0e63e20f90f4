"""Sentences that say which strategy to use: as few as cover the grid."""

from collections import Counter
from collections.abc import Sequence

from pipeline.analysis.phrases import GridPhrases, capitalised, gap, some
from pipeline.analysis.ranking import Ranking, rankings
from pipeline.analysis.selection import cell_of, contender, eligible, global_size, grouped, time_of
from pipeline.analysis.statistics import MIN_BLOCKS, has_interval
from pipeline.analysis.verdict.losers import loser_sentences
from pipeline.results.records import Record
from pipeline.wording import format_seconds

_MOST_CHOICES = 3


def ranking_sentences(points: Sequence[Record], trusted: Sequence[Record], min_difference: float) -> list[str]:
    grid = GridPhrases(points)
    # People run the largest case, so its outcome comes first.
    cells = sorted(rankings(trusted, min_difference), key=lambda r: (-r.leader["devices"], -global_size(r.leader)))
    contested = [ranking for ranking in cells if ranking.outcome in ("winner", "tie")]
    choices = _cover(contested)
    among = " of those that are never wrong" if len(eligible(trusted)) < len(eligible(points)) else ""
    if len(choices) > _MOST_CHOICES:
        names, group = choices[0]
        decided = [_choice(names, group[:1], grid, among, min_difference), _tally(contested, grid)]
    else:
        decided = [_choice(names, group, grid, among, min_difference) for names, group in choices]
        decided += loser_sentences(contested, points, min_difference)
    return [*decided, *_unopposed(cells, points, grid), *_too_few_samples(cells, grid)]


def _best(ranking: Ranking) -> set[str]:
    return set(map(contender, ranking.best))


def _cover(cells: list[Ranking]) -> list[tuple[list[str], list[Ranking]]]:
    """Strategies, with the cells where none of them is beaten. Each takes the first cell left, and most others."""
    choices = []
    while cells:
        reach = Counter(name for ranking in cells for name in _best(ranking))
        in_order = sorted(cells[0].best, key=lambda record: (time_of(record)["median_s"], contender(record)))
        first = max(in_order, key=lambda record: reach[contender(record)])
        group = [ranking for ranking in cells if contender(first) in _best(ranking)]
        unbeaten = set.intersection(*map(_best, group))
        choices.append(([name for name in map(contender, in_order) if name in unbeaten], group))
        cells = [ranking for ranking in cells if contender(first) not in _best(ranking)]
    return choices


def _choice(names: list[str], group: list[Ranking], grid: GridPhrases, among: str, min_difference: float) -> str:
    if any(ranking.unranked for ranking in group):
        among += " and have enough samples" if among else " of those with enough samples"
    if len(names) > 1:
        standing = "they tie for fastest"
    elif all(ranking.tied for ranking in group):
        standing = "it ties for fastest"
    else:
        standing = "it is fastest or tied for fastest" if any(ranking.tied for ranking in group) else "it is fastest"
    advised = [[record for record in ranking.best if contender(record) in names] for ranking in group]
    medians = [time_of(record)["median_s"] for record in advised[0]]
    ends = dict.fromkeys(map(format_seconds, (min(medians), max(medians))))
    median = f" ({' to '.join(ends)})" if len(group) == 1 else ""
    widest = max(ranking.widest_gap(records) for ranking, records in zip(group, advised, strict=True))
    # A tie is a difference that was not shown, which is less than one shown to be small.
    doubt = f", though the samples could hide a gap of {gap(widest)}" if widest > 1 + min_difference else ""
    where = grid.where([ranking.leader for ranking in group])
    choice = some(names, conjunction="or")
    # Part of the grid is a condition, and must not read as advice on the device count.
    advice = f"Use {choice} {where}" if len(group) == len(grid.cells) else f"{capitalised(where)}, use {choice}"
    return f"{advice}: {standing}{among}{median}{doubt}."


def _tally(cells: list[Ranking], grid: GridPhrases) -> str:
    tally = Counter(name for ranking in cells for name in _best(ranking))
    (name, count), *others = sorted(tally.items(), key=lambda item: (-item[1], item[0]))
    parts = [f"{name} is fastest or tied in {count:,}", *(f"{name} in {count:,}" for name, count in others)]
    return f"The best strategy varies: of {grid.combinations(len(cells))}, {some(parts, 5)}. The report ranks each."


def _unopposed(cells: list[Ranking], points: Sequence[Record], grid: GridPhrases) -> list[str]:
    alone = [ranking.leader for ranking in cells if ranking.outcome == "unopposed"]
    entrants = grouped(points, cell_of)
    beaten = {
        point["id"]
        for point in alone
        if len(rivals := entrants[cell_of(point)]) > 1
        and all(r["status"] not in ("pending", "unchecked") for r in rivals)
    }
    if len(alone) < len(cells):  # `single` is usually there as a base, and meant to have no rival
        alone = [point for point in alone if point["id"] in beaten or point["strategy"] != "single"]
    sentences = []
    for (name, survivor), group in grouped(alone, lambda point: (contender(point), point["id"] in beaten)).items():
        where = grid.where(group)
        median = f" ({format_seconds(time_of(group[0])['median_s'])})" if len(group) == 1 else ""
        sentences.append(
            f"{capitalised(where)}, use {name}: it is the only strategy left{median}."
            if survivor
            else f"{name} is correct {where}{median}, with no rival to rank it against."
        )
    return sentences[:_MOST_CHOICES]


def _too_few_samples(cells: list[Ranking], grid: GridPhrases) -> list[str]:
    short = [ranking for ranking in cells if ranking.unranked]
    if not short:
        return []
    members = [record for ranking in short for record in (ranking.leader, *(r.record for r in ranking.unranked))]
    names = sorted({contender(record) for record in members if not has_interval(time_of(record))})
    where = capitalised(grid.where([ranking.leader for ranking in short]))
    return [f"{where}, there are too few samples to rank {some(names)}: set timing.samples to {MIN_BLOCKS} or more."]
