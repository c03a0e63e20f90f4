"""From the config's grids to points."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pipeline.config import scripts
from pipeline.config.names import excludes, refuse_unknown_names
from pipeline.config.quantities import LARGEST_COUNT, MAX_POINTS
from pipeline.config.sections import ALL_STRATEGIES, FEWEST, PER_DEVICE, PER_NODE, GridConfig
from pipeline.errors import UsageError
from pipeline.results.axes import FAMILIES, Value
from pipeline.results.commands import parse_command
from pipeline.results.points import SCRIPT_STRATEGY, Point, Script, WorkloadInfo
from pipeline.wording import counted, listed

T = TypeVar("T")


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


def workload_paths(grids: Sequence[GridConfig]) -> dict[str, Path]:
    """The workloads by name. Also refuses what is wrong with the grids before any workload is opened."""
    paths: dict[str, Path] = {}
    for grid in grids:
        if not grid.names:
            raise UsageError(
                "no workload is given; try +sweep=quick, workload=my.py or `-- python train.py`, or see `list`."
            )
        members = {f"{key}.{name}": values for key in FAMILIES for name, values in getattr(grid, key).items()}
        for axis, values in (vars(grid) | members).items():
            if values == [] and axis not in ("exclude", "workload"):
                raise UsageError(f"the grid is empty, because {axis} has no values.")
        _refuse_what_cannot_be_sought(grid)
        if grid.scaling == "weak" and (size := max(grid.sizes_on(1))) * max(grid.counts) > LARGEST_COUNT:
            raise UsageError(f"size={size} on each of {max(grid.counts):,} devices is too large.")
        for path in map(Path, grid.workload):
            if paths.setdefault(path.stem, path) != path:
                raise UsageError(f"two workloads are named '{path.stem}', {paths[path.stem]} and {path}; rename one.")
    if (cells := sum(map(_cells, grids))) > MAX_POINTS:
        raise UsageError(f"the axes multiply to {cells:,}, above the limit of {MAX_POINTS:,} points; shorten an axis.")
    flag_sets(grids)
    return paths


def _refuse_what_cannot_be_sought(grid: GridConfig) -> None:
    if grid.sought == "size" and FEWEST in grid.devices:
        raise UsageError("size=max and devices=min cannot both be sought; give numbers for one of them.")
    if grid.sought == "size" and grid.script and "size" not in scripts.placeholders(grid.script):
        raise UsageError("size=max needs '${size}' in the script's command, in single quotes.")
    if grid.sought == "devices" and len(grid.processes or []) > 1:
        raise UsageError("devices=min takes one value of processes, such as per_device.")


def script_infos(grids: Sequence[GridConfig]) -> dict[str, WorkloadInfo]:
    """The scripts by name. All that is known of one before it runs is in its command."""
    origins = {Path(path).stem: path for grid in grids for path in grid.workload}
    infos: dict[str, WorkloadInfo] = {}
    for grid in grids:
        if grid.script:
            command = parse_command(grid.script)
            name, origin = command.name, scripts.origin(command)
            if origins.setdefault(name, origin) != origin or any(name in each.names for each in grids if each.workload):
                raise UsageError(f"two workloads are named '{name}', {origins[name]} and {origin}; run them apart.")
            used = dict.fromkeys([*(infos[name].parameters if name in infos else ()), *_parameters_used(grid)])
            infos[name] = WorkloadInfo(name, origin, [SCRIPT_STRATEGY], x64=False, parameters=list(used))
    return infos


def _parameters_used(grid: GridConfig) -> list[str]:
    return [name.split(".")[1] for name in grid.placeholders if name.startswith("params.")]


def global_sizes(grids: Sequence[GridConfig], workload: Path) -> set[int]:
    """The smallest and the largest size of each grid that holds the workload."""
    return {
        pick(grid.sizes_on(pick(grid.counts))) * (pick(grid.counts) if grid.scaling == "weak" else 1)
        for grid in grids
        for pick in (min, max)
        if str(workload) in grid.workload
    }


def argument_sets(grids: Sequence[GridConfig], workload: Path) -> list[dict[str, Value]]:
    """The distinct keywords for the workload's `build`, among them any that it does not take."""
    sets = (
        arguments
        for grid in grids
        if str(workload) in grid.workload
        for arguments in combinations(grid.params)
        if not excludes(
            grid.exclude,
            {"workload": workload.stem} | {f"params.{n}": value for n, value in _labelled(grid, arguments).items()},
        )
    )
    return list({json.dumps(arguments, sort_keys=True): arguments for arguments in sets}.values())


def flag_sets(grids: Sequence[GridConfig]) -> dict[str, str]:
    sets: dict[str, str] = {}
    for name, flags in (item for grid in grids for item in grid.xla_flags.items()):
        if sets.setdefault(name, flags) != flags:
            raise UsageError(f"xla_flags gives the name '{name}' to two different sets of flags; rename one.")
    return sets


