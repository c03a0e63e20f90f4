"""A workload's points as the report's table shows them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.analysis.phrases import factor, interval, percent, percent_interval
from pipeline.analysis.points import cell_of, contender, device_kinds
from pipeline.analysis.ranking import rankings
from pipeline.analysis.scaling import scaling_series
from pipeline.sweep.records import Record, fits, needed_bytes, sent_bytes
from pipeline.wording import format_bytes, format_rate, format_seconds


@dataclass(frozen=True)
class Row:
    point: Record
    label: str
    best: bool
    starts_cell: bool
    fits: bool | None
    cells: list[tuple[str, str]]  # a value, and its interval in brackets


@dataclass(frozen=True)
class Listing:
    headings: list[str]  # of the columns after size, devices, strategy and status
    rows: list[Row]
    findings: bool


def listing(points: Sequence[Record], min_difference: float) -> Listing:
    """Rows by size and devices, fastest first. Columns that would be empty are left out."""
    standings, best = _standings(points, min_difference)
    series = [] if len(device_kinds(points)) > 1 else scaling_series(points)
    speedups, efficiencies = {}, {}
    for step, base in ((step, one.base) for one in series for step in one.steps):
        name, speedup, efficiency = step.record["id"], step.speedup, step.efficiency
        if step.record is base:
            speedups[name] = "base"
        elif step.record["devices"] > base["devices"]:
            speedups[name] = factor(speedup.value) + (interval(speedup, "") if speedup.low else "")
            efficiencies[name] = percent(efficiency.value) + percent_interval(efficiency)
    columns: dict[str, Callable[[Record], str]] = {
        "Time (95% interval)": _time,
        "Rank": lambda point: standings.get(point["id"], ""),
        "Speed-up": lambda point: speedups.get(point["id"], ""),
        "Efficiency": lambda point: efficiencies.get(point["id"], ""),
        "Bus bandwidth": lambda p: format_rate(p["bandwidth"]["bus_bytes_per_s"]) if p["bandwidth"] else "",
        "Memory per device": lambda point: "" if (need := needed_bytes(point)) is None else format_bytes(need),
        "Fits": lambda point: {True: "yes", False: "no", None: ""}[fits(point)],
        "Sent per call": _sent,
    }
    ordered = sorted(
        points, key=lambda p: (*cell_of(p), p["status"] != "ok", p["time"]["median_s"] if p["time"] else 0)
    )
    texts = {heading: [describe(point) for point in ordered] for heading, describe in columns.items()}
    headings = [heading for heading, column in texts.items() if any(column)]
    rows = [
        Row(
            point,
            contender(point),
            best=point["id"] in best,
            starts_cell=index == 0 or cell_of(point) != cell_of(ordered[index - 1]),
            fits=fits(point),
            cells=[_value_and_interval(texts[heading][index]) for heading in headings],
        )
        for index, point in enumerate(ordered)
    ]
    return Listing(headings, rows, findings=any(point["findings"] for point in points))


def _value_and_interval(text: str) -> tuple[str, str]:
    value, bracket, rest = text.partition(" (")
    return value, bracket.lstrip() + rest


def _standings(points: Sequence[Record], min_difference: float) -> tuple[dict[str, str], set[str]]:
    standings: dict[str, str] = {}
    best: set[str] = set()
    for ranking in rankings(points, min_difference):
        if ranking.outcome == "unopposed":
            continue
        best |= {record["id"] for record in ranking.best}
        standings[ranking.leader["id"]] = "too few samples"
        standings |= {rival.record["id"]: "too few samples" for rival in ranking.unranked}
        standings |= {record["id"]: "tied" if ranking.tied else "fastest" for record in ranking.best}
        for rival in ranking.behind:
            standings[rival.record["id"]] = factor(rival.ratio.value) + interval(rival.ratio, "")
    return standings, best


def _time(point: Record) -> str:
    if (time := point["time"]) is None:
        return ""
    if time["ci_low_s"] is None or time["ci_high_s"] is None:
        return format_seconds(time["median_s"])
    median, low, high = map(format_seconds, (time["median_s"], time["ci_low_s"], time["ci_high_s"]))
    unit = " " + median.split()[1]
    if low.endswith(unit) and high.endswith(unit):
        low, high = low.removesuffix(unit), high.removesuffix(unit)
    return f"{median} ({low} to {high})"


def _sent(point: Record) -> str:
    if point["collectives"] is None:
        return ""
    return "unknown" if (sent := sent_bytes(point)) is None else format_bytes(sent)
