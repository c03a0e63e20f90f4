"""Sentences about how many devices to use."""

from collections.abc import Sequence

from pipeline.analysis.phrases import capitalised, factor, interval, on_devices, percent, percent_interval, ranges, some
from pipeline.analysis.ranking import rank
from pipeline.analysis.scaling import Payoff, ScalingStep, Series, payoff, scaling_series
from pipeline.analysis.selection import (
    cell_of,
    contender,
    device_kinds,
    eligible,
    grouped,
    on_virtual_devices,
    time_of,
    work_of,
)
from pipeline.analysis.statistics import has_interval
from pipeline.results.records import Record
from pipeline.wording import counted, format_seconds, listed

_MOST_CHOICES = 3
_MOST_CLAUSES = 4


def scaling_sentences(points: Sequence[Record], trusted: Sequence[Record], min_difference: float) -> list[str]:
    """Advice for the largest size, and a summary of the others. None where the devices cannot support any."""
    if on_virtual_devices(eligible(points)) or len(device_kinds(eligible(points))) > 1:
        return []
    aside = ", leaving wrong strategies aside" if len(eligible(trusted)) < len(eligible(points)) else ""
    sentences = []
    for family in grouped(scaling_series(trusted), lambda series: series.mode).values():
        *smaller, largest = family
        scope = f"At size {largest.size:,}" + (" per device (weak scaling)" if largest.mode == "weak" else "")
        if not largest.size:
            scope = "Under weak scaling" if largest.mode == "weak" else ""
        sentences.append(capitalised(f"{scope}{aside}, {_advice(largest, min_difference)}.".removeprefix(", ")))
        smaller = [series for series in smaller if series.size]
        if any(has_interval(time_of(series.base)) for series in smaller):
            sentences.append(_smaller_sizes(smaller, min_difference))
    return sentences


def _advice(series: Series, min_difference: float) -> str:
    paid = payoff(series, min_difference)
    last = paid.last.record
    if paid.gain is not None and paid.gain.low is None and last is series.base:
        return "there are too few samples to say how many devices pay"
    cell = [step.record for step in series.steps if cell_of(step.record) == cell_of(last)]
    ranking = rank(cell, min_difference)
    names = list(map(contender, ranking.best))
    # With a wide tie, or no ranking, the device count is all the advice there is.
    choice = f"{listed(names, 'or')} on " if 0 < len(names) <= _MOST_CHOICES else ""
    advice = f"use {choice}{on_devices(last)} ({format_seconds(time_of(last)['median_s'])})"
    if last is not series.base:
        advice += f": {_speedup(paid.last, series)}"
    return f"{advice}. {_further(paid, series)}"


def _speedup(step: ScalingStep, series: Series) -> str:
    return (
        f"a speed-up of {factor(step.speedup.value)}{interval(step.speedup)} "
        f"over the best on {counted(series.base['devices'], 'device')}, "
        f"at an efficiency of {percent(step.efficiency.value)}{percent_interval(step.efficiency)}"
    )


def _further(paid: Payoff, series: Series) -> str:
    if paid.beyond is None or paid.gain is None:
        return f"Adding devices pays up to {paid.last.record['devices']:,}, the most with a correct result"
    measure = "the throughput" if series.mode == "weak" or _work_varies(series) else "the speed"
    more = counted(paid.beyond.record["devices"], "device")
    result = f"{more} give {factor(paid.gain.value)} {measure}{interval(paid.gain)}"
    if not paid.certain:
        return f"Whether more devices pay is unclear: {result}"
    if paid.last.record is series.base:
        return f"Adding devices does not pay: at best, {result}"
    return f"Adding devices stops paying at {paid.last.record['devices']:,}: at best, {result}"


def _work_varies(series: Series) -> bool:
    return len({work_of(step.record) for step in series.steps}) > 1


def _smaller_sizes(family: list[Series], min_difference: float) -> str:
    sizes = [series.size for series in family]
    unit = " per device" if family[0].mode == "weak" else ""
    parts: list[str] = []
    for outcome, group in grouped(reversed(family), lambda s: _limit(payoff(s, min_difference), s)).items():
        which = some(ranges({series.size for series in group}, sizes), 4)
        subject = "it" if parts else "adding devices"
        parts.append(f"at {'size' if len(group) == 1 else 'sizes'} {which}{unit}, {subject} {outcome}")
    if len(parts) > _MOST_CLAUSES:
        parts[_MOST_CLAUSES - 1 :] = ["the report has the other sizes"]
    return f"{capitalised('; '.join(parts))}."


def _limit(paid: Payoff, series: Series) -> str:
    count = paid.last.record["devices"]
    if not paid.certain:
        return f"may or may not pay beyond {count:,}"
    if paid.beyond is None:
        return f"pays up to {count:,} at least"
    return f"does not pay beyond {count:,}" if paid.last.record is series.base else f"stops paying at {count:,}"
