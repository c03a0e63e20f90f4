"""A search is a plan whose points are found first: for each cell a subprocess, as this one runs no user's code."""

import contextlib
import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.analysis.seeking import brackets
from pipeline.errors import UsageError
from pipeline.launch import scripts
from pipeline.results.addresses import own_address
from pipeline.results.assignment import Assignment
from pipeline.results.files import keep_private
from pipeline.results.folder import Manifest, SweepFolder
from pipeline.results.launches import Launch, tail
from pipeline.results.points import SCRIPT_STRATEGY, Point
from pipeline.results.searches import LAYOUTS, SearchOrder, found_point
from pipeline.sweep.seeking import moved, next_point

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
        cells.append(Cell(replace(cell, asked_mesh=points[0].asked_mesh), own, _file_name(cell)))
    if not cells[-1].point.sought:  # else it is not yet known which is the answer
        cells[-1] = replace(cells[-1], file=LAYOUTS)
    if taken := [cell.file for cell in cells if (folder.path / cell.file).exists()]:
        folder.discard()
        raise UsageError(f"{folder.path} already holds '{taken[0]}', which a search writes; choose another out.")
    return cells


def _file_name(cell: Point) -> str:
    return f"layouts-{cell.file_name(without=('strategy', 'processes'))}.py"


def next_cell(folder: SweepFolder, searched: list[Cell]) -> Cell | None:
    """For `size=max` and `devices=min`. `searched` differ only in that value."""
    manifest, first = folder.manifest, searched[0]
    records = [folder.read_record(point.id) for cell in searched for point in _found(folder, cell)]
    found = brackets([record for record in records if record])
    point = found and next_point(manifest, found[0], replace(first.point, asked_mesh={}))
    if not point or any(point.id == replace(cell.point, asked_mesh={}).id for cell in searched):
        return None
    value = found[0].value(point.record("pending", None))
    own = [each for each in (moved(manifest, each, value) for each in first.own) if each]
    return Cell(replace(point, asked_mesh=first.point.asked_mesh), own, _file_name(point))


def _found(folder: SweepFolder, cell: Cell) -> list[Point]:
    recorded, points = folder.recorded_ids(), (found_point(cell.point, rank) for rank in itertools.count(1))
    return list(itertools.takewhile(lambda point: point.id in recorded, points))


def search_cell(folder: SweepFolder, cell: Cell, deadline: float | None, tell: Callable[[str], None]) -> None:
    """A crash of the compiler costs only the layouts that it was busy with."""
    manifest, own = folder.manifest, [point for point in cell.own if not point.skipped]
    workload, keep = manifest.workloads[cell.point.workload], manifest.config.search.keep
    order = SearchOrder(cell.point, workload, own, cell.file, keep, deadline, avoid=[])
    for _ in range(_ATTEMPTS):
        status, busy_with = _work(folder, order, tell)
        if status >= 0 or (deadline is not None and time.time() > deadline):
            break
        tell(f"The compiler crashed with signal {-status}; searching again without what it was busy with.")
        # Own points that are left stay pending, and `resume` tells which of them is to blame.
        order = replace(order, own=[], avoid=[*order.avoid, *busy_with])
    first = found_point(cell.point, 1)
    if status and folder.read_record(first.id) is None:
        log = _log(folder, cell.point)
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
    if points := [point for cell in cells for point in (*_found(folder, cell), *cell.own)]:
        folder.replace_points(points)
    answers = (each.answer for each in brackets(folder.records()) if each.answer and each.answer["layout"])
    best = max(answers, key=lambda record: record["devices"], default=None)
    if best and best["layout"] and best["layout"]["file"] and not (folder.path / LAYOUTS).exists():
        shutil.copy(folder.path / best["layout"]["file"], folder.path / LAYOUTS)


def _work(folder: SweepFolder, order: SearchOrder, tell: Callable[[str], None]) -> tuple[int, list[str]]:
    _log(folder, order.point).parent.mkdir(parents=True, exist_ok=True)
    reading, writing = os.pipe()
    busy_with = []
    with os.fdopen(reading) as channel, contextlib.ExitStack() as stack:
        stack.callback(keep_private, _log(folder, order.point).parent)
        try:
            start = _script_worker if order.point.script else _workload_worker
            worker = stack.enter_context(start(folder, replace(order, channel=writing)))
        finally:
            os.close(writing)
        for kind, content in map(json.loads, channel):
            if kind == "news":
                tell(content)
            else:
                busy_with = content
        return worker.wait(), busy_with


@contextlib.contextmanager
def _workload_worker(folder: SweepFolder, order: SearchOrder) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryFile() as file, _log(folder, order.point).open("a") as log:
        pickle.dump(order, file)
        file.seek(0)
        worker = subprocess.Popen(
            [sys.executable, "-m", "pipeline.worker.search", str(folder.path), str(file.fileno())],
            env=_environment(folder.manifest, order.point),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[file.fileno(), order.channel],
            start_new_session=True,  # or Ctrl-C would reach the assembler that it runs, and fail a layout
        )
    try:
        yield worker
    finally:
        try:
            worker.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(_PATIENCE_S)
        finally:
            worker.kill()


@contextlib.contextmanager
def _script_worker(folder: SweepFolder, order: SearchOrder) -> Iterator[subprocess.Popen[bytes]]:
    """It is killed with no warning, which the script's own handlers would get. It has saved what it found."""
    manifest, launch = folder.manifest, _launch(folder, order.point)
    point, settings = replace(order.point, strategy=SCRIPT_STRATEGY), manifest.rank_settings("search", 0, 0)
    assignment = Assignment(point, settings, own_address(1, None), launch, folder.writer, manifest.plan_settings, order)
    lifeline, held = os.pipe()
    worker = scripts.start(assignment, _environment(manifest, point), lifeline)
    os.close(lifeline)

    def end_children_after_it() -> None:
        """One that it has forked would hold the channel open."""
        worker.wait()
        scripts.end_children(launch, 0)

    threading.Thread(target=end_children_after_it, daemon=True).start()
    try:
        yield worker
    finally:
        worker.kill()
        scripts.end_children(launch, 0)
        os.close(held)


def _launch(folder: SweepFolder, cell: Point) -> Launch:
    return Launch(folder.jobs / "search" / cell.id)


def _log(folder: SweepFolder, cell: Point) -> Path:
    return _launch(folder, cell).script_log(0) if cell.script else folder.jobs / "search" / f"{cell.id}.log"


def _environment(manifest: Manifest, point: Point) -> dict[str, str]:
    variables = {"TF_CPP_MIN_LOG_LEVEL": "1", **os.environ, **manifest.config.cluster.env}
    named = manifest.sweep["xla_flags"][point.xla_flags] if point.xla_flags else ""
    flags = " ".join(filter(None, [variables.get("XLA_FLAGS"), point.variables.get("XLA_FLAGS"), named]))
    return {**variables, **point.variables, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
