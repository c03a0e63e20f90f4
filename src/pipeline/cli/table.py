"""The table of points in the terminal."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from pipeline.analysis.phrases import TIMES
from pipeline.analysis.predictions import GpuHours, is_bound
from pipeline.analysis.selection import (
    by_workload,
    contests,
    device_kinds,
    min_difference,
    nominal_size,
    settings,
    varying,
)
from pipeline.analysis.standings import standings
from pipeline.cli.terminal import console, say
from pipeline.report import cells
from pipeline.results.axes import PLAIN_AXES, Axes, Role, spelt
from pipeline.results.records import Record, Results
from pipeline.wording import counted, format_seconds, listed, printable

STATUS_STYLES = {"ok": "green", "wrong": "bold red", "failed": "bold red", "unchecked": "yellow", "pending": "yellow"}
_WIDEST_AXIS = 40


@dataclass(frozen=True)
class _TerminalColumn:
    title: str
    cell: Callable[[Record], str | None]
    left: bool = False


def show_table(results: Results) -> None:
    """One line for each point, however narrow the terminal. A column that says nothing is left out."""
    # Rivals are neighbours, so that a rank can be read from the figures above and below it.
    records = [r for points in by_workload(results["points"]).values() for rivals in contests(points) for r in rivals]
    texts = {column: list(map(column.cell, records)) for column in (*_axes(records), *_measures(results))}
    columns = [column for column, values in texts.items() if any(values)]
    body = [[text or ("" if c.title == "findings" else "-") for text in texts[c]] for c in columns]
    say()
    show_rows([column.title for column in columns], list(zip(*body, strict=True)), [column.left for column in columns])
    counts = listed(f"{count:,} {status}" for status, count in Counter(r["status"] for r in records).most_common())
    say(f"{counted(len(records), 'point')}: {counts}. Memory and bytes sent are per device and call.", "dim")
    if any(record["predicted"] for record in records):
        bounds = " ≥ and ≤ mark bounds." * any(map(is_bound, records))
        target = listed(device_kinds(records))
        say(
            f"All times are predicted for {target}: compute, plus the communication that it leaves exposed.{bounds}",
            "dim",
        )
    if any(text and text.endswith(TIMES) for column in columns if column.title == "rank" for text in texts[column]):
        say("A ratio under rank is a point's time over its fastest rival's, for the same work.", "dim")
    for workload, points in by_workload(records).items():
        axes = list(map(cells.family_axes, points))
        shown = {*varying(axes), *(column.title for column in columns)}
        if fixed := {name: value for name, value in axes[0].items() if name not in shown}:
            say(f"Every point of {workload} has {' '.join(settings(fixed))}.", "dim")


def show_rows(titles: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[bool], indent: int = 0) -> None:
    lines = [Text(" " * indent) for _ in range(len(rows) + 1)]
    for title, flush_left, *values in zip(titles, left, *rows, strict=True):
        texts = [printable(text).replace("\n", "\\n") for text in (title, *values)]
        width = max(map(cell_len, texts))
        for number, (line, text) in enumerate(zip(lines, texts, strict=True)):
            padding = " " * (width - cell_len(text))
            style = "bold" if number == 0 else STATUS_STYLES.get(text.split(" ")[0], "") if title == "status" else ""
            line.append(f"{text}{padding}  " if flush_left else f"{padding}{text}  ", style)
    for line in lines:
        line.rstrip()
    console.print(Text("\n").join(lines))


def _axes(records: Sequence[Record]) -> list[_TerminalColumn]:
    axes = {record["id"]: Axes.of(record).flat(Role.PROBLEM | Role.CONTENDER) for record in records}
    groups = by_workload(records).values()
    varied = [name for points in groups for name in varying(axes[point["id"]] for point in points)]

    def value(name: str, record: Record) -> str | None:
        own = axes[record["id"]]
        if name not in own or (own[name] is None and name in PLAIN_AXES):
            return None
        text, half = spelt(own[name]), _WIDEST_AXIS // 2
        return text if len(text) <= _WIDEST_AXIS else f"{text[:half]}…{text[-half:]}"

    # Sizes, meshes and resources have columns of their own making.
    plain = [name for name in PLAIN_AXES if name != "size"]
    names = dict.fromkeys(name for name in (*plain, *varied) if name != "size" and not name.startswith("mesh."))
    return [
        *(_TerminalColumn(name, functools.partial(value, name), left=True) for name in names),
        _TerminalColumn("size", lambda r: f"{r['size']:,}" if r["size"] else None),
        _TerminalColumn(
            "size/device", lambda r: f"{nominal_size(r):,}" if r["size"] and r["scaling"] == "weak" else None
        ),
        _TerminalColumn("devices", lambda r: str(r["devices"])),
        *[_TerminalColumn("procs", lambda r: str(r["processes"]))] * any(record["processes"] > 1 for record in records),
        *[_TerminalColumn("mesh", cells.mesh_text, left=True)] * cells.meshes_tell(records),
    ]


def _measures(results: Results) -> list[_TerminalColumn]:
    records = results["points"]
    places, units, hours = (
        standings(records, min_difference(results)),
        cells.work_units(records),
        GpuHours.of(records),
    )
    marked = "predicted " * any(record["predicted"] for record in records)
    return [
        _TerminalColumn("status", _status, left=True),
        _TerminalColumn("median", lambda r: r["time"] and format_seconds(r["time"]["median_s"])),
        _TerminalColumn("95%", _interval),
        _TerminalColumn("predicted", functools.partial(cells.predicted_text, "time_s")),
        _TerminalColumn("compute", functools.partial(cells.predicted_text, "compute_s")),
        _TerminalColumn("exposed", functools.partial(cells.predicted_text, "exposed_s")),
        _TerminalColumn("util", cells.utilisation_text),
        *(_TerminalColumn(f"{marked}{unit}/s", functools.partial(cells.throughput_text, unit)) for unit in units),
        # On one device count they would only repeat the time.
        *[_TerminalColumn(f"GPU-h/{hours.amount}", hours.text)] * (len({record["devices"] for record in records}) > 1),
        _TerminalColumn("rank", lambda r: cells.rank_text(places.get(r["id"]))),
        _TerminalColumn("bus", cells.bus_text),
        _TerminalColumn("memory", cells.memory_text),
        _TerminalColumn("fits", cells.fits_text),
        _TerminalColumn("sent", cells.sent_text),
        _TerminalColumn("findings", cells.finding_codes, left=True),
    ]


def _status(record: Record) -> str:
    check = record["check"]
    if check and check["size"] != record["size"]:
        return f"{record['status']} (checked at size {check['size']:,})"
    return record["status"]


def _interval(record: Record) -> str | None:
    time = record["time"]
    if not time or time["ci_low_s"] is None or time["ci_high_s"] is None or not time["median_s"]:
        return None
    below, above = (math.ceil(abs(end / time["median_s"] - 1) * 100) for end in (time["ci_low_s"], time["ci_high_s"]))
    return f"-{below}% +{above}%"
