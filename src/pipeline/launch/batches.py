"""Grouping points into batches: those that need the same resources share a job, and its start-up."""

from collections import defaultdict
from dataclasses import dataclass

from pipeline.sweep.folder import Manifest
from pipeline.sweep.points import Point, file_safe


@dataclass(frozen=True)
class Batch:
    name: str
    devices: int
    processes: int
    nodes: int
    xla_flags: str | None
    points: list[Point]


def batches_of(manifest: Manifest) -> list[Batch]:
    return (_batches_to_plan if manifest.planning else batches_to_run)(manifest.points)


def batches_to_run(points: list[Point]) -> list[Batch]:
    groups: dict[tuple[int, int, int, str | None], list[Point]] = defaultdict(list)
    for point in points:
        if not point.skipped:
            groups[point.devices, point.processes, point.nodes, point.xla_flags].append(point)
    return [
        Batch(file_safe(f"d{devices}", f"p{processes}", flags), devices, processes, nodes, flags, members)
        for (devices, processes, nodes, flags), members in sorted(groups.items(), key=lambda item: item[0][:2])
    ]


def _batches_to_plan(points: list[Point]) -> list[Batch]:
    """One process compiles for any device count, so only XLA's flags, which it reads once, need another."""
    groups: dict[str | None, list[Point]] = defaultdict(list)
    for point in points:
        if not point.skipped:
            groups[point.xla_flags].append(point)
    return [Batch(file_safe("plan", flags), 1, 1, 1, flags, members) for flags, members in groups.items()]