def expand(
    grids: Sequence[GridConfig],
    workloads: Mapping[str, WorkloadInfo],
    machines: Machines,
    borrowed: Collection[str] = (),
) -> list[Point]:
    """A workload may lack the `borrowed` strategies and axes, as under `+sweep=quick workload=my.py`."""
    refuse_unknown_names(grids, workloads, borrowed)
    points: dict[str, Point] = {}
    excluded = 0
    for grid in grids:
        for point in _points(grid, workloads, machines):
            if grid.exclude and excludes(grid.exclude, _as_in_grid(point)):
                excluded += 1
            elif points.setdefault(point.id, point).arguments != point.arguments:
                raise UsageError(f"two grids give {point} different parameters under one label; run them apart.")
            elif points[point.id].script != point.script:
                raise UsageError(f"two grids give {point} different scripts; make what differs a '${{params.NAME}}'.")
            elif len(points) > MAX_POINTS:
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
    grids: Sequence[GridConfig], workloads: Mapping[str, WorkloadInfo], machines: Machines, points: Sequence[Point]
) -> list[str]:
    """Notes on what was asked for and is not among the points."""
    present = {point.workload for point in points}
    notes = [
        f"{name} has no point in this grid; its strategies are {listed(workload.strategies)}."
        for name, workload in workloads.items()
        if name not in present
    ]
    known = {ALL_STRATEGIES, *(strategy.lower() for workload in workloads.values() for strategy in workload.strategies)}
    lacking = {name: None for grid in grids for name in grid.strategy or [] if name.lower() not in known}
    for grid in grids:
        lacking |= {
            f"params.{name}": None for name in grid.params if not any(w.takes(name) for w in workloads.values())
        }
        lacking |= {f"mesh.{name}": None for name in grid.mesh if not any(name in w.mesh for w in workloads.values())}
    if lacking:
        notes.append(f"Leaving out {listed(lacking)}, which the sweep lists for another workload.")
    if len({grid.scaling for grid in grids}) > 1:
        kept = {point.id: point.scaling for point in points if point.devices > 1}
        asked = (point for grid in grids for point in _points(grid, workloads, machines))
        if both := next((point for point in asked if kept.get(point.id, point.scaling) != point.scaling), None):
            notes.append(f"A point in both a strong and a weak grid counts only for the first, as {both} does.")
    return notes


def _why_empty(grids: Sequence[GridConfig], workloads: Mapping[str, WorkloadInfo], machines: Machines) -> str:
    if not any(_strategies(grid, workloads[name]) for grid in grids for name in grid.names):
        return f"the sweep's strategies are not those of {listed(workloads)}; add strategy=all"
    if any(machines.processes(devices, grid.processes) for grid in grids for devices in grid.counts):
        return "`single` runs only with devices=1 and processes=1"
    return "no value of processes divides a value of devices"


def _strategies(grid: GridConfig, workload: WorkloadInfo) -> list[str]:
    by_lower = {strategy.lower(): strategy for strategy in workload.strategies}
    wanted = [name.lower() for name in grid.strategy or by_lower]
    if ALL_STRATEGIES in wanted and ALL_STRATEGIES not in by_lower:
        return workload.strategies
    return [by_lower[name] for name in wanted if name in by_lower]


def _points(grid: GridConfig, workloads: Mapping[str, WorkloadInfo], machines: Machines) -> Iterator[Point]:
    flag_names: list[str | None] = [*grid.xla_flags] or [None]
    environments = [{name: text for name, text in env.items() if text is not None} for env in combinations(grid.env)]
    has_size = not grid.script or "size" in grid.placeholders
    pairs = [
        (grid.sizes_on(n)[position], n) for position in range(len(grid.size) if has_size else 1) for n in grid.counts
    ]
    for workload in (workloads[name] for name in grid.names):
        takes = _parameters_used(grid).__contains__ if grid.script else workload.takes
        taken = {name: values for name, values in grid.params.items() if takes(name)}
        meshes = combinations({axis: lengths for axis, lengths in grid.mesh.items() if axis in workload.mesh})
        for arguments, (size, devices) in itertools.product(combinations(taken), pairs):
            global_size = (size * devices if grid.scaling == "weak" else size) if has_size else None
            script = _script(grid, {"size": global_size, "devices": devices, "params": arguments})
            for processes, flags, env, strategy in itertools.product(
                machines.processes(devices, grid.processes), flag_names, environments, _strategies(grid, workload)
            ):
                if strategy == "single" and devices > 1:
                    continue
                for mesh in [{}] if strategy == "single" or strategy in workload.own_mesh else meshes:
                    point = Point(
                        workload=workload.name,
                        strategy=strategy,
                        devices=devices,
                        processes=processes,
                        nodes=machines.nodes(devices),
                        size=global_size,
                        xla_flags=flags,
                        params=_labelled(grid, arguments),
                        arguments=arguments,
                        script=script,
                        asked_mesh=mesh,
                        env=env,
                        variables=env,
                        scaling="weak" if grid.scaling == "weak" else "strong",
                        samples=grid.timing.samples,
                        budget_s=grid.timing.budget_s,
                        timeout_s=grid.timeout_s,
                        skipped=machines.obstacle(devices, processes) or _misfit(workload.mesh, mesh, devices),
                        sought=grid.sought,
                    )
                    yield _on_its_mesh(point, grid, workload, machines) if grid.sought == "devices" else point


