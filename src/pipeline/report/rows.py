"""A workload's points as the report's table shows them: rivals together, the best first."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.analysis.phrases import capitalised, factor, interval, on_devices, percent, percent_interval
from pipeline.analysis.predictions import GpuHours
from pipeline.analysis.scaling import scaling_series
from pipeline.analysis.selection import at_size, by_parameters, contests, device_kinds, entrants, global_size
from pipeline.analysis.standings import Standing, standings
from pipeline.report import cells
from pipeline.report.details import cost, usable
from pipeline.results.records import Record, fits
from pipeline.wording import format_seconds

Describe = Callable[[Record], str | None]


@dataclass(frozen=True)
class Row:
    point: Record
    label: str
    mesh: str | None
    best: bool
    checked: str | None
    fits: bool | None
    cells: list[tuple[str, str]]  # a value, and its interval in brackets


@dataclass(frozen=True)
class Contest:
    heading: str  # what its rows have in common
    rows: list[Row]


@dataclass(frozen=True)
class Listing:
    headings: list[str]  # of the columns between a row's name and its status
    contests: list[Contest]
    points: int
    findings: bool


def listing(points: Sequence[Record], min_difference: float) -> Listing:
    """Columns that would be empty are left out."""
    places, meshes = standings(points, min_difference), cells.meshes_tell(points)
    texts = {
        heading: column
        for heading, describe in _columns(points, places).items()
        if any((column := {point["id"]: describe(point) for point in points}).values())
    }
    parameters = {point["id"]: label for label, group in by_parameters(points).items() for point in group}

    def contest(rivals: list[Record]) -> Contest:
        names = entrants(rivals)
        rows = [
            Row(
                point,
                names[point["id"]],
                cells.mesh_text(point) if meshes else None,
                best=point["id"] in places and places[point["id"]].best,
                checked=_checked(point),
                fits=fits(point),
                cells=[_value_and_interval(column[point["id"]] or "") for column in texts.values()],
            )
            for point in sorted(rivals, key=lambda point: (not usable(point), cost(point)))
        ]
        return Contest(_shared(rivals, {parameters[point["id"]] for point in rivals}), rows)

    ordered = sorted(points, key=lambda point: (-point["devices"], point["processes"], -global_size(point)))
    findings = any(point["findings"] for point in points)
    return Listing(list(texts), list(map(contest, contests(ordered))), len(points), findings)


def _columns(points: Sequence[Record], places: dict[str, Standing]) -> dict[str, Describe]:
    speedups, efficiencies = _scaling(points)
    hours, units = GpuHours.of(points), cells.work_units(points)
    marked = "predicted " * any(point["predicted"] for point in points)
    return {
        "Time (95% interval)": _time,
        "Predicted time": functools.partial(cells.predicted_text, "time_s"),
        **{capitalised(f"{marked}{unit}/s"): functools.partial(cells.throughput_text, unit) for unit in units},
        "Rank": lambda point: _rank(places.get(point["id"])),
        "Bus bandwidth": cells.bus_text,
        "Memory per device": cells.memory_text,
        "Fits": cells.fits_text,
        "Sent per call": cells.sent_text,
        "Predicted compute": functools.partial(cells.predicted_text, "compute_s"),
        "Predicted exposed communication": functools.partial(cells.predicted_text, "exposed_s"),
        "Predicted utilisation": cells.utilisation_text,
        f"Predicted GPU-hours for {hours.amount}": hours.text,
        "Speed-up": lambda point: speedups.get(point["id"]),
        "Efficiency": lambda point: efficiencies.get(point["id"]),
    }


def _checked(point: Record) -> str | None:
    """Where the check was of another program than the one timed."""
    if (check := point["check"]) is None:
        return None
    size = f"at size {check['size']:,}" if check["size"] != point["size"] else ""
    precision = f"in {check['precision']}" if check["widened_from"] else ""
    return f"{precision} {size}".strip() or None


def _shared(rivals: list[Record], parameters: set[str]) -> str:
    size = at_size(rivals[0]["size"]) if len({point["size"] for point in rivals}) == 1 else ""
    label = parameters.pop() if len(parameters) == 1 else ""
    return f"On {on_devices(rivals[0])}{size}{label and f' with {label}'}"


def _scaling(points: Sequence[Record]) -> tuple[dict[str, str], dict[str, str]]:
    series = [] if len(device_kinds(points)) > 1 else scaling_series(points)
    speedups, efficiencies = {}, {}
    for step, base in ((step, one.base) for one in series for step in one.steps):
        name, speedup, efficiency = step.record["id"], step.speedup, step.efficiency
        if step.record is base:
            speedups[name] = "base"
        elif step.record["devices"] > base["devices"]:
            speedups[name] = factor(speedup.value) + (interval(speedup, "") if speedup.low else "")
            efficiencies[name] = percent(efficiency.value) + percent_interval(efficiency)
    return speedups, efficiencies


def _value_and_interval(text: str) -> tuple[str, str]:
    value, bracket, rest = text.partition(" (")
    return value, bracket.lstrip() + rest


def _rank(standing: Standing | None) -> str | None:
    ratio = standing and standing.ratio
    return f"{cells.rank_text(standing)}{interval(ratio, '')}" if ratio and ratio.low else cells.rank_text(standing)


def _time(point: Record) -> str | None:
    if (time := point["time"]) is None:
        return None
    if time["ci_low_s"] is None or time["ci_high_s"] is None:
        return format_seconds(time["median_s"])
    median, low, high = map(format_seconds, (time["median_s"], time["ci_low_s"], time["ci_high_s"]))
    unit = " " + median.split()[1]
    if low.endswith(unit) and high.endswith(unit):
        low, high = low.removesuffix(unit), high.removesuffix(unit)
    return f"{median} ({low} to {high})"
