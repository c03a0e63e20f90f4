"""`size=max` and `devices=min` add points to a sweep, a round at a time."""

from pipeline.analysis.seeking import Bracket, brackets, next_value
from pipeline.config import grid
from pipeline.results.folder import Manifest, SweepFolder
from pipeline.results.points import Point


def add_next_points(folder: SweepFolder) -> bool:
    """Whether there were any. Only the process that holds the sweep's lock may call this."""
    if points := next_points(folder):
        folder.replace_points([*folder.manifest.points, *points])
    return bool(points)


def next_points(folder: SweepFolder) -> list[Point]:
    manifest = folder.manifest
    if not any(point.sought for point in manifest.points):
        return []
    records, by_id = folder.records(), {point.id: point for point in manifest.points}
    if any(record["layout"] for record in records):  # a search goes on only while it is attached
        return []
    found = (next_point(manifest, bracket, by_id[bracket.tried[0]["id"]]) for bracket in brackets(records))
    return [point for point in found if point and point.id not in by_id]


def next_point(manifest: Manifest, bracket: Bracket, point: Point) -> Point | None:
    """`point` at the value that the bracket needs next."""

    def is_allowed(value: int) -> bool:
        return (there := moved(manifest, point, value)) is not None and not there.skipped

    per_node = _machines(manifest).gpus_per_node or manifest.config.target.gpus_per_node or 1
    value = next_value(bracket, is_allowed, per_node)
    return None if value is None else moved(manifest, point, value)


def moved(manifest: Manifest, point: Point, value: int) -> Point | None:
    return grid.moved(point, value, manifest.config.grids, manifest.workloads[point.workload], _machines(manifest))


def _machines(manifest: Manifest) -> grid.Machines:
    cluster = manifest.config.cluster
    return grid.Machines(cluster.gpus_per_node if cluster.kind == "slurm" else None)
