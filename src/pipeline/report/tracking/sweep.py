"""Logging a whole sweep."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from pipeline.report.tracking.curves import curve_runs
from pipeline.report.tracking.experiments import open_experiment
from pipeline.report.tracking.parent import parent_artifacts, parent_description, parent_run
from pipeline.report.tracking.points import AXES, point_metrics, point_runs, problem_of
from pipeline.report.tracking.runs import PARENT, WantedRun, fingerprint
from pipeline.report.tracking.store import as_tracking_error, connect
from pipeline.report.tracking.views import Layout, save_views
from pipeline.report.tracking.writer import RunWriter
from pipeline.sweep.records import Results


@dataclass(frozen=True)
class Logged:
    parent_run_id: str
    experiment_id: str
    runs_written: int  # created or changed, of every kind; 0 when MLflow was up to date


def log_sweep(
    results: Results, folder: Path, uri: str, experiment: str, views_ready: Callable[[], None] = lambda: None
) -> Logged:
    """Makes MLflow hold exactly this sweep's runs. `views_ready` must block until the report and plots are written."""
    curves = curve_runs(results)
    layout = _layout(results, curves)
    with _alone(uri, experiment, layout.sweep_id), connect(uri) as store:
        experiment_id = open_experiment(store, experiment)
        writer = RunWriter(store, experiment_id, layout.sweep_id, layout.created_ms)
        parent = parent_run(results, layout, uri)
        parent_id = writer.reserve(parent)
        for run in point_runs(results, folder, parent_id):
            writer.write(run)
        for run in curves:
            writer.write(replace(run, tags=run.tags | {PARENT: parent_id}))
        if writer.runs_written or not writer.was_complete(parent):
            save_views(store, experiment_id, layout)

        views_ready()
        with as_tracking_error(uri):
            artifacts = parent_artifacts(folder, uri)
        description = parent_description(results, layout, experiment_id, parent_id, "report.html" in artifacts)
        writer.write(replace(parent, tags=parent.tags | description, artifacts=artifacts))
        writer.remove_strays()
    return Logged(parent_id, experiment_id, writer.runs_written)


@contextlib.contextmanager
def _alone(*identity: str) -> Iterator[None]:
    """Copies of a sweep folder share their runs, but not the folder's lock."""
    lock = FileLock(Path(tempfile.gettempdir(), f"shardsweep-{os.getuid()}-{fingerprint(identity)}.lock"))
    with as_tracking_error(identity[0]):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _layout(results: Results, curves: list[WantedRun]) -> Layout:
    sweep, points = results["sweep"], results["points"]
    created = datetime.fromisoformat(sweep["created"])
    created = created.astimezone(UTC) if created.tzinfo else created.replace(tzinfo=UTC)
    dull = {
        "processes": all(record["processes"] == 1 for record in points),
        "xla_flags": all(record["xla_flags"] is None for record in points),
    }
    return Layout(
        sweep_id=sweep["id"],
        title=f"{sweep['name']} {created:%Y-%m-%d %H:%M} UTC",
        created_ms=int(created.timestamp() * 1000),
        axes=[axis for axis in AXES if not dull.get(axis)],
        metrics=sorted({name for record in points for name in point_metrics(record)}),
        curve_metrics=sorted({name for run in curves for name in run.metrics}),
        problems=any(map(problem_of, points)),
        virtual_devices=any(r["time"] and r["environment"] and r["environment"]["virtual_devices"] for r in points),
    )
