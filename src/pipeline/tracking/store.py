"""A connection to MLflow in which every call is watched, and every failure is a TrackingError."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from pipeline.tracking import database, migration
from pipeline.tracking.errors import TrackingError, explained, may_be_rate_limit, may_pass
from pipeline.tracking.library import load_mlflow
from pipeline.tracking.liveness import is_alive, patiently, pause_for_limit
from pipeline.tracking.uris import is_database_server, is_http, sqlite_path

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run

P = ParamSpec("P")
T = TypeVar("T")

PAGE = 1000
_PAUSES_S = (0.1, 0.5)
RATE_PAUSES_S = (0.5, 1, 2, 4, 8, 16, 32)
_LONGEST_PAUSE_S = 120


class Store:
    def __init__(self, uri: str, client: "MlflowClient") -> None:
        self.uri = uri
        self.client = client
        self.retries = 0

    def call(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A request that is tried again may have landed the first time too: see `retries`."""
        request = functools.partial(method, *args, **kwargs)
        pauses, rate_pauses = iter(_PAUSES_S), iter(RATE_PAUSES_S)
        with as_tracking_error(self.uri):
            while True:
                started, pause = time.monotonic(), None
                try:
                    return patiently(request, self.uri)
                except Exception as error:
                    if is_http(self.uri) and may_be_rate_limit(error):
                        pause = next(rate_pauses, None)
                        pause = pause and pause_for_limit(self.uri, pause)
                    # Only after a prompt failure, so that the tries together stay within the limit on silence.
                    elif is_http(self.uri) and may_pass(error) and time.monotonic() - started < 0.5:
                        pause = next(pauses, None)
                    if pause is None or pause > _LONGEST_PAUSE_S:
                        raise
                self.retries += 1
                time.sleep(pause)

    def runs(self, experiment_id: str, condition: str) -> Iterator["Run"]:
        """The newest first."""
        token = None
        while True:
            page = self.call(self.client.search_runs, [experiment_id], condition, max_results=PAGE, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def experiment(self, name: str) -> "Experiment | None":
        return self.call(self.client.get_experiment_by_name, name)


def connect(uri: str) -> Store:
    with as_tracking_error(uri):
        path = sqlite_path(uri)
        return Store(uri, _file_client(path, uri) if path else _remote_client(uri))


def preload(path: Path | None) -> None:
    """The slow steps of `connect`, which write nothing. What fails here fails there again, and is explained."""
    with contextlib.suppress(Exception):
        load_mlflow()
        if path and database.exists(path):
            database.reader(path)
        elif path:
            database.empty_database()


def _file_client(path: Path, uri: str) -> "MlflowClient":
    load_mlflow()
    from mlflow import MlflowClient

    database.create_if_missing(path)
    is_alive(uri)  # rolls back what a killed writer left, which a reader cannot, and raises for any other file
    if not patiently(lambda: migration.is_current(path), uri):
        migration.migrate(path)
    return patiently(lambda: MlflowClient(uri), uri)


def _remote_client(uri: str) -> "MlflowClient":
    def open_client() -> "MlflowClient":
        load_mlflow()
        from mlflow import MlflowClient

        is_alive(uri)  # so that a silence which began during the import is counted from its start
        if is_database_server(uri):
            migration.refuse_to_migrate_server(uri)
        return MlflowClient(uri)

    patiently(lambda: is_alive(uri), uri)  # a dead server need not cost the import
    return patiently(open_client, uri)


@contextlib.contextmanager
def as_tracking_error(uri: str) -> Iterator[None]:
    """MLflow lets the errors of every library beneath it through, so no narrower type will do."""
    try:
        yield
    except TrackingError:
        raise
    except Exception as error:
        # Without the cause, whose traceback could show a password.
        raise explained(error, uri) from None
