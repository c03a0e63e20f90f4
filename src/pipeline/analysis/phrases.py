"""Ratios, points and parts of the grid, in words."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from pipeline.analysis.selection import at_size, contender, global_size, grouped, nominal_size, parameters_of, settings
from pipeline.analysis.statistics import Ratio
from pipeline.results.records import Record
from pipeline.wording import counted, listed

TIMES = "\N{MULTIPLICATION SIGN}"
_MOST_CLAUSES = 3
_MOST_RANGES = 4

_Cell = tuple[int, int, int]  # devices, processes (0 if they follow from the devices) and size


def number(value: float) -> str:
    """Three significant digits, trailing zeros kept, so that 1.00 does not read as exactly 1."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def percent(share: float) -> str:
    return f"{share * 100:.2g}%" if abs(share) < 0.01 else f"{share * 100:,.0f}%"


def factor(value: float) -> str:
    return number(value) + TIMES


def factor_range(values: Collection[float]) -> str:
    low, high = number(min(values)), number(max(values))
    return (low if low == high else f"{low} to {high}") + TIMES


def interval(ratio: Ratio, label: str = "95% interval ") -> str:
    """' (95% interval 1.25 to 1.38)', to follow the ratio."""
    if ratio.low is None or ratio.high is None:
        return " (too few samples for an interval)"
    return f" ({label}{number(ratio.low)} to {number(ratio.high)})"


def percent_interval(ratio: Ratio) -> str:
    """' (86 to 93%)', rounded outwards."""
    if ratio.low is None or ratio.high is None:
        return ""
    return f" ({math.floor(ratio.low * 100):,} to {math.ceil(ratio.high * 100):,}%)"


def gap(ratio: float) -> str:
    """A bound on a difference, rounded up."""
    return f"{max(1, math.ceil((ratio - 1) * 100))}%" if ratio < 2 else factor(ratio)


def some(items: Iterable[str], most: int = 6, conjunction: str = "and") -> str:
    """'a, b and 7 more'."""
    names = list(items)
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return listed(names, conjunction)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def on_devices(record: Record, *, processes: bool = True) -> str:
    """'4 devices in 2 processes'."""
    shown = processes and record["processes"] > 1
    return counted(record["devices"], "device") + (f" in {counted(record['processes'], 'process')}" if shown else "")


def point_name(record: Record) -> str:
    return f"{record['workload']} {place_name(record)}"


def place_name(record: Record) -> str:
    return f"{contender(record)} on {on_devices(record)}{at_size(record['size'])}{with_parameters(record)}"


def size_label(size: int | None, ending: str) -> str:
    """'size 1,024' and its ending, or nothing."""
    return f"size {size:,}{ending}" if size else ""


def step_sentence(record: Record) -> str | None:
    """Which of a script's programs the point is about."""
    if (step := record["step"]) is None:
        return None

    def named(name: str, *remarks: str | None) -> str:
        return f"{name} ({', '.join(filter(None, remarks))})" if any(remarks) else name

    sentence = f"The step is {named(step['name'], step['source'])}, with the arguments of its call {step['call']}."
    sentence += f" {step['note']}" if step["note"] else ""
    others = [named(other["name"], other["source"], counted(other["calls"], "call")) for other in step["others"]]
    return f"{sentence} Also on several devices: {some(others, 8)}; step=NAME chooses one." if others else sentence


def with_parameters(record: Record) -> str:
    """' with params.seq=1024', or nothing."""
    return f" with {' '.join(given)}" if (given := settings(parameters_of(record))) else ""


def ranges(values: Collection[int], universe: Sequence[int]) -> list[str]:
    """`values` in words, where three or more neighbours in the sorted `universe` become 'a to b'."""
    parts = []
    for chosen, members in itertools.groupby(universe, lambda value: value in values):
        run = [f"{value:,}" for value in members]
        if chosen:
            parts += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    return parts


class GridPhrases:
    """Names parts of one workload's grid, at one set of parameters. A range covers only values that the grid holds."""

    def __init__(self, points: Sequence[Record]) -> None:
        self.weak = all(point["scaling"] == "weak" for point in points)
        self.sizes = sorted({self.size_of(point) for point in points})
        self.counts = sorted({point["devices"] for point in points})
        self.processes_vary = len({(point["devices"], point["processes"]) for point in points}) > len(self.counts)
        self.cells = {self._cell(point) for point in points}

    def size_of(self, point: Record) -> int:
        return nominal_size(point) if self.weak else global_size(point)

    def at_sizes(self, sizes: Collection[int]) -> str:
        if len(sizes) == len(self.sizes) > 1:
            return "at every size"
        if not any(sizes):
            return "with no size" if any(self.sizes) else ""
        parts, unit = ranges(sizes, self.sizes), " per device" if self.weak else ""
        if len(parts) > _MOST_RANGES:
            return f"at {len(sizes):,} of the sizes from {min(sizes):,} to {max(sizes):,}{unit}"
        return f"at {'size' if len(sizes) == 1 else 'sizes'} {listed(parts)}{unit}"

    def where(self, points: Sequence[Record]) -> str:
        """'on 2 and 4 devices': exactly the cells of `points`, or else their number. An axis left out is whole."""
        cells = {self._cell(point) for point in points}
        if cells == self.cells:
            if len(self.sizes) > 1 and len(self.counts) > 1:
                return "at every size and device count"
            return f"on {self._on_counts(set(self.counts), 0)} {self.at_sizes(self.sizes)}".rstrip()
        whole = set(self.sizes) - {size for _, _, size in self.cells - cells}
        clauses = self._by_devices(cells)
        if whole:
            rest = self._by_devices({cell for cell in cells if cell[2] not in whole})
            clauses = min([self.at_sizes(whole), *rest], clauses, key=lambda words: (len(words), len("".join(words))))
        if len(clauses) <= _MOST_CLAUSES:
            return ", and ".join(clauses)
        largest = max(points, key=lambda point: (self.size_of(point), point["devices"]))
        return f"in {len(cells):,} of {self.combinations(len(self.cells))}, such as {self.where([largest])}"

    def combinations(self, count: int) -> str:
        axes = ["size"] * any(self.sizes) + (["devices", "processes"] if self.processes_vary else ["device count"])
        return f"{counted(count, 'combination')} of {listed(axes)}"

    def _by_devices(self, cells: set[_Cell]) -> list[str]:
        absent = grouped(self.cells - cells, lambda cell: cell[0])
        counts: dict[tuple[int, frozenset[int]], set[int]] = {}
        for devices, present in grouped(sorted(cells), lambda cell: cell[0]).items():
            others = absent.get(devices, [])
            # Processes are named only where they tell a cell of these from one of the others.
            telling = bool({cell[2] for cell in present} & {cell[2] for cell in others})
            for processes in sorted({cell[1] for cell in present}) if telling else [0]:
                sizes, missing = (frozenset(c[2] for c in side if processes in (0, c[1])) for side in (present, others))
                counts.setdefault((processes, sizes if missing else frozenset()), set()).add(devices)
        return [
            f"on {self._on_counts(group, processes)}" + (f" {self.at_sizes(sizes)}" if sizes else "")
            for (processes, sizes), group in counts.items()
        ]

    def _cell(self, point: Record) -> _Cell:
        return point["devices"], point["processes"] if self.processes_vary else 0, self.size_of(point)

    def _on_counts(self, counts: set[int], processes: int) -> str:
        noun = "device" if counts == {1} else "devices"
        within = f" in {counted(processes, 'process')}" if processes else ""
        return f"{some(ranges(counts, self.counts))} {noun}{within}"
