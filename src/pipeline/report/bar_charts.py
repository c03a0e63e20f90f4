"""Charts of one cell of the grid, with a bar for each strategy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pipeline.analysis.phrases import size_label
from pipeline.analysis.selection import contender, global_size, grouped
from pipeline.report import marks
from pipeline.report.colours import Style
from pipeline.report.shapes import Bar, Bars, Chart, Mark
from pipeline.results.codes import COLLECTIVE_KINDS
from pipeline.results.records import Collective, Record, executions_of
from pipeline.wording import counted, format_bytes, format_seconds

MOST_BARS = 24
_MOST_CELLS = 4

BarCell = list[Record]


@dataclass(frozen=True)
class BarCharts:
    styles: dict[str, Style]  # by id
    parameters: dict[str, str]  # by id

    def time(self, points: list[Record]) -> Iterator[Chart]:
        """Stands in for the curves where neither size nor device count varies."""
        if len({(point["size"], point["devices"]) for point in points}) == 1:
            yield from self._charts("time", "Time per call", points, self._bars(marks.time, format_seconds))

    def time_split(self, points: list[Record]) -> Iterator[Chart]:
        predicted = [point for point in points if point["predicted"]]
        yield from self._charts(
            "predicted", "Predicted time per call", predicted, self._predicted, part="exposed communication"
        )
        profiled = [point for point in points if point["time"] and point["profile"]]
        notes = ["The median, split as the profiler's time is between collectives and the rest."]
        yield from self._charts(
            "profile", "Measured time per call", profiled, self._profiled, notes=notes, part="communication"
        )

    def _predicted(self, point: Record, label: str) -> list[Bar]:
        mark, exposed = marks.time(point), point["predicted"]["exposed_s"] if point["predicted"] else 0
        return [Bar(label, self.styles[point["id"]], mark, format_seconds(mark.value), exposed)]

    def _profiled(self, point: Record, label: str) -> list[Bar]:
        lines, mark = point["profile"] or [], marks.time(point)
        talking = sum(line["time_s"] for line in lines if line["kind"] in COLLECTIVE_KINDS)
        share = talking / (sum(line["time_s"] for line in lines) or 1)
        return [Bar(label, self.styles[point["id"]], mark, format_seconds(mark.value), share * mark.value)]

    def memory(self, points: list[Record]) -> Iterator[Chart]:
        bars = self._bars(marks.memory, format_bytes)
        return self._charts("memory", "Memory per device", points, bars, limit=marks.tightest_limit)

    def sent(self, points: list[Record]) -> Iterator[Chart]:
        talking = {(point["devices"], point["size"]) for point in points if point["collectives"]}
        points = [point for point in points if (point["devices"], point["size"]) in talking]
        notes = ["Collectives are modelled from the compiled program."]
        if any(point["transfers"] for point in points):
            notes.append("Copies are observed, for a whole process.")
        return self._charts("sent", "Bytes sent per device and call", points, self._traffic, notes=notes)

    def _charts(
        self,
        name: str,
        title: str,
        points: list[Record],
        bars_of: Callable[[Record, str], list[Bar]],
        *,
        notes: list[str] | None = None,
        limit: Callable[[BarCell], int | None] = lambda _: None,
        part: str | None = None,
    ) -> Iterator[Chart]:
        """A panel for each set of parameters, at its largest size on its most devices."""
        panels, shown, notes = [], 0, list(notes or [])
        for label, group in list(grouped(points, lambda point: self.parameters[point["id"]]).items())[:_MOST_CELLS]:
            devices, size = max((point["devices"], global_size(point)) for point in group)
            cell = [point for point in group if (point["devices"], global_size(point)) == (devices, size)]
            bars = [bar for point in cell for bar in bars_of(point, _label(point, cell))]
            if len(bars) > MOST_BARS:
                notes.insert(0, f"Shows the {MOST_BARS} longest of {len(bars):,} bars.")
                bars = sorted(bars, key=lambda bar: -bar.mark.value)[:MOST_BARS]
            subtitle = f"{size_label(size, ' ')}on {counted(devices, 'device')}{label and f', {label}'}"
            panels.append(Bars(subtitle, "bytes" if name in ("memory", "sent") else "seconds", bars, limit(cell), part))
            shown += len(cell)
        if panels:
            yield Chart(name, title, panels, notes + ["The table has the other points."] * (shown < len(points)))

    def _bars(
        self, measure: Callable[[Record], Mark], describe: Callable[[float], str]
    ) -> Callable[[Record, str], list[Bar]]:
        return lambda p, label: [Bar(label, self.styles[p["id"]], measure(p), describe(measure(p).value))]

    def _traffic(self, point: Record, name: str) -> list[Bar]:
        style, kinds = self.styles[point["id"]], grouped(point["collectives"] or [], lambda c: c["kind"])
        bars = [Bar(f"{name}: {kind}", style, *_sent(group, point)) for kind, group in kinds.items()]
        if copied := sum((transfer["bytes"] or 0) * transfer["count"] for transfer in point["transfers"] or []):
            bars.append(Bar(f"{name}: copies", style, Mark(copied, point["status"]), format_bytes(copied)))
        return bars or [Bar(name, style, Mark(0, point["status"]), "no collective")]


def _label(point: Record, cell: BarCell) -> str:
    mixed = any(other["processes"] != point["processes"] for other in cell)
    return contender(point) + (f", {counted(point['processes'], 'process')}" if mixed else "")


def _sent(collectives: list[Collective], point: Record) -> tuple[Mark, str]:
    known = sum((collective["sent_bytes"] or 0) * (executions_of(collective) or 0) for collective in collectives)
    if all(c["sent_bytes"] is not None and executions_of(c) is not None for c in collectives):
        return Mark(known, point["status"]), format_bytes(known)
    return Mark(known, point["status"]), f"over {format_bytes(known)}" if known else "unknown"
