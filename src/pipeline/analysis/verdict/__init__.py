"""A few plain sentences for each workload: which strategy, on how many devices, and how sure that is."""

from collections.abc import Sequence

from pipeline.analysis.points import by_workload, different_operations, eligible, min_difference
from pipeline.analysis.verdict.bandwidths import bandwidth_sentences
from pipeline.analysis.verdict.caveats import (
    measurement_caveats,
    unfinished_sentences,
    virtual_sentences,
    wrong_sentences,
)
from pipeline.analysis.verdict.device_counts import scaling_sentences
from pipeline.analysis.verdict.plans import plan_sentences
from pipeline.analysis.verdict.winners import ranking_sentences
from pipeline.sweep.records import Record, Results
from pipeline.wording import printable

__all__ = ["sweep_caveats", "verdict"]


def verdict(results: Results) -> dict[str, list[str]]:
    """Sentences by workload. They hold no control characters, but names in them may look like markup."""
    planned, difference = results["sweep"]["verb"] == "plan", min_difference(results)
    return {
        workload: [printable(text).replace("\n", "\\n") for text in _sentences(points, planned, difference)]
        for workload, points in by_workload(results["points"]).items()
    }


def sweep_caveats(results: Results) -> list[str]:
    """What holds for every workload, and so is said once, after their verdicts."""
    return virtual_sentences(results["points"])


def _sentences(points: Sequence[Record], planned: bool, difference: float) -> list[str]:
    if planned:
        answers = plan_sentences(points)
    elif different_operations(points):
        answers = bandwidth_sentences(points)
    else:
        answers = [*scaling_sentences(points, difference), *ranking_sentences(points, difference)]
    return [
        *wrong_sentences(points),
        *(answers or [_why_no_answer(points, planned)]),
        *unfinished_sentences(points),
        *measurement_caveats(points),
    ]


def _why_no_answer(points: Sequence[Record], planned: bool) -> str:
    if planned:
        return "No point was compiled."
    if eligible(points):
        return "No strategy can be advised."
    return "No point was both timed and correct, so nothing is ranked."
