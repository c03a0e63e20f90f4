"""Sentences about what took no part in the verdict, and about how far its numbers can be trusted."""

from collections.abc import Sequence

from pipeline.analysis.phrases import Grid, percent, some
from pipeline.analysis.points import (
    contender,
    device_kinds,
    different_operations,
    eligible,
    grouped,
    on_virtual_devices,
    time_of,
)
from pipeline.analysis.scaling import scaling_series
from pipeline.analysis.statistics import has_interval, spread
from pipeline.sweep.records import Record
from pipeline.wording import counted

# A point is noisy above this spread, and a machine when this share of a workload's points are.
NOISY_SPREAD = 0.2
NOISY_SHARE = 0.25


def wrong_sentences(points: Sequence[Record]) -> list[str]:
    wrong = [point for point in points if point["status"] == "wrong"]
    if not wrong:
        return []
    by_name = grouped(wrong, contender)
    if len(by_name) == 1:
        return [f"{contender(wrong[0])} gives a wrong result {Grid(points).where(wrong)}."]
    return [f"{some(by_name)} give wrong results, at {counted(len(wrong), 'point')} in all."]


def unfinished_sentences(points: Sequence[Record]) -> list[str]:
    by_status = grouped(points, lambda point: point["status"])
    parts = []
    for status, group in by_status.items():
        was = "was" if len(group) == 1 else "were"
        fate = {
            "failed": "failed",
            "unchecked": f"{was} timed but could not be checked",
            "skipped": f"{was} skipped",
            "pending": f"{'is' if len(group) == 1 else 'are'} still pending",
        }.get(status)
        if fate:
            parts.append(f"{counted(len(group), 'point')} {fate} ({some(grouped(group, contender), 4)})")
    return [f"Left out: {'; '.join(parts)}."] if parts else []


def measurement_caveats(points: Sequence[Record]) -> list[str]:
    timed = eligible(points)
    sentences = [*_smaller_checks(timed), *_noise(timed)]
    kinds, apart = device_kinds(timed), []
    if different_operations(points) and not all(has_interval(time_of(point)) for point in timed):
        sentences.append("Some of these figures rest on too few samples for an interval; raise timing.samples.")
    if on_virtual_devices(timed) and any(point["devices"] > 1 for point in timed):
        subject = "real interconnects or scaling" if different_operations(points) else "scaling"
        sentences.append(
            f"The devices are virtual and share the CPU's cores, so these times tell nothing about {subject}."
        )
    elif len(kinds) > 1:
        sentences.append(
            f"Points ran on different hardware ({some(kinds)}), so batches may not be comparable "
            "and no device count is advised."
        )
    elif scaling_series(points):
        apart.append("Device counts")
    cells = grouped(timed, lambda point: (point["size"], point["devices"], point["processes"])).values()
    if any(len({point["xla_flags"] for point in cell}) > 1 for cell in cells):
        apart.append("sets of XLA flags" if apart else "Sets of XLA flags")
    if any(_timed_apart(cell) for cell in cells) and not different_operations(points):
        apart.append("some strategies" if apart else "Some strategies")
    if apart:
        sentences.append(
            f"{some(apart)} ran in separate batches, not interleaved, so drift between them is not in the intervals."
        )
    return sentences


def _timed_apart(cell: list[Record]) -> bool:
    """Whether strategies that would normally take turns did not, as after a crash or a resume."""
    by_flags = grouped(cell, lambda point: point["xla_flags"]).values()
    return any(len({time_of(point)["turn_group"] for point in group}) > 1 for group in by_flags)


def _smaller_checks(timed: list[Record]) -> list[str]:
    count = sum(point["check"] is not None and point["check"]["size"] < point["size"] for point in timed)
    return [f"For {counted(count, 'point')}, the result was checked at a smaller size than was timed."] if count else []


def _noise(timed: list[Record]) -> list[str]:
    noisy = [width for point in timed if (width := spread(time_of(point))) > NOISY_SPREAD]
    if not noisy or len(noisy) < NOISY_SHARE * len(timed):
        return []
    return [
        f"The machine was noisy: at {len(noisy):,} of {counted(len(timed), 'point')} the middle half of the samples "
        f"spans over {percent(NOISY_SPREAD)} of the median. A quieter machine or more timing.samples would show "
        "smaller differences."
    ]
