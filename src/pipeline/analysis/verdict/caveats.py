"""Sentences about what took no part in the verdict, and about how far its numbers can be trusted."""

from collections.abc import Sequence

from pipeline.analysis.phrases import capitalised, percent, some
from pipeline.analysis.precision import checked_in
from pipeline.analysis.scaling import scaling_series
from pipeline.analysis.selection import (
    contender,
    contests,
    device_kinds,
    different_operations,
    eligible,
    grouped,
    on_virtual_devices,
    time_of,
    varying,
)
from pipeline.analysis.statistics import has_interval, unsteadiness
from pipeline.results.axes import Axes, Role
from pipeline.results.records import Record
from pipeline.wording import counted

# A machine is noisy when most of a workload's points are more unsteady than this.
NOISY_ABOVE = 0.2
_PLURALS = {
    "strategy": "some strategies",
    "size": "sizes",
    "xla_flags": "sets of XLA flags",
    "params": "parameters",
    "mesh": "meshes",
    "env": "environment variables",
}


def unfinished_sentences(points: Sequence[Record]) -> list[str]:
    by_status = grouped(points, lambda point: point["status"])
    parts = []
    for status, group in by_status.items():
        was = "was" if len(group) == 1 else "were"
        fate = {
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
    sentences = [
        *_precision(timed),
        *_near_ties(timed),
        *_smaller_checks(timed),
        *_noise(timed),
        *_empty_profiles(timed),
    ]
    kinds, apart = device_kinds(timed), []
    if different_operations(points) and not all(has_interval(time_of(point)) for point in timed):
        sentences.append("Some of these figures rest on too few samples for an interval; raise timing.samples.")
    if len(kinds) > 1:
        sentences.append(
            f"Points ran on different hardware ({some(kinds)}), so batches may not be comparable "
            "and no device count is advised."
        )
    elif not on_virtual_devices(timed) and scaling_series(points):
        apart.append("device counts")
    if not different_operations(points):
        apart += dict.fromkeys(name for rivals in contests(timed) for name in _timed_apart(rivals))
    if apart:
        sentences.append(
            f"{capitalised(some(apart))} ran in separate batches, not interleaved, so drift between them is not in "
            "the intervals."
        )
    return sentences


def _timed_apart(rivals: list[Record]) -> list[str]:
    """The axes along which rivals did not take turns. Strategies do, unless a crash or a resume separated them."""
    axes = {point["id"]: Axes.of(point) for point in rivals}
    names = varying(each.flat(Role.PROBLEM | Role.CONTENDER) for each in axes.values())

    def separates(name: str) -> bool:
        alike = grouped(rivals, lambda point: axes[point["id"]].key(without=(name,))).values()
        return any(len({time_of(point)["turn_group"] for point in group}) > 1 for group in alike)

    return [_PLURALS.get(name.partition(".")[0], name) for name in names if separates(name)]


def _precision(timed: list[Record]) -> list[str]:
    """Of the points that were checked alike, the one that could hide the largest error speaks for all."""
    checks = [(point, point["check"]) for point in timed if point["check"] and checked_in(point)]
    groups = grouped(checks, lambda pair: (pair[1]["precision"], str(pair[1]["widened_from"]), pair[1]["note"]))
    sentences = []
    for (_, _, note), group in groups.items():
        coarsest, _ = max(group, key=lambda pair: pair[1]["resolution"] or 0)
        subject = "Checked" if len(group) == len(timed) else f"At {counted(len(group), 'point')}, checked"
        sentences.append(f"{subject} in {checked_in(coarsest)}." + (f" {note.rstrip('.')}." if note else ""))
    return sentences[:3]


def _near_ties(timed: list[Record]) -> list[str]:
    excuses = [excuse for point in timed if (excuse := point["excuse"]) and excuse["kind"] == "near_tie"]
    if not excuses:
        return []
    lines = some(dict.fromkeys(excuse["source"] for excuse in excuses if excuse["source"]), 3)
    elements = counted(max(excuse["elements"] or 0 for excuse in excuses), "element")
    return [
        f"At {counted(len(excuses), 'point')}, rounding decides near ties{lines and f' at {lines}'} otherwise than on "
        f"one device, which changes up to {elements} and is no error."
    ]


def _smaller_checks(timed: list[Record]) -> list[str]:
    count = sum(point["check"] is not None and point["check"]["size"] != point["size"] for point in timed)
    return [f"For {counted(count, 'point')}, the result was checked at a smaller size than was timed."] if count else []


def _empty_profiles(timed: list[Record]) -> list[str]:
    count = sum(bool(point["trace"] and point["collectives"] is not None and not point["profile"]) for point in timed)
    why = "it was cut short, or on a GPU the profiler could not load CUPTI, which the point's log would say"
    return [f"For {counted(count, 'point')}, the profiler's trace gives no times: {why}."] if count else []


def _noise(timed: list[Record]) -> list[str]:
    noisy = sum(has_interval(time_of(point)) and unsteadiness(time_of(point)) > NOISY_ABOVE for point in timed)
    if 2 * noisy <= len(timed):
        return []
    return [
        f"The machine was noisy: at {noisy:,} of {counted(len(timed), 'point')}, times moved by over "
        f"{percent(NOISY_ABOVE)} from round to round."
    ]