def _on_its_mesh(point: Point, grid: GridConfig, workload: WorkloadInfo, machines: Machines) -> Point:
    """`devices=min` starts with a count that the point's mesh can take."""
    lengths = {**workload.mesh, **point.asked_mesh}.values() if point.strategy not in workload.own_mesh else [-1]
    fixed = math.prod(length for length in lengths if length != -1)
    count = math.lcm(fixed, point.devices) if -1 in lengths or not lengths else fixed
    return _moved(point, count, grid, workload, machines) or point


def moved(
    point: Point, value: int, grids: Sequence[GridConfig], workload: WorkloadInfo, machines: Machines
) -> Point | None:
    """With another value on the axis that is sought. None if the grid can have no such point."""
    values = {"size": point.size, "devices": point.devices, "params": point.arguments}
    for grid in (grid for grid in grids if grid.sought == point.sought and point.workload in grid.names):
        if point.script is None or [scripts.filled(word, values) for word in grid.script or []] == point.script.command:
            there = _moved(point, value, grid, workload, machines)
            return None if there is None or excludes(grid.exclude, _as_in_grid(there)) else there
    return None


def _moved(point: Point, value: int, grid: GridConfig, workload: WorkloadInfo, machines: Machines) -> Point | None:
    is_weak = point.scaling == "weak"
    if point.sought == "size":
        point = replace(point, size=value * point.devices if is_weak else value)
    else:
        try:
            nodes, processes = machines.nodes(value), machines.processes(value, grid.processes)[0]
        except (UsageError, IndexError):
            return None
        size = point.size // point.devices * value if is_weak and point.size else point.size
        skipped = machines.obstacle(value, processes) or _misfit(workload.mesh, point.asked_mesh, value)
        point = replace(point, devices=value, nodes=nodes, processes=processes, size=size, skipped=skipped)
    script = _script(grid, {"size": point.size, "devices": point.devices, "params": point.arguments})
    return replace(point, script=script and point.script and replace(script, cwd=point.script.cwd))


def _script(grid: GridConfig, values: Mapping[str, Value]) -> Script | None:
    if grid.script is None:
        return None
    command = [scripts.filled(word, values) for word in grid.script]
    work = {unit: scripts.amount(unit, expression, values) for unit, expression in grid.work.items()}
    return Script(command, str(Path.cwd()), grid.step, grid.call, work)


def combinations(axes: Mapping[str, Sequence[T]]) -> list[dict[str, T]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _labelled(grid: GridConfig, arguments: Mapping[str, Value]) -> dict[str, Value]:
    """A label such as `model` or `model.layers` stands for the whole of `model`."""
    heads = {label: re.split(r"[./]", label)[0] for label in grid.labels}
    kept = [label for label, head in heads.items() if head in arguments or (arguments and head not in grid.params)]
    unlabelled = {name: value for name, value in arguments.items() if name not in heads.values()}
    return {label: grid.labels[label] for label in kept} | unlabelled


def _misfit(default: Mapping[str, int], asked: Mapping[str, int], devices: int) -> str | None:
    if not asked:
        return None
    lengths = [*{**default, **asked}.values()]
    fixed = math.prod(length for length in lengths if length != -1)
    mesh = f"The mesh { {**default, **asked} }"
    if lengths.count(-1) > 1:
        return f"{mesh} leaves more than one axis open; give one of them a length."
    if devices % fixed if -1 in lengths else devices != fixed:
        return f"{mesh} does not fit {counted(devices, 'device')}."
    return None


def _as_in_grid(point: Point) -> dict[str, Value]:
    return point.flat() | ({"size": point.size // point.devices} if point.size and point.scaling == "weak" else {})


def _cells(grid: GridConfig) -> int:
    axes: list[Sized | None] = [grid.workload, grid.strategy, grid.devices, grid.processes, grid.size, grid.xla_flags]
    axes += [*grid.params.values(), *grid.mesh.values(), *grid.env.values()]
    lengths = [len(axis) for axis in axes if axis]
    return math.prod(lengths)
