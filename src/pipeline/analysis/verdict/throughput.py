"""Sentences that say which strategy, mesh, size and parameters get the most work done in a second."""

from collections.abc import Sequence

from pipeline.analysis.phrases import factor, gap, interval, on_devices, some
from pipeline.analysis.ranking import Ranking, rank
from pipeline.analysis.selection import at_size, by_parameters, contests, eligible, entrants
from pipeline.analysis.statistics import MIN_BLOCKS
from pipeline.results.records import Record
from pipeline.wording import format_throughput

_MOST_CONTESTS = 3
_MOST_NAMED = 3


def throughput_sentences(points: Sequence[Record], trusted: Sequence[Record], min_difference: float) -> list[str]:
    among = " of those that are never wrong" if len(eligible(trusted)) < len(eligible(points)) else ""
    # People run the largest case, so its outcome comes first, and with its details.
    largest, *others = sorted(contests(eligible(trusted)), key=lambda rivals: -rivals[0]["devices"])
    sentences = _contest(largest, among, min_difference)
    sentences += [_contest(rivals, among, min_difference)[0] for rivals in others[: _MOST_CONTESTS - 1]]
    return sentences + ["The table ranks the points on fewer devices."] * (len(others) >= _MOST_CONTESTS)


def _contest(rivals: list[Record], among: str, min_difference: float) -> list[str]:
    ranking, names = rank(rivals, min_difference), entrants(rivals)
    leader, where = ranking.leader, f"On {on_devices(rivals[0])}"
    if len({rival["size"] for rival in rivals}) == 1:
        where += at_size(leader["size"])
    if ranking.outcome == "unopposed":
        return [f"{where}, {names[leader['id']]} gives {_rate(leader)}, with no rival to rank it against."]
    few = f"too few samples to rank {'them' if not ranking.best else 'the others'}: set timing.samples to {MIN_BLOCKS}"
    if not ranking.best:
        return [f"{where}, points give up to {_rate(leader)}, but there are {few} or more."]
    most = f"the most {leader['throughput'] and leader['throughput']['unit']} a second{among}"
    choice = some((f"{names[record['id']]} ({_rate(record)})" for record in ranking.best), _MOST_NAMED + 1, "or")
    widest = ranking.widest_gap(ranking.best)
    doubt = f", though the samples could hide a gap of {gap(widest)}" if widest > 1 + min_difference else ""
    sentences = [f"{where}, use {choice}: {'they tie for' if ranking.tied else 'it gives'} {most}{doubt}."]
    if ranking.behind:
        ratio, next_best = ranking.behind[0].ratio, ranking.behind[0].record
        sentences.append(
            f"Next is {names[next_best['id']]} ({_rate(next_best)}), which takes {factor(ratio.value)} as long "
            f"for the same work{interval(ratio)}."
        )
    sentences += _other_parameters(rivals, ranking, min_difference)
    return sentences + [f"There are {few} or more."] * bool(ranking.unranked)


def _other_parameters(rivals: list[Record], overall: Ranking, min_difference: float) -> list[str]:
    """A model or a sequence length is often a given, and whoever needs another one still has a choice to make."""
    sentences = []
    for label, group in by_parameters(rivals).items():
        if len(group) > 1 and overall.leader not in group and (best := rank(group, min_difference).best):
            names = entrants(group)
            choice = some((f"{names[record['id']]} ({_rate(record)})" for record in best), _MOST_NAMED, "or")
            sentences.append(f"If you need {label}, use {choice}.")
    return sentences[:_MOST_NAMED]


def _rate(record: Record) -> str:
    work = record["throughput"]
    return format_throughput(work["per_s"], work["unit"]) if work and work["per_s"] else "too fast to time"
