"""A search is a plan whose points are found first: for each cell a subprocess, as this one runs no user's code."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from pipeline.errors import UsageError
from pipeline.results.files import keep_private, write_json
from pipeline.results.folder import Manifest, SweepFolder
from pipeline.results.launches import tail
from pipeline.results.points import Point
from pipeline.results.searches import LAYOUTS, Request, found_point

_NO_LAYOUTS = ("single", "explicit", "pmap", "pmap_unplaced")  # strategies that say nothing more than the others
_ATTEMPTS = 3
_PATIENCE_S = 20  # for an interrupted worker to write what it has


@dataclass(frozen=True)
class Cell:
    point: Point
    own: list[Point]
    file: str


def cells_of(folder: SweepFolder) -> list[Cell]:
    """The last is the one with the most devices, and its file has the plain name."""
    manifest, groups = folder.manifest, dict[Point, list[Point]]()
    named = {name for grid in manifest.config.grids for name in grid.strategy or ()}
    for point in [point for point in manifest.points if point.strategy != "single"] or manifest.points:
        cell = replace(point, strategy="jit", asked_mesh={}, skipped=None)
        groups.setdefault(cell, []).append(point)
    cells = []
    for cell, points in sorted(groups.items(), key=lambda group: group[0].devices):
        without = (*_NO_LAYOUTS, *["jit"] * bool(manifest.workloads[cell.workload].default_specs))
        own = [point for point in points if point.strategy in named or point.strategy not in without]
        own = [point for point in own if not re.fullmatch(r"found_\d+", point.strategy)]
        name = f"layouts-{cell.file_name(without=('strategy', 'processes'))}.py"
        cells.append(Cell(replace(cell, asked_mesh=points[0].asked_mesh), own, name))
    cells[-1] = replace(cells[-1], file=LAYOUTS)
    if taken := [cell.file for cell in cells if (folder.path / cell.file).exists()]:
        folder.discard()
        raise UsageError(f"{folder.path} already holds '{taken[0]}', which a search writes; choose another out.")
    return cells


def search_cell(folder: SweepFolder, cell: Cell, deadline: float | None, tell: Callable[[str], None]) -> None:
    """A crash of the compiler costs only the layouts that it was busy with."""
    own = [point.id for point in cell.own if not point.skipped]
    request = Request(point=asdict(cell.point), own=own, file=cell.file, deadline=deadline, avoid=[])
    for _ in range(_ATTEMPTS):
        status, busy_with = _work(folder, cell, request, tell)
        if status >= 0 or (deadline is not None and time.time() > deadline):
            break
        tell(f"The compiler crashed with signal {-status}; searching again without what it was busy with.")
        request["avoid"] += busy_with
        request["own"] = []  # those that are left stay pending, and `resume` tells which of them is to blame
    first = found_point(cell.point, 1)
    if status and folder.read_record(first.id) is None:
        log = folder.jobs / "search" / f"{cell.point.id}.log"
        reason = f"The search ended with status {status}{''.join(f': {line.strip()[:200]}' for line in tail(log, 1))}"
        record = first.record("failed", folder.manifest.platform, f"{reason.rstrip('.')}.")
        record["failure"] = {
            "stage": "searching",
            "rank": 0,
            "log": str(log.relative_to(folder.path)),
            "traceback": None,
        }
        folder.write_record(record)


def settle(folder: SweepFolder, cells: list[Cell]) -> None:
    """Makes what was found the sweep's points, each cell's before the workload's own."""
    recorded, points = folder.recorded_ids(), []
    for cell in cells:
        found = (found_point(cell.point, rank) for rank in itertools.count(1))
        points += [*itertools.takewhile(lambda point: point.id in recorded, found), *cell.own]
    if points:
        folder.replace_points(points)


def _work(folder: SweepFolder, cell: Cell, request: Request, tell: Callable[[str], None]) -> tuple[int, list[str]]:
    path = folder.jobs / "search" / f"{cell.point.id}.json"
    write_json(path, request, durable=False, mode=0o600)
    reading, writing = os.pipe()
    busy_with = []
    with path.with_suffix(".log").open("a") as log, os.fdopen(reading) as channel:
        try:
            worker = subprocess.Popen(
                [sys.executable, "-m", "pipeline.worker.search", str(folder.path), str(path), str(writing)],
                env=_environment(folder.manifest, cell.point),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                start_new_session=True,  # or Ctrl-C would reach the assembler that it runs, and fail a layout
            )
        finally:
            os.close(writing)
        try:
            for kind, content in map(json.loads, channel):
                if kind == "news":
                    tell(content)
                else:
                    busy_with = content
            return worker.wait(), busy_with
        finally:
            try:
                worker.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.wait(_PATIENCE_S)
            finally:
                worker.kill()
                keep_private(path.parent)


def _environment(manifest: Manifest, point: Point) -> dict[str, str]:
    variables = {"TF_CPP_MIN_LOG_LEVEL": "1", **os.environ, **manifest.config.cluster.env}
    named = manifest.sweep["xla_flags"][point.xla_flags] if point.xla_flags else ""
    flags = " ".join(filter(None, [variables.get("XLA_FLAGS"), point.variables.get("XLA_FLAGS"), named]))
    return {**variables, **point.variables, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
