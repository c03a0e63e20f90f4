"""What changed between two sweeps, point by point."""

from collections import Counter

from pipeline.analysis.comparison.changes import PointChange, SetupDifference, SweepComparison
from pipeline.analysis.comparison.collectives import new_collectives
from pipeline.analysis.comparison.costs import cost_changes, time_changes, why_costs_differ, why_times_differ
from pipeline.analysis.comparison.outcomes import added_changes, finding_changes, outcome_changes
from pipeline.analysis.comparison.setups import setup_differences
from pipeline.analysis.comparison.values import compare_values
from pipeline.analysis.phrases import point_name
from pipeline.analysis.selection import min_difference
from pipeline.errors import UsageError
from pipeline.results.axes import Axes
from pipeline.results.records import Results
from pipeline.wording import counted, printable

__all__ = ["PointChange", "SetupDifference", "SweepComparison", "compare"]

_SOUND = ("ok", "unchecked", "planned")
_COMPILED = (*_SOUND, "wrong")


def compare(old: Results, new: Results) -> SweepComparison:
    """Match points by their axes. Raises UsageError if there is nothing to hold the new sweep against."""
    before, after = ({Axes.of(point).key(): point for point in side["points"]} for side in (old, new))
    pairs = [(before[axes], point) for axes, point in after.items() if axes in before]
    if not pairs:
        raise UsageError(
            printable(f"the sweeps have no point in common: {_sample(old, 'old')}, {_sample(new, 'new')}.")
        )
    if all(was["status"] == "pending" for was, _ in pairs):
        raise UsageError("every point that the sweeps share is still pending in the old one; resume it first.")

    changes: list[PointChange] = []
    on_request: list[PointChange] = []
    same_values = 0
    unjudged: Counter[tuple[str, str]] = Counter()
    for was, now in pairs:
        changes += [*outcome_changes(was, now), *finding_changes(was, now)]
        if was["status"] == "pending":
            unjudged["Changes", "the old sweep did not finish them"] += 1
        if was["status"] in _COMPILED and now["status"] in _COMPILED:
            values = compare_values(was, now)
            same_values += not (values.changed or values.unknown or values.drowned)
            if values.changed:
                changes.append(PointChange("changed", now, values.changed))
            if values.unknown:
                unjudged["The outputs' values", values.unknown] += 1
                on_request.append(PointChange("untold", now, values.unknown, "changed"))
            if values.drowned:
                unjudged["Some outputs' values", f"rounding alone moves {values.drowned} as far as a change would"] += 1
        if was["status"] not in _SOUND or now["status"] not in _SOUND:
            continue
        if reason := why_costs_differ(was, now):
            unjudged["Memory and communication", reason] += 1
        else:
            changes += cost_changes(was, now)
        if reason := why_times_differ(was, now):
            unjudged["Times", reason] += 1
        else:
            changes += time_changes(was, now, min_difference(new))
    for added in (point for axes, point in after.items() if axes not in before):
        changes += added_changes(added)
        on_request += new_collectives([], added)
    changes += [
        PointChange("removed", point, f"was {point['status']}") for axes, point in before.items() if axes not in after
    ]

    notes = [f"{what} were not judged at {counted(count, 'point')}: {why}." for (what, why), count in unjudged.items()]
    if old["sweep"]["verb"] == "run" and new["sweep"]["verb"] == "plan":
        notes.insert(0, "The new sweep is a plan, so it cannot show whether results are still correct.")
    differences = setup_differences(old["sweep"], new["sweep"], pairs)
    return SweepComparison(len(pairs), changes, differences, notes, same_values, on_request)


def _sample(results: Results, side: str) -> str:
    points = results["points"]
    return f"the {side} one starts with {point_name(points[0])}" if points else f"the {side} one is empty"
