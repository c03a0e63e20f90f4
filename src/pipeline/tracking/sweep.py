"""Logging a whole sweep."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from pipeline.results.records import Results
from pipeline.tracking.curves import scaling_curves
from pipeline.tracking.experiments import open_experiment
from pipeline.tracking.outline import outline_of
from pipeline.tracking.parent import parent_artifacts, parent_run, parent_words
from pipeline.tracking.point_runs import point_runs
from pipeline.tracking.runs import PARENT, fingerprint
from pipeline.tracking.store import as_tracking_error, connect
from pipeline.tracking.views import save_views
from pipeline.tracking.writer import RunWriter


@dataclass(frozen=True)
class Logged:
    parent_run_id: str
    experiment_id: str
    runs_written: int  # created or changed, of every kind; 0 when MLflow was up to date


def log_sweep(
    results: Results, folder: Path, uri: str, experiment: str, views_ready: Callable[[], object] = lambda: None
) -> Logged:
    """Makes MLflow hold exactly this sweep's runs. `views_ready` must block until the report and plots are written."""
    points, curves = list(point_runs(results, folder)), scaling_curves(results)
    outline = outline_of(results, points, curves)
    with _alone(uri, experiment, outline.sweep_id):
        store = connect(uri)
        experiment_id = open_experiment(store, experiment)
        writer = RunWriter(store, experiment_id, outline.sweep_id, outline.created_ms)
        parent = parent_run(results, outline, uri)
        parent_id = writer.reserve(parent)
        for run in (*points, *curves.runs):
            writer.write(replace(run, tags=run.tags | {PARENT: parent_id}))
        if writer.runs_written or not writer.was_complete(parent):
            save_views(store, experiment_id, outline)

        views_ready()
        with as_tracking_error(uri):
            artifacts = parent_artifacts(results, folder, uri)
        words = parent_words(results, outline, experiment_id, parent_id, "report.html" in artifacts)
        writer.write(replace(parent, tags=parent.tags | words, artifacts=artifacts))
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
