"""Scaling curves: runs whose metrics' steps are device counts, which the UI draws as lines.

The UI draws one chart for each metric name, so every workload and size has names of its own.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pipeline.analysis.phrases import GridPhrases
from pipeline.analysis.predictions import GpuHours
from pipeline.analysis.scaling import Family, ScalingStep, families, scaling_series
from pipeline.analysis.selection import by_workload, eligible, grouped, on_virtual_devices, parameters_of
from pipeline.report.colours import point_styles
from pipeline.results.axes import Axes, Role
from pipeline.results.records import Record, Results, needed_bytes, sent_bytes
from pipeline.tracking import markdown
from pipeline.tracking.runs import (
    COLOUR,
    DESCRIPTION,
    KIND,
    ORDER,
    WantedRun,
    as_params,
    fingerprint,
    fitted,
    measured,
    short_settings,
)
from pipeline.wording import counted, short_size

DEVICES = "devices"
INTERVALS = "intervals"
_GROUP = "curve_group"
_DRAWN = ("time_ms", "speedup", "efficiency", "predicted_time_ms", "predicted_gpu_hours", "memory_MiB")


@dataclass(frozen=True)
class Charts:
    """Those of one problem and process count."""

    heading: str
    condition: str  # finds exactly the runs that they draw, since the UI's legend names every run in the list
    metrics: list[str]


@dataclass(frozen=True)
class Curves:
    runs: list[WantedRun]
    charts: list[Charts]  # each workload's largest size comes before any smaller one


def scaling_curves(results: Results) -> Curves:
    """Only correct points count; in a plan, all that compiled."""
    records, styles = results["points"], point_styles(results)
    workloads = by_workload([*eligible(records), *(record for record in records if record["status"] == "planned")])
    steps = {(s.mode, step.record["id"]): step for s in scaling_series(records) for step in s.steps}
    runs: dict[str, WantedRun] = {}
    charts: list[tuple[int, Charts]] = []
    for workload, points in workloads.items():
        hours, description = GpuHours.of(points), _description(points)
        for rank, (family, processes) in enumerate(_by_processes(points)):
            group = fingerprint([workload, parameters_of(family.members[0]), processes])
            drawn: set[str] = set()
            for record in family.members:
                params = _params(record, processes)
                if (key := fingerprint(params)) not in runs:
                    tags = {KIND: "curve", ORDER: f"3.{len(runs):06}", COLOUR: styles[record["id"]].colour}
                    tags |= {DESCRIPTION: description, _GROUP: group}
                    name = [*short_settings(record, Role.CONTENDER), *[workload] * (len(workloads) > 1), "curve"]
                    runs[key] = WantedRun(key, " ".join(name), "FINISHED", params, tags)
                values = _values(_suffix(family), record, steps.get((family.mode, record["id"])), hours)
                for metric, series in measured(values, record["devices"]).items():
                    runs[key].metrics.setdefault(metric, {}).update(series)
                    drawn.add(metric)
            charts += [(rank, each) for each in _charts(family, processes, group, drawn)]
    return Curves(list(runs.values()), [each for _, each in sorted(charts, key=lambda pair: pair[0])])


def _charts(family: Family, processes: int, group: str, drawn: set[str]) -> Iterator[Charts]:
    if metrics := [metric for name in _DRAWN if (metric := f"{name}/{_suffix(family)}") in drawn]:
        parts = [_suffix(family), family.parameters, counted(processes, "process") if processes else ""]
        condition = f"tags.{_GROUP} = '{group}' and metrics.`{metrics[0]}` >= 0"
        yield Charts(fitted(", ".join(filter(None, parts)), 100), condition, metrics)


def _by_processes(points: Sequence[Record]) -> Iterator[tuple[Family, int]]:
    """The largest first. Process counts are parted where a device count has several, and are else given as 0."""
    parted = GridPhrases(points).processes_vary
    for family in sorted(families(points), key=lambda family: -(family.size or 0)):
        for processes, members in sorted(grouped(family.members, lambda r: r["processes"] * parted).items()):
            if members[0]["devices"] < members[-1]["devices"]:
                yield replace(family, members=members), processes


def _suffix(family: Family) -> str:
    # MLflow allows few characters in a metric's name.
    workload = re.sub(r"[^\w-]", "_", fitted(family.workload, 40))
    size = f" {short_size(family.size)}" if family.size else ""
    return workload + size + (" per device" if family.mode == "weak" else "")


def _params(record: Record, processes: int) -> dict[str, str]:
    axes = Axes.of(record).flat(Role.PROBLEM | Role.CONTENDER)
    axes.pop("size", None)
    return as_params(axes | ({"processes": processes} if processes else {}))


def _values(suffix: str, record: Record, step: ScalingStep | None, hours: GpuHours) -> dict[str, float | None]:
    values: dict[str, float | None] = {DEVICES: record["devices"]}
    if record["time"]:
        values[f"time_ms/{suffix}"] = record["time"]["median_s"] * 1e3
    else:
        needed, sent, predicted = needed_bytes(record), sent_bytes(record), record["predicted"]
        values[f"memory_MiB/{suffix}"] = None if needed is None else needed / 2**20
        values[f"sent_MiB/{suffix}"] = None if sent is None else sent / 2**20
        values[f"predicted_time_ms/{suffix}"] = predicted["time_s"] * 1e3 if predicted else None
        values[f"predicted_gpu_hours/{suffix}"] = hours.hours(record)
    for name, ratio in (("speedup", step.speedup), ("efficiency", step.efficiency)) if step else ():
        values[f"{name}/{suffix}"] = ratio.value
        values[f"{INTERVALS}/{name} {suffix} low"] = ratio.low
        values[f"{INTERVALS}/{name} {suffix} high"] = ratio.high
    return values


def _description(points: Sequence[Record]) -> str:
    sentences = ["A metric's step is the number of devices."]
    if timed := eligible(points):
        sentences.append(
            "Only correct points are drawn. Speed-up and efficiency are against the fastest point of any strategy on "
            "the fewest devices, from a separate batch whose samples were not interleaved with these."
        )
        if on_virtual_devices(timed):
            sentences.append("Virtual CPU devices share the same cores, so their times say nothing about scaling.")
    if any(point["predicted"] for point in points):
        sentences.append(
            f"GPU-hours are for {markdown.text(GpuHours.of(points).amount)}. Points that do not fit are drawn too."
        )
    return " ".join(sentences)
