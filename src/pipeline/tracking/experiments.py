"""The experiment that sweeps are logged to."""

from typing import TYPE_CHECKING

from pipeline.tracking import database, moving
from pipeline.tracking.errors import TrackingError
from pipeline.tracking.runs import KIND
from pipeline.tracking.store import Store, as_tracking_error
from pipeline.tracking.uris import sqlite_path
from pipeline.tracking.writer import SUPERSEDED

if TYPE_CHECKING:
    from mlflow.entities import Experiment


def find_experiment(store: Store, name: str) -> "Experiment | None":
    """With its artifacts in reach, if the database was moved."""
    path = sqlite_path(store.uri)
    if path and (_left_behind(store, name) or moving.waiting(store, name)):
        with as_tracking_error(store.uri), database.lock(path):
            if experiment := _left_behind(store, name):
                if experiment.lifecycle_stage != "active":
                    _restore(store, experiment.experiment_id)
                moving.set_aside(store, experiment)
            for old in moving.waiting(store, name):
                moving.carry_over(store, old, _activate(store, name))
    return store.experiment(name)


def open_experiment(store: Store, name: str) -> str:
    """Its id. It is created if it is missing, and restored if it was deleted, since its name stays taken."""
    find_experiment(store, name)
    return _activate(store, name)


def _left_behind(store: Store, name: str) -> "Experiment | None":
    experiment = store.experiment(name)
    return experiment if experiment and moving.is_left_behind(store, experiment) else None


def _activate(store: Store, name: str) -> str:
    experiment = store.experiment(name)
    if experiment is not None and experiment.lifecycle_stage == "active":
        return str(experiment.experiment_id)
    try:
        return _create(store, name) if experiment is None else _restore(store, experiment.experiment_id)
    except TrackingError as error:
        # Another sweep may have been quicker.
        if error.refused and (experiment := store.experiment(name)) and experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
        raise


def _create(store: Store, name: str) -> str:
    path = sqlite_path(store.uri)
    location = database.artifact_root(path).as_uri() if path else None
    tags = {"mlflow.experimentKind": "custom_model_development"}  # or the UI asks
    return store.call(store.client.create_experiment, name, location, tags)


def _restore(store: Store, experiment_id: str) -> str:
    store.call(store.client.restore_experiment, experiment_id)
    # That brought back every run, even those that we had replaced.
    for run in list(store.runs(experiment_id, f"tags.{KIND} = '{SUPERSEDED}'")):
        store.call(store.client.delete_run, run.info.run_id)
    return experiment_id
