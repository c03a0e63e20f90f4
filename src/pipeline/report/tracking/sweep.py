"""Logging a whole sweep."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from pipeline.report.tracking.curves import scaling_curves
from pipeline.report.tracking.experiments import open_experiment
from pipeline.report.tracking.layout import layout_of
from pipeline.report.tracking.parent import parent_artifacts, parent_description, parent_run
from pipeline.report.tracking.points import point_runs
from pipeline.report.tracking.runs import PARENT, fingerprint
from pipeline.report.tracking.store import as_tracking_error, connect
from pipeline.report.tracking.views import save_views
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
    curves = scaling_curves(results)
    layout = layout_of(results, curves)
    with _alone(uri, experiment, layout.sweep_id), connect(uri) as store:
        experiment_id = open_experiment(store, experiment)
        writer = RunWriter(store, experiment_id, layout.sweep_id, layout.created_ms)
        parent = parent_run(results, layout, uri)
        parent_id = writer.reserve(parent)
        for run in point_runs(results, folder, parent_id):
            writer.write(run)
        for run in curves.runs:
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
