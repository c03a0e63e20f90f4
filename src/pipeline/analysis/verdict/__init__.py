"""A few plain sentences for each workload: which strategy, on how many devices, and how sure that is."""

from collections.abc import Sequence

from pipeline.analysis.seeking import best_layout, stepping_stones
from pipeline.analysis.selection import (
    by_workload,
    different_operations,
    eligible,
    min_difference,
    never_wrong,
    work_of,
)
from pipeline.analysis.verdict.alarms import alarm_sentences
from pipeline.analysis.verdict.bandwidths import bandwidth_sentences
from pipeline.analysis.verdict.caveats import measurement_caveats, unfinished_sentences, virtual_sentences
from pipeline.analysis.verdict.choice import choice_sentences
from pipeline.analysis.verdict.device_counts import scaling_sentences
from pipeline.analysis.verdict.fitting import limit_sentences
from pipeline.analysis.verdict.parameters import per_parameters
from pipeline.analysis.verdict.plans import measured_links_sentences, plan_sentences
from pipeline.analysis.verdict.sought import sought_sentences
from pipeline.analysis.verdict.throughput import throughput_sentences
from pipeline.analysis.verdict.winners import ranking_sentences
from pipeline.results.records import Record, Results, fits
from pipeline.wording import printable

__all__ = ["sweep_caveats", "verdict"]


def verdict(results: Results) -> dict[str, list[str]]:
    """Sentences by workload, worst news first. They hold no control characters, but may look like markup."""
    return {
        workload: [printable(text).replace("\n", "\\n") for text in _sentences(points, results)]
        for workload, points in by_workload(results["points"]).items()
    }


def sweep_caveats(results: Results) -> list[str]:
    """What holds for every workload, and so is said once, after their verdicts."""
    return [*virtual_sentences(results["points"]), *measured_links_sentences(results), *limit_sentences(results)]


def _sentences(tried: Sequence[Record], results: Results) -> list[str]:
    planned, passed = results["sweep"]["verb"] != "run", stepping_stones(tried)
    points = [point for point in tried if point["id"] not in passed]
    if planned:
        answers = [*sought_sentences(tried), *plan_sentences(points), *choice_sentences(points, results)]
    else:
        answers = _measured_answers(points, min_difference(results))
    return [
        *_search_sentences(points),
        *alarm_sentences(points),
        *(answers or [_why_no_answer(points, planned)]),
        *unfinished_sentences(points),
        *measurement_caveats(points),
    ]


def _search_sentences(points: Sequence[Record]) -> list[str]:
    """A search's first point is its best, and holds the notes on the whole."""
    if (best := best_layout(points)) is None or (layout := best["layout"]) is None:
        return []
    answer = [f"The best layout found is {best['strategy']}: {layout['sentence']}."]
    is_usable = best["status"] == "planned" and fits(best) is not False
    return [*answer, *layout["notes"]] if is_usable else [*layout["notes"], *answer]


def _measured_answers(points: Sequence[Record], difference: float) -> list[str]:
    if different_operations(points):
        return per_parameters(points, bandwidth_sentences)
    trusted = never_wrong(points)
    ids = {point["id"] for point in trusted}

    def among(group: Sequence[Record]) -> list[Record]:
        return [point for point in group if point["id"] in ids]

    if eligible(trusted) and all(map(work_of, eligible(trusted))):
        scaling = per_parameters(points, lambda group: scaling_sentences(group, among(group), difference))
        return [*throughput_sentences(points, trusted, difference), *scaling]
    return per_parameters(
        points,
        lambda group: [
            *scaling_sentences(group, among(group), difference),
            *ranking_sentences(group, among(group), difference),
        ],
    )


def _why_no_answer(points: Sequence[Record], planned: bool) -> str:
    if planned:
        return "No point was compiled."
    if eligible(points):
        return "No strategy can be advised."
    return "No point was both timed and correct, so nothing is ranked."
