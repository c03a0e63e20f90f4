"""Finding a logged sweep again."""

import contextlib

from pipeline.errors import UsageError
from pipeline.invocation import program
from pipeline.tracking import database
from pipeline.tracking.errors import TrackingError
from pipeline.tracking.experiments import find_experiment
from pipeline.tracking.outline import Outline
from pipeline.tracking.runs import KIND, LAYOUT, of_sweep
from pipeline.tracking.store import connect
from pipeline.tracking.uris import shown, sqlite_path
from pipeline.tracking.views import route, save_views
from pipeline.wording import printable

_COLLECT = f"`{program()} collect DIR`"


def require_database(uri: str) -> None:
    path = sqlite_path(uri)
    if path and not (path.is_file() and database.exists(path)):
        raise UsageError(
            printable(f"there is no MLflow database at {path}; run a sweep first, or log one with {_COLLECT}.")
        )


def sweep_route(uri: str, experiment_name: str, sweep_id: str | None) -> str:
    """What follows the server's address in the link to a sweep, by default the latest."""
    require_database(uri)
    store = connect(uri)
    experiment = find_experiment(store, experiment_name)
    if experiment is not None and experiment.lifecycle_stage == "active":
        condition = f"tags.{KIND} = 'sweep'" + (f" and {of_sweep(sweep_id)}" if sweep_id else "")
        for parent in store.runs(experiment.experiment_id, condition):
            if LAYOUT in parent.data.tags:
                outline = Outline.from_json(parent.data.tags[LAYOUT])
                # Its views may have been pruned since. One who may only read still gets the link.
                with contextlib.suppress(TrackingError):
                    save_views(store, experiment.experiment_id, outline)
                return route(experiment.experiment_id, outline.sweep_id)
    missing = f"does not hold the sweep {sweep_id}; log it" if sweep_id else "holds no sweep; run one, or log one"
    raise UsageError(printable(f"the experiment '{experiment_name}' at {shown(uri)} {missing} with {_COLLECT}."))
