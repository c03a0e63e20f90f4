"""Which charts a workload gets, and what goes into them. Points with other parameters never share a curve."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from pipeline.analysis.phrases import GridPhrases, capitalised, on_devices, size_label, some
from pipeline.analysis.predictions import GpuHours
from pipeline.analysis.scaling import Family, families
from pipeline.analysis.selection import (
    by_parameters,
    conditions_of,
    contender,
    different_operations,
    grouped,
    on_virtual_devices,
    seconds_of,
    work_of,
)
from pipeline.report import marks
from pipeline.report.bar_charts import BarCharts
from pipeline.report.cells import throughput_in, work_units
from pipeline.report.colours import Style
from pipeline.report.details import usable
from pipeline.report.shapes import Chart, ChartCurve, Guide, Lines, Mark, Panel
from pipeline.results.records import Record, needed_bytes
from pipeline.wording import counted, format_bytes

MOST_PANELS = 4
MOST_CURVES = 12

Item = TypeVar("Item")
Measure = Callable[[Record], Mark]


def workload_charts(points: Sequence[Record], styles: dict[str, Style]) -> list[Chart]:
    """`styles` is by id."""
    parameters = {point["id"]: label for label, group in by_parameters(points).items() for point in group}
    marked = "predicted " * any(point["predicted"] for point in points)
    lines = _LineCharts(GridPhrases(points), styles, list(grouped(points, conditions_of)), parameters, marked)
    bars = BarCharts(styles, parameters)
    timed = [point for point in points if seconds_of(point)]
    sized = [point for point in points if needed_bytes(point)]
    return [
        *lines.throughput_by_memory(sized),
        *bars.time_split(timed),
        *lines.bandwidth([p for p in timed if marks.bandwidth(p).value > 0 and marks.message_bytes(p) > 0]),
        *lines.time_by_size(timed),
        *lines.time_by_devices(timed),
        *lines.gpu_hours(timed),
        *bars.time([point for point in timed if point["time"]]),
        *(list(lines.memory(sized)) or bars.memory(sized)),
        *bars.sent([point for point in points if point["collectives"] is not None]),
    ]


@dataclass(frozen=True)
class _LineCharts:
    grid: GridPhrases
    styles: dict[str, Style]
    conditions: list[Hashable]
    parameters: dict[str, str]  # by id
    marked: str  # "predicted ", in a plan

    def throughput_by_memory(self, points: list[Record]) -> Iterator[Chart]:
        for unit in work_units(points)[:1]:
            working = [point for point in points if throughput_in(unit, point)]
            if len(working) > 1:
                panels, notes = self._panels_by_place(working, lambda p: needed_bytes(p) or 0, marks.throughput, True)
                limit = min(filter(None, (point["memory"]["limit_bytes"] for point in working)), default=None)
                if limit and not all(panel.x_limit for panel in panels):
                    notes.append(f"The limit, {format_bytes(limit)}, is not drawn where it is far off.")
                title = capitalised(f"{self.marked}{unit}/s by memory")
                yield Chart("throughput", title, Lines("memory per device", "bytes", "count", panels), notes)

    def bandwidth(self, points: list[Record]) -> Iterator[Chart]:
        if points:
            panels, notes = self._panels_by_place(points, marks.message_bytes, marks.bandwidth)
            body = Lines("message size", "bytes", "rate", panels)
            yield Chart("bandwidth", "Bus bandwidth", body, [*notes, *_virtual(points, "interconnects")])

    def time_by_size(self, points: list[Record]) -> Iterator[Chart]:
        points = [point for point in points if point["size"]]
        if len({self.grid.size_of(point) for point in points}) > 1:
            panels, notes = self._panels_by_place(points, self.grid.size_of, marks.time)
            body = Lines("size per device" if self.grid.weak else "size", "count", "seconds", panels)
            yield Chart("time-by-size", capitalised(f"{self.marked}time per call by size"), body, notes)

    def time_by_devices(self, points: list[Record]) -> Iterator[Chart]:
        ideal = (lambda _: None) if different_operations(points) else _ideal
        panels, notes = self._panels_by_family(points, marks.time, ideal)
        if panels:
            if not self.marked:
                notes += _virtual(points, "scaling") or ["Device counts ran in separate batches, not interleaved."]
            body = Lines("devices", "count", "seconds", panels)
            yield Chart("time-by-devices", capitalised(f"{self.marked}time per call by devices"), body, notes)

    def gpu_hours(self, points: list[Record]) -> Iterator[Chart]:
        cost = GpuHours.of(points)
        panels, notes = self._panels_by_family(
            list(filter(cost.hours, points)), lambda p: Mark(cost.hours(p) or 0, marks.status(p)), lambda _: None
        )
        if panels:
            notes.append("Where a curve climbs, further GPUs buy time at a higher price.")
            title = f"Predicted GPU-hours for {cost.amount}"
            yield Chart("gpu-hours", title, Lines("devices", "count", "count", panels), notes)

    def memory(self, points: list[Record]) -> Iterator[Chart]:
        panels, notes = self._panels_by_family(points, marks.memory, _limit)
        if panels:
            yield Chart("memory", "Memory per device", Lines("devices", "count", "bytes", panels), notes)

    def _panels_by_place(
        self, points: list[Record], x_of: Callable[[Record], int], measure: Measure, by_work: bool = False
    ) -> tuple[list[Panel], list[str]]:
        """Throughputs compare across parameters, and so share a panel. Times do not."""
        places = grouped(points, lambda p: ("" if by_work else self.parameters[p["id"]], p["devices"], p["processes"]))
        panels = [
            Panel(
                ", ".join(filter(None, [on_devices(places[place][0]), place[0]])),
                self._curves(places[place], x_of, measure, processes=False),
                x_limit=marks.tightest_limit(places[place]) if by_work else None,
            )
            for place in _spread_out(sorted(places))
        ]
        return _capped(panels, len(places), self._with_parameters("device counts"))

    def _panels_by_family(
        self, points: list[Record], measure: Measure, guide: Callable[[Family], Guide | None]
    ) -> tuple[list[Panel], list[str]]:
        found, panels = families(points), []
        for family in _spread_out(found):
            size = size_label(family.size, " per device" if family.mode == "weak" else "")
            title = ", ".join(filter(None, [size, self.parameters[family.members[0]["id"]]]))
            curves = self._curves(family.members, lambda p: p["devices"], measure, processes=self.grid.processes_vary)
            panels.append(Panel(title, curves, guide(family)))
        return _capped(panels, len(found), self._with_parameters("sizes"))

    def _with_parameters(self, noun: str) -> str:
        if noun == "sizes" and not any(self.grid.sizes):
            return "sets of parameters"
        return f"combinations of {noun} and parameters" if any(self.parameters.values()) else noun

    def _curves(
        self, points: list[Record], x_of: Callable[[Record], int], measure: Measure, *, processes: bool
    ) -> list[ChartCurve]:
        def company(point: Record) -> tuple[int, str]:
            return point["processes"] * processes, self.parameters[point["id"]]

        companies = sorted(grouped(points, company))
        mixed = len({parameters for _, parameters in companies}) > 1
        curves = []
        for (name, (count, parameters)), group in grouped(points, lambda p: (contender(p), company(p))).items():
            label = ", ".join([name, *[counted(count, "process")] * processes, *[parameters] * mixed])
            variant = self.conditions.index(conditions_of(group[0]))
            variant += len(self.conditions) * companies.index((count, parameters))
            placed = [(float(x_of(point)), measure(point)) for point in sorted(group, key=x_of)]
            curves.append(ChartCurve(label, self.styles[group[0]["id"]], variant, placed))
        return curves


def _ideal(family: Family) -> Guide | None:
    if not (correct := list(filter(usable, family.members))):
        return None
    fewest, most = correct[0]["devices"], family.members[-1]["devices"]
    if not family.size and len(set(map(work_of, correct))) > 1:  # a script's batch may grow with its devices
        return None
    seconds = min(marks.time(point).value for point in correct if point["devices"] == fewest)
    return Guide("ideal", [(fewest, seconds), (most, seconds if family.mode == "weak" else seconds * fewest / most)])


def _limit(family: Family) -> Guide | None:
    if not (limit := marks.tightest_limit(family.members)):
        return None
    return Guide(f"limit, {format_bytes(limit)}", [(family.members[end]["devices"], limit) for end in (0, -1)])


def _virtual(points: list[Record], subject: str) -> list[str]:
    note = f"Virtual devices share the CPU's cores, so this says nothing about {subject}."
    return [note] * on_virtual_devices(points)


def _spread_out(items: list[Item]) -> list[Item]:
    """At most MOST_PANELS of `items`, evenly spaced, with the first and the last."""
    if len(items) <= MOST_PANELS:
        return items
    return [items[round(index * (len(items) - 1) / (MOST_PANELS - 1))] for index in range(MOST_PANELS)]


def _capped(panels: list[Panel], available: int, noun: str) -> tuple[list[Panel], list[str]]:
    notes = [f"Shows {len(panels)} of {available:,} {noun}; the table has all."] if len(panels) < available else []
    labels = list(dict.fromkeys(curve.label for panel in panels for curve in panel.curves))
    if len(labels) > MOST_CURVES:
        notes.append(f"Not drawn: {some(labels[MOST_CURVES:])}.")
    kept = set(labels[:MOST_CURVES])
    panels = [replace(panel, curves=[curve for curve in panel.curves if curve.label in kept]) for panel in panels]
    return [panel for panel in panels if panel.curves], notes
