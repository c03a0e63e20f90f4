"""Which charts a workload gets, and what goes into them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pipeline.analysis.phrases import Grid, on_devices, some
from pipeline.analysis.points import (
    contender,
    different_operations,
    eligible,
    fastest,
    grouped,
    nominal_size,
    on_virtual_devices,
    time_of,
)
from pipeline.report.colours import Style
from pipeline.report.shapes import Bar, Bars, Chart, Curve, Guide, Lines, Mark, Panel
from pipeline.sweep.records import Collective, Record, needed_bytes
from pipeline.wording import counted, format_bytes, format_seconds

MOST_PANELS = 4
MOST_CURVES = 12
MOST_BARS = 24

Item = TypeVar("Item")
Measure = Callable[[Record], Mark]


def workload_charts(points: Sequence[Record], styles: dict[str, Style]) -> list[Chart]:
    charts = _Charts(Grid(points), styles, sorted({point["xla_flags"] or "" for point in points}))
    timed = [point for point in points if point["time"] and point["time"]["median_s"] > 0]
    return [
        *charts.bandwidth([p for p in timed if p["bandwidth"] and _bandwidth(p).value > 0 and _message(p) > 0]),
        *charts.time_by_size(timed),
        *charts.time_by_devices(timed),
        *charts.time_by_strategy(timed),
        *charts.memory([point for point in points if needed_bytes(point)]),
        *charts.sent([point for point in points if point["collectives"] is not None]),
    ]


@dataclass(frozen=True)
class _Charts:
    grid: Grid
    styles: dict[str, Style]
    flag_sets: list[str]

    def bandwidth(self, points: list[Record]) -> Iterator[Chart]:
        if points:
            panels, notes = self._panels_by_place(points, _message, _bandwidth)
            body = Lines("message size", "bytes", "rate", panels)
            yield Chart(
                "bandwidth", "Bus bandwidth by message size", body, [*notes, *_virtual(points, "interconnects")]
            )

    def time_by_size(self, points: list[Record]) -> Iterator[Chart]:
        if len({self.grid.size_of(point) for point in points}) > 1:
            panels, notes = self._panels_by_place(points, self.grid.size_of, _time)
            body = Lines("size per device" if self.grid.weak else "size", "count", "seconds", panels)
            yield Chart("time-by-size", "Time per call by size", body, notes)

    def time_by_devices(self, points: list[Record]) -> Iterator[Chart]:
        ideal = (lambda _: None) if different_operations(points) else _ideal
        panels, notes = self._panels_by_size(points, _time, ideal)
        if panels:
            notes += _virtual(points, "scaling") or ["Device counts ran in separate batches, not interleaved."]
            yield Chart(
                "time-by-devices", "Time per call by devices", Lines("devices", "count", "seconds", panels), notes
            )

    def time_by_strategy(self, points: list[Record]) -> Iterator[Chart]:
        """Stands in for the curves where neither size nor device count varies."""
        if len({(point["size"], point["devices"]) for point in points}) == 1:
            bars = [self._bar(point, _time(point), format_seconds) for point in points]
            yield _bar_chart("time", "Time per call", points[0], bars, [])

    def memory(self, points: list[Record]) -> Iterator[Chart]:
        panels, notes = self._panels_by_size(points, _memory, _limit)
        if panels:
            yield Chart("memory", "Memory per device", Lines("devices", "count", "bytes", panels), notes)
        elif points:
            cell, notes = _largest_cell(points)
            bars = [self._bar(point, _memory(point), format_bytes) for point in cell]
            yield _bar_chart("memory", "Memory per device", cell[0], bars, notes, _tightest_limit(cell))

    def sent(self, points: list[Record]) -> Iterator[Chart]:
        if not any(point["collectives"] for point in points):
            return
        example = max((p for p in points if p["collectives"]), key=lambda p: (p["devices"], p["size"]))
        cell, notes = _largest_cell(points, example)
        bars = []
        for point in cell:
            name, style = self._label(point, processes=True), self.styles[point["strategy"]]
            kinds = grouped(point["collectives"] or [], lambda collective: collective["kind"])
            bars += [Bar(f"{name}: {kind}", style, *_traffic(group, point)) for kind, group in kinds.items()]
            if copied := sum((transfer["bytes"] or 0) * transfer["count"] for transfer in point["transfers"] or []):
                bars.append(Bar(f"{name}: copies", style, Mark(copied, point["status"]), format_bytes(copied)))
            elif not kinds:
                bars.append(Bar(name, style, Mark(0, point["status"]), "no collective"))
        notes.append("Collectives are modelled from the compiled program.")
        if any(point["transfers"] for point in cell):
            notes.append("Copies are observed, for a whole process.")
        yield _bar_chart("sent", "Bytes sent per device and call", cell[0], bars, notes)

    def _panels_by_place(
        self, points: list[Record], x_of: Callable[[Record], int], measure: Measure
    ) -> tuple[list[Panel], list[str]]:
        places = grouped(points, lambda point: (point["devices"], point["processes"]))
        shown = _spread_out(sorted(places))
        panels = [
            Panel(on_devices(places[place][0]), self._curves(places[place], x_of, measure, processes=False))
            for place in shown
        ]
        return _capped(panels, len(places), "layouts of devices" if self.grid.processes_vary else "device counts")

    def _panels_by_size(
        self, points: list[Record], measure: Measure, guide: Callable[[list[Record]], Guide | None]
    ) -> tuple[list[Panel], list[str]]:
        alone = grouped((point for point in points if point["devices"] == 1), lambda point: point["size"])
        spread = grouped((p for p in points if p["devices"] > 1), lambda p: (p["scaling"], nominal_size(p)))
        families = {key: [*alone.get(key[1], []), *spread[key]] for key in sorted(spread)}
        varying = [key for key, family in families.items() if len({point["devices"] for point in family}) > 1]
        panels = [
            Panel(
                f"size {size:,}" + (" per device" if mode == "weak" else ""),
                self._curves(families[mode, size], lambda point: point["devices"], measure, processes=True),
                guide(families[mode, size]),
            )
            for mode, size in _spread_out(varying)
        ]
        return _capped(panels, len(varying), "sizes")

    def _curves(
        self, points: list[Record], x_of: Callable[[Record], int], measure: Measure, *, processes: bool
    ) -> list[Curve]:
        process_counts = sorted({point["processes"] for point in points})
        curves = []
        for label, group in grouped(points, lambda point: self._label(point, processes=processes)).items():
            first = group[0]
            variant = self.flag_sets.index(first["xla_flags"] or "")
            if processes and self.grid.processes_vary:
                variant += len(self.flag_sets) * process_counts.index(first["processes"])
            marks = [(float(x_of(point)), measure(point)) for point in sorted(group, key=x_of)]
            curves.append(Curve(label, self.styles[first["strategy"]], variant, marks))
        return curves

    def _label(self, point: Record, *, processes: bool) -> str:
        shown = processes and self.grid.processes_vary
        return contender(point) + (f", {counted(point['processes'], 'process')}" if shown else "")

    def _bar(self, point: Record, mark: Mark, describe: Callable[[float], str]) -> Bar:
        return Bar(self._label(point, processes=True), self.styles[point["strategy"]], mark, describe(mark.value))


def _time(point: Record) -> Mark:
    time = time_of(point)
    return Mark(time["median_s"], point["status"], time["ci_low_s"], time["ci_high_s"])


def _memory(point: Record) -> Mark:
    return Mark(needed_bytes(point) or 0, point["status"])


def _message(point: Record) -> int:
    return point["bandwidth"]["message_bytes"] if point["bandwidth"] else 0


def _bandwidth(point: Record) -> Mark:
    rate, time = point["bandwidth"]["bus_bytes_per_s"] if point["bandwidth"] else 0, _time(point)
    low, high = (rate * time.value / end if end else None for end in (time.high, time.low))
    return Mark(rate, point["status"], low, high)


def _traffic(collectives: list[Collective], point: Record) -> tuple[Mark, str]:
    known = sum((collective["sent_bytes"] or 0) * (collective["executions"] or 0) for collective in collectives)
    if all(c["sent_bytes"] is not None and c["executions"] is not None for c in collectives):
        return Mark(known, point["status"]), format_bytes(known)
    return Mark(known, point["status"]), f"over {format_bytes(known)}" if known else "unknown"


def _ideal(family: list[Record]) -> Guide | None:
    if not (correct := eligible(family)):
        return None
    fewest = min(point["devices"] for point in correct)
    seconds = time_of(fastest(point for point in correct if point["devices"] == fewest))["median_s"]
    most = max(point["devices"] for point in family)
    weak = family[-1]["scaling"] == "weak"
    return Guide("ideal", [(fewest, seconds), (most, seconds if weak else seconds * fewest / most)])


def _tightest_limit(points: list[Record]) -> int | None:
    """The memory limit, unless it is so far above every point that drawing it would flatten them."""
    limit = min(filter(None, (point["memory"]["limit_bytes"] for point in points)), default=None)
    return limit if limit and limit <= 64 * max(needed_bytes(point) or 0 for point in points) else None


def _limit(family: list[Record]) -> Guide | None:
    limit, counts = _tightest_limit(family), [point["devices"] for point in family]
    return Guide(f"limit, {format_bytes(limit)}", [(min(counts), limit), (max(counts), limit)]) if limit else None


def _virtual(points: list[Record], subject: str) -> list[str]:
    return [f"Virtual devices share the CPU's cores, so this says nothing about {subject}."] * on_virtual_devices(
        points
    )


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
    panels = [Panel(panel.title, [c for c in panel.curves if c.label in kept], panel.guide) for panel in panels]
    return [panel for panel in panels if panel.curves], notes


def _largest_cell(points: list[Record], example: Record | None = None) -> tuple[list[Record], list[str]]:
    largest = example or max(points, key=lambda point: (point["devices"], point["size"]))
    cell = [point for point in points if (point["devices"], point["size"]) == (largest["devices"], largest["size"])]
    return cell, ["The table has the other sizes and device counts."] * (len(cell) < len(points))


def _bar_chart(
    name: str, title: str, example: Record, bars: list[Bar], notes: list[str], limit: int | None = None
) -> Chart:
    if len(bars) > MOST_BARS:
        notes = [f"Shows the {MOST_BARS} longest of {len(bars):,} bars.", *notes]
        bars = sorted(bars, key=lambda bar: -bar.mark.value)[:MOST_BARS]
    subtitle = f"size {example['size']:,} on {counted(example['devices'], 'device')}"
    return Chart(name, title, Bars(subtitle, bars, limit), notes)
