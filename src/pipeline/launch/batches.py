"""Grouping points into batches: those that need the same resources share a job, and its start-up."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from pipeline.results.axes import Key, Role
from pipeline.results.folder import Manifest
from pipeline.results.points import Point

_COUNTS = ("devices", "processes")
_MOST_COMPILERS = 8
_BYTES_PER_COMPILER = 3 * 2**30
_FEWEST_POINTS = 4  # that repay the start of another process


@dataclass(frozen=True)
class Batch:
    name: str
    devices: int
    processes: int
    nodes: int
    points: list[Point]

    def point_with(self, point_id: str) -> Point | None:
        return self._by_id.get(point_id)

    @cached_property
    def _by_id(self) -> dict[str, Point]:
        return {point.id: point for point in self.points}


def batches_of(manifest: Manifest) -> list[Batch]:
    if manifest.planning:
        return _batches_to_plan(manifest.points, jobs_at_once(manifest))
    return batches_to_run(manifest.points)


def jobs_at_once(manifest: Manifest) -> int:
    """On this machine. A run takes turns, for its timings. A plan for GPUs compiles on as many cores as it has."""
    if not manifest.planning or manifest.platform != "gpu":
        return 1
    machine = manifest.sweep["hardware"]  # as it was noted, so that `resume` finds the same batches
    return max(1, min(machine["cpu_count"], machine["memory_bytes"] // _BYTES_PER_COMPILER, _MOST_COMPILERS))


def batches_to_run(points: list[Point]) -> list[Batch]:
    batches = [
        Batch(first.file_name(Role.BATCH), first.devices, first.processes, first.nodes, [first, *rest])
        for first, *rest in _grouped(points)
    ]
    return sorted(batches, key=lambda batch: (batch.devices, batch.processes))


def _batches_to_plan(points: list[Point], at_once: int) -> list[Batch]:
    """One process compiles for any device count, so only what it reads as it starts needs another."""
    batches = []
    for group in _grouped(points, without=_COUNTS):
        name = group[0].file_name(Role.BATCH, without=_COUNTS, start="plan")
        count = max(1, min(at_once, len(group) // _FEWEST_POINTS))
        for part in range(count):
            share = group[len(group) * part // count : len(group) * (part + 1) // count]
            if any(point.sought for point in group):  # each round's points stand at the end
                share = group[part::count]
            batches.append(Batch(f"{name}.{part + 1}" if part else name, 1, 1, 1, share))
    return batches


def _grouped(points: list[Point], without: tuple[str, ...] = ()) -> list[list[Point]]:
    groups: dict[Key, list[Point]] = defaultdict(list)
    for point in points:
        if not point.skipped:
            groups[point.key(Role.BATCH, without=without)].append(point)
    return list(groups.values())
