"""Sentences about what took no part in the verdict, and about how far its numbers can be trusted."""

from collections.abc import Sequence

from pipeline.analysis.phrases import Grid, percent, some
from pipeline.analysis.points import (
    cell_of,
    contender,
    device_kinds,
    different_operations,
    eligible,
    grouped,
    on_virtual_devices,
    time_of,
)
from pipeline.analysis.scaling import scaling_series
from pipeline.analysis.statistics import has_interval, unsteadiness
from pipeline.sweep.records import Record
from pipeline.wording import counted

# A machine is noisy when most of a workload's points are more unsteady than this.
NOISY_ABOVE = 0.2


def wrong_sentences(points: Sequence[Record]) -> list[str]:
    wrong = [point for point in points if point["status"] == "wrong"]
    if not wrong:
        return []
    by_name = grouped(wrong, contender)
    subject = f"{some(by_name)} {'gives a wrong result' if len(by_name) == 1 else 'give wrong results'}"
    if len({frozenset(map(cell_of, group)) for group in by_name.values()}) == 1:
        return [f"{subject} {Grid(points).where(wrong)}."]
    return [f"{subject}, at {counted(len(wrong), 'point')} in all."]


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


def virtual_sentences(points: Sequence[Record]) -> list[str]:
    if not on_virtual_devices(point for point in points if point["time"] and point["devices"] > 1):
        return []
    links = " or real interconnects" if different_operations(points) else ""
    return [f"The devices are virtual and share the CPU's cores, so these times say nothing about scaling{links}."]


def measurement_caveats(points: Sequence[Record]) -> list[str]:
    timed = eligible(points)
    sentences = [*_smaller_checks(timed), *_noise(timed)]
    kinds, apart = device_kinds(timed), []
    if different_operations(points) and not all(has_interval(time_of(point)) for point in timed):
        sentences.append("Some of these figures rest on too few samples for an interval; raise timing.samples.")
    if len(kinds) > 1:
        sentences.append(
            f"Points ran on different hardware ({some(kinds)}), so batches may not be comparable "
            "and no device count is advised."
        )
    elif not on_virtual_devices(timed) and scaling_series(points):
        apart.append("Device counts")
    cells = grouped(timed, cell_of).values()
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
    noisy = sum(has_interval(time_of(point)) and unsteadiness(time_of(point)) > NOISY_ABOVE for point in timed)
    if 2 * noisy <= len(timed):
        return []
    return [
        f"The machine was noisy: at {noisy:,} of {counted(len(timed), 'point')}, times moved by over "
        f"{percent(NOISY_ABOVE)} from round to round."
    ]
