"""An experiment whose database was moved or copied, with the artifacts beside it.

MLflow keeps absolute paths, and has no call to change them. So our runs are carried over to a new experiment of the
same name. Every step can be cut short and done again.
"""

from typing import TYPE_CHECKING

from pipeline.tracking import database
from pipeline.tracking.runs import DESCRIPTION, KEY, PARENT
from pipeline.tracking.store import Store, as_tracking_error
from pipeline.tracking.uris import local_path, sqlite_path

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

_MOVING_TO = "mlflow.shardsweep.moving_to"  # of the old experiment: its name, until all is carried over
_FORMER_ID = "mlflow.shardsweep.former_id"  # of a new run


def is_left_behind(store: Store, experiment: "Experiment") -> bool:
    """Whether its artifacts are still sought where the database used to be."""
    path, former = sqlite_path(store.uri), local_path(experiment.artifact_location)
    if path is None or former is None or former.name != (root := database.artifact_root(path)).name or former == root:
        return False
    # Leave alone a second name for the same folder, and artifacts that did not come along.
    with as_tracking_error(store.uri):
        return not former.exists() or (root.exists() and not root.samefile(former))


def set_aside(store: Store, experiment: "Experiment") -> None:
    """Frees its name."""
    number = experiment.experiment_id
    store.call(store.client.set_experiment_tag, number, _MOVING_TO, experiment.name)
    store.call(store.client.rename_experiment, number, f"{experiment.name} (before a move, {number})")


def waiting(store: Store, name: str) -> list["Experiment"]:
    """Those that were set aside, and still have runs to carry over."""
    found = store.call(store.client.search_experiments, filter_string=f"tags.`{_MOVING_TO}` != ''")
    return [experiment for experiment in found if experiment.tags[_MOVING_TO] == name]


def carry_over(store: Store, old: "Experiment", new_id: str) -> None:
    """Runs that are not ours stay in the old experiment, which is deleted if there are none."""
    call, client = store.call, store.client
    for name, value in old.tags.items():
        if name != _MOVING_TO:
            call(client.set_experiment_tag, new_id, name, value)
    copies = {run.data.tags.get(_FORMER_ID): run for run in store.runs(new_id, "")}
    runs = list(store.runs(old.experiment_id, ""))
    ours = [run for run in runs if KEY in run.data.tags]
    for run in sorted(ours, key=lambda run: PARENT in run.data.tags):
        former_id, tags = run.info.run_id, dict(run.data.tags)
        if parent := copies.get(tags.get(PARENT, "")):
            tags[PARENT] = parent.info.run_id
        if former_id not in copies:
            copies[former_id] = call(client.create_run, new_id, run.info.start_time, tags | {_FORMER_ID: former_id})
        _fill(store, copies[former_id], run)
        call(client.delete_run, former_id)
    if len(ours) == len(runs) and old.experiment_id != database.DEFAULT_EXPERIMENT:
        call(client.delete_experiment, old.experiment_id)
    else:
        call(client.set_experiment_tag, old.experiment_id, _MOVING_TO, "")


def _fill(store: Store, new: "Run", old: "Run") -> None:
    from mlflow.entities import Param, RunTag

    call, client, new_id, old_id = store.call, store.client, new.info.run_id, old.info.run_id
    metrics = [each for name in old.data.metrics for each in call(client.get_metric_history, old_id, name)]
    params = [Param(name, value) for name, value in old.data.params.items()]
    text = old.data.tags.get(DESCRIPTION, "").replace(old_id, new_id)
    text = text.replace(f"#/experiments/{old.info.experiment_id}/", f"#/experiments/{new.info.experiment_id}/")
    call(client.log_batch, new_id, metrics, params, [RunTag(DESCRIPTION, text)] if text else [], synchronous=True)
    call(client.set_terminated, new_id, old.info.status, old.info.end_time)
    with as_tracking_error(store.uri):
        if (artifacts := local_path(new.info.artifact_uri)) and (files := artifacts.parents[1] / old_id).exists():
            files.rename(artifacts.parent)
