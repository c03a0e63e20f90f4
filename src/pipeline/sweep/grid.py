"""From the config's grids to points."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.sweep.config import PER_DEVICE, PER_NODE, Grid, workload_name
from pipeline.sweep.points import PER_SHARD_STRATEGIES, Point, WorkloadInfo
from pipeline.sweep.quantities import LARGEST_COUNT, MAX_POINTS
from pipeline.wording import counted, listed, suggestion

_ALL = "all"


@dataclass(frozen=True)
class Machines:
    """What the points have to be laid on."""

    gpus_per_node: int | None = None  # on SLURM
    local_gpus: int | None = None  # on this machine, when its GPUs are used

    def nodes(self, devices: int) -> int:
        if self.gpus_per_node is None:
            return 1
        nodes = math.ceil(devices / self.gpus_per_node)
        if devices % nodes:
            fewer = max(devices // nodes * nodes, (nodes - 1) * self.gpus_per_node)
            raise UsageError(
                f"devices={devices} cannot be spread evenly over {nodes} nodes of {self.gpus_per_node} GPUs; "
                f"use {fewer} or {devices + -devices % nodes}."
            )
        return nodes

    def processes(self, devices: int, wanted: Sequence[int | str] | None) -> list[int]:
        if wanted is None:
            wanted = [1 if self.gpus_per_node is None else PER_DEVICE]
        named = {PER_NODE: self.nodes(devices), PER_DEVICE: devices}
        counts = [count if isinstance(count, int) else named[count] for count in wanted]
        return [count for count in counts if devices % count == 0]

    def obstacle(self, devices: int, processes: int) -> str | None:
        if self.local_gpus is not None and devices > self.local_gpus:
            return (
                f"{devices} devices are more than this machine's {counted(self.local_gpus, 'GPU')}; "
                "cluster.platform=cpu gives virtual ones."
            )
        nodes = self.nodes(devices)
        if processes % nodes:
            return (
                f"{devices} devices take {nodes} nodes, which {counted(processes, 'process')} cannot share evenly; "
                f"use processes={PER_NODE}."
            )
        return None


def workload_paths(grids: Sequence[Grid]) -> dict[str, Path]:
    """The workloads by name. Also refuses what is wrong with the grids before any workload is opened."""
    paths: dict[str, Path] = {}
    for grid in grids:
        if not grid.workload:
            raise UsageError("no workload is given; try +sweep=quick or workload=my.py, or see `list`.")
        for axis in ("strategy", "devices", "processes", "size"):
            if getattr(grid, axis) == []:
                raise UsageError(f"the grid is empty, because {axis} has no values.")
        if grid.scaling == "weak" and max(grid.size) * max(grid.devices) > LARGEST_COUNT:
            raise UsageError(f"size={max(grid.size)} on each of {max(grid.devices):,} devices is too large.")
        for path in map(Path, grid.workload):
            if paths.setdefault(path.stem, path) != path:
                raise UsageError(f"two workloads are named '{path.stem}', {paths[path.stem]} and {path}; rename one.")
    if (cells := sum(map(_cells, grids))) > MAX_POINTS:
        raise UsageError(f"the axes multiply to {cells:,}, above the limit of {MAX_POINTS:,} points; shorten an axis.")
    flag_sets(grids)
    return paths


def global_sizes(grids: Sequence[Grid], workload: Path) -> set[int]:
    """The smallest and the largest size of each grid that holds the workload."""
    return {
        pick(grid.size) * (pick(grid.devices) if grid.scaling == "weak" else 1)
        for grid in grids
        for pick in (min, max)
        if str(workload) in grid.workload
    }


def flag_sets(grids: Sequence[Grid]) -> dict[str, str]:
    sets: dict[str, str] = {}
    for name, flags in (item for grid in grids for item in grid.xla_flags.items()):
        if sets.setdefault(name, flags) != flags:
            raise UsageError(f"xla_flags gives the name '{name}' to two different sets of flags; rename one.")
    return sets


def expand(
    grids: Sequence[Grid], workloads: Mapping[str, WorkloadInfo], machines: Machines, borrowed: Collection[str] = ()
) -> list[Point]:
    """A workload may lack the `borrowed` strategies, as under `+sweep=quick workload=my.py`."""
    _refuse_unknown_names(grids, workloads, borrowed)
    points: dict[str, Point] = {}
    excluded = 0
    for grid in grids:
        for point in _points(grid, workloads, machines):
            if any(_matches(point, rule) for rule in grid.exclude):
                excluded += 1
            else:
                points.setdefault(point.id, point)
                if len(points) > MAX_POINTS:
                    raise UsageError(f"the grid is above the limit of {MAX_POINTS:,} points; shorten an axis.")
    if not points:
        why = (
            "`exclude` removes every point; exclude=[] lifts it" if excluded else _why_empty(grids, workloads, machines)
        )
        raise UsageError(f"the grid is empty, because {why}.")
    if all(point.skipped for point in points.values()):
        raise UsageError(str(next(iter(points.values())).skipped))
    return list(points.values())


def omissions(
    grids: Sequence[Grid], workloads: Mapping[str, WorkloadInfo], machines: Machines, points: Sequence[Point]
) -> list[str]:
    """Notes on what was asked for and is not among the points."""
    present = {point.workload for point in points}
    notes = [
        f"{name} has no point in this grid; its strategies are {listed(workload.strategies)}."
        for name, workload in workloads.items()
        if name not in present
    ]
    known = {_ALL, *(strategy.lower() for workload in workloads.values() for strategy in workload.strategies)}
    if lacking := {name: None for grid in grids for name in grid.strategy or [] if name.lower() not in known}:
        notes.append(f"Leaving out {listed(lacking)}, which the sweep lists for another workload.")
    if len({grid.scaling for grid in grids}) > 1:
        kept = {point.id: point.scaling for point in points if point.devices > 1}
        asked = (point for grid in grids for point in _points(grid, workloads, machines))
        if both := next((point for point in asked if kept.get(point.id, point.scaling) != point.scaling), None):
            notes.append(f"A point in both a strong and a weak grid counts only for the first, as {both} does.")
    return notes


def _why_empty(grids: Sequence[Grid], workloads: Mapping[str, WorkloadInfo], machines: Machines) -> str:
    if not any(_strategies(grid, workloads[Path(path).stem]) for grid in grids for path in grid.workload):
        return f"the sweep's strategies are not those of {listed(workloads)}; add strategy=all"
    if any(machines.processes(devices, grid.processes) for grid in grids for devices in grid.devices):
        return "`single` runs only with devices=1 and processes=1"
    return "no value of processes divides a value of devices"


def _strategies(grid: Grid, workload: WorkloadInfo) -> list[str]:
    by_lower = {strategy.lower(): strategy for strategy in workload.strategies}
    wanted = [name.lower() for name in grid.strategy or by_lower]
    if _ALL in wanted and _ALL not in by_lower:
        return workload.strategies
    return [by_lower[name] for name in wanted if name in by_lower]


def _points(grid: Grid, workloads: Mapping[str, WorkloadInfo], machines: Machines) -> Iterator[Point]:
    for path, size, devices in itertools.product(grid.workload, grid.size, grid.devices):
        workload = workloads[Path(path).stem]
        flag_names: list[str | None] = [*grid.xla_flags] or [None]
        for processes, flags, strategy in itertools.product(
            machines.processes(devices, grid.processes), flag_names, _strategies(grid, workload)
        ):
            if strategy != "single" or devices == 1:
                yield Point(
                    workload=workload.name,
                    strategy=strategy,
                    devices=devices,
                    processes=processes,
                    nodes=machines.nodes(devices),
                    size=size * devices if grid.scaling == "weak" else size,
                    xla_flags=flags,
                    scaling="weak" if grid.scaling == "weak" else "strong",
                    samples=grid.timing.samples,
                    budget_s=grid.timing.budget_s,
                    timeout_s=grid.timeout_s,
                    skipped=machines.obstacle(devices, processes),
                )


def _matches(point: Point, rule: Mapping[str, Sequence[object]]) -> bool:
    def matches(axis: str, value: object) -> bool:
        if axis == "size" and point.scaling == "weak":
            return value == point.size // point.devices  # as it stands in the grid
        if axis == "workload":
            return workload_name(value) == point.workload.lower()
        return str(value).lower() == str(getattr(point, axis)).lower()

    return all(any(matches(axis, value) for value in values) for axis, values in rule.items())


def _refuse_unknown_names(
    grids: Sequence[Grid], workloads: Mapping[str, WorkloadInfo], borrowed: Collection[str]
) -> None:
    """A strategy must belong to one of the workloads that it is listed for, not to all of them."""
    for name in dict.fromkeys(name for grid in grids for name in grid.strategy or [] if name not in borrowed):
        stems = {Path(path).stem: None for grid in grids if name in (grid.strategy or []) for path in grid.workload}
        known = {strategy: None for stem in stems for strategy in workloads[stem].strategies}
        if name.lower() not in (_ALL, *map(str.lower, known)):
            needs_per_shard = name.lower() in PER_SHARD_STRATEGIES
            hint = "it needs a `per_shard` function." if needs_per_shard else suggestion(name, known)
            raise UsageError(f"unknown strategy '{name}' for {listed(stems)}; {hint}")
    known = {strategy: None for workload in workloads.values() for strategy in workload.strategies}
    present = set(map(str.lower, workloads))
    for rule in (rule for grid in grids for rule in grid.exclude):
        if present.isdisjoint(map(workload_name, rule.get("workload", present))):
            continue
        for name in rule.get("strategy", []):
            if name.lower() not in (*PER_SHARD_STRATEGIES, *map(str.lower, known)):
                raise UsageError(f"unknown strategy '{name}' in exclude; {suggestion(name, known)}")


def _cells(grid: Grid) -> int:
    axes = grid.workload, grid.strategy, grid.devices, grid.processes, grid.size, grid.xla_flags
    return math.prod(len(axis) for axis in axes if axis)
