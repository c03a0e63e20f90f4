"""Scaling curves: runs whose metrics' steps are device counts, which the UI draws as lines.

The UI draws one chart for each metric name, so every workload and size has names of its own.
"""

import re
from dataclasses import dataclass

from pipeline.analysis.points import eligible, grouped, nominal_size, on_virtual_devices
from pipeline.analysis.scaling import Step, scaling_series
from pipeline.report.colours import strategy_colours
from pipeline.report.tracking.points import short_size
from pipeline.report.tracking.runs import (
    COLOUR,
    DESCRIPTION,
    KIND,
    ORDER,
    Series,
    WantedRun,
    fingerprint,
    fitted,
    measured,
)
from pipeline.sweep.records import Record, Results, needed_bytes, sent_bytes

DEVICES = "devices"
INTERVALS = "intervals"


@dataclass(frozen=True)
class Curves:
    runs: list[WantedRun]
    charts: dict[str, list[str]]  # heading -> metrics; each workload's largest size comes before any smaller one


@dataclass(frozen=True, order=True)
class _Family:
    """The points that share a chart."""

    workload: str
    mode: str
    size: int  # per device under weak scaling

    @property
    def heading(self) -> str:
        # MLflow allows few characters in a metric's name.
        workload = re.sub(r"[^\w-]", "_", fitted(self.workload, 40))
        return f"{workload} {short_size(self.size)}" + (" per device" if self.mode == "weak" else "")


def scaling_curves(results: Results) -> Curves:
    """A run for each workload, strategy and set of flags. Only correct points count; in a plan, all that compiled."""
    records = results["points"]
    families = _families([*eligible(records), *(record for record in records if record["status"] == "planned")])
    steps = {(str(s.mode), step.record["id"]): step for s in scaling_series(records) for step in s.steps}
    metrics: dict[tuple[str, str, str], dict[str, Series]] = {}
    charts: dict[_Family, set[str]] = {family: set() for family in families}
    for family, members in families.items():
        cells = grouped(members, lambda r: (r["devices"], r["strategy"], r["xla_flags"] or ""))
        for (devices, strategy, flags), layouts in sorted(cells.items()):
            record = min(layouts, key=lambda r: r["time"]["median_s"] if r["time"] else 0)
            values = measured(_values(family.heading, record, steps.get((family.mode, record["id"]))), devices)
            charts[family].update(values)
            curve = metrics.setdefault((family.workload, strategy, flags), {})
            for name, series in values.items():
                curve.setdefault(name, {}).update(series)
    return Curves(_runs(results, metrics), _by_importance(charts))


def _families(records: list[Record]) -> dict[_Family, list[Record]]:
    """Those that span several device counts. A point on one device belongs to both scaling modes."""
    alone = grouped((r for r in records if r["devices"] == 1), lambda r: (r["workload"], r["size"]))
    spread = grouped(
        (r for r in records if r["devices"] > 1), lambda r: _Family(r["workload"], r["scaling"], nominal_size(r))
    )
    families = {family: [*alone.get((family.workload, family.size), []), *spread[family]] for family in sorted(spread)}
    return {family: members for family, members in families.items() if len({r["devices"] for r in members}) > 1}


def _values(heading: str, record: Record, step: Step | None) -> dict[str, float | None]:
    values: dict[str, float | None] = {DEVICES: record["devices"]}
    if record["time"]:
        values[f"time_ms/{heading}"] = record["time"]["median_s"] * 1e3
    else:
        needed, sent = needed_bytes(record), sent_bytes(record)
        values[f"memory_MiB/{heading}"] = None if needed is None else needed / 2**20
        values[f"sent_MiB/{heading}"] = None if sent is None else sent / 2**20
    for name, ratio in (("speedup", step.speedup), ("efficiency", step.efficiency)) if step else ():
        values[f"{name}/{heading}"] = ratio.value
        values[f"{INTERVALS}/{name} {heading} low"] = ratio.low
        values[f"{INTERVALS}/{name} {heading} high"] = ratio.high
    return values


def _by_importance(charts: dict[_Family, set[str]]) -> dict[str, list[str]]:
    by_workload = grouped(sorted(charts, key=lambda family: -family.size), lambda family: family.workload)
    ranked = sorted((rank, family) for families in by_workload.values() for rank, family in enumerate(families))
    order = ("time_ms", "speedup", "efficiency", "memory_MiB", "sent_MiB")
    return {
        family.heading: [name for name in order if f"{name}/{family.heading}" in charts[family]] for _, family in ranked
    }


def _runs(results: Results, metrics: dict[tuple[str, str, str], dict[str, Series]]) -> list[WantedRun]:
    colours, description = strategy_colours(results), _description(results["points"])
    several_workloads = len({workload for workload, _, _ in metrics}) > 1
    runs = []
    for place, ((workload, strategy, flags), curve) in enumerate(sorted(metrics.items())):
        name = " ".join(filter(None, [strategy, flags, workload if several_workloads else "", "curve"]))
        params = {"workload": workload, "strategy": strategy, "xla_flags": flags}
        tags = {KIND: "curve", ORDER: f"3.{place:06}", COLOUR: colours[strategy], DESCRIPTION: description}
        runs.append(WantedRun(fingerprint(params), name, "FINISHED", params, tags, curve))
    return runs


def _description(records: list[Record]) -> str:
    sentences = ["A metric's step is the number of devices."]
    if timed := eligible(records):
        sentences.append(
            "Only correct points are drawn. Speed-up and efficiency are against the fastest point of any strategy on "
            "the fewest devices, from a separate batch whose samples were not interleaved with these."
        )
        if any(record["processes"] > 1 for record in timed):
            sentences.append("Where a device count ran with several process counts, the fastest is drawn.")
        if on_virtual_devices(timed):
            sentences.append("Virtual CPU devices share the same cores, so their times say nothing about scaling.")
    return " ".join(sentences)
