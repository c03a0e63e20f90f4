"""A connection to MLflow in which every call is watched, and every failure is a TrackingError."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pipeline.report.tracking import database
from pipeline.report.tracking.errors import TrackingError, explained, may_pass
from pipeline.report.tracking.library import collector_paused, load_mlflow
from pipeline.report.tracking.liveness import is_alive, patiently
from pipeline.report.tracking.uris import is_http, sqlite_path

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run

P = ParamSpec("P")
T = TypeVar("T")

PAGE = 1000
_PAUSES_S = (0.1, 0.5)


class Store:
    def __init__(self, uri: str, client: "MlflowClient") -> None:
        self.uri = uri
        self.client = client
        self.retries = 0

    def call(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A request that is tried again may have landed the first time too: see `retries`."""
        request = functools.partial(method, *args, **kwargs)
        with as_tracking_error(self.uri):
            for pause in _PAUSES_S:
                started = time.monotonic()
                try:
                    return patiently(request, self.uri)
                except Exception as error:
                    # Only after a prompt failure, so that the tries together stay within the limit on silence.
                    if not (is_http(self.uri) and may_pass(error) and time.monotonic() - started < 0.5):
                        raise
                self.retries += 1
                time.sleep(pause)
            return patiently(request, self.uri)

    def runs(self, experiment_id: str, condition: str) -> Iterator["Run"]:
        """The newest first."""
        token = None
        while True:
            page = self.call(self.client.search_runs, [experiment_id], condition, max_results=PAGE, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def upload(self, folder: Path, artifact_uri: str) -> None:
        """The client's log_artifacts would fetch the run again, and remember its first address for good."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
        from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

        target = add_databricks_profile_info_to_artifact_uri(artifact_uri, self.uri)
        self.call(lambda: get_artifact_repository(target, tracking_uri=self.uri).log_artifacts(str(folder)))

    def experiment(self, name: str) -> "Experiment | None":
        return self.call(self.client.get_experiment_by_name, name)


@contextlib.contextmanager
def connect(uri: str) -> Iterator[Store]:
    with as_tracking_error(uri), collector_paused():
        path = sqlite_path(uri)
        client = _file_client(path, uri) if path else _remote_client(uri)
    _close_connections(client)
    try:
        yield Store(uri, client)
    finally:
        _close_connections(client)


def _file_client(path: Path, uri: str) -> "MlflowClient":
    load_mlflow()
    from mlflow import MlflowClient

    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
    database.create_if_missing(path)
    patiently(lambda: database.follow_move(path), uri)
    return patiently(lambda: MlflowClient(uri), uri)


def _remote_client(uri: str) -> "MlflowClient":
    def open_client() -> "MlflowClient":
        load_mlflow()
        from mlflow import MlflowClient

        is_alive(uri)  # so that a silence which began during the import is counted from its start
        return MlflowClient(uri)

    patiently(lambda: is_alive(uri), uri)  # a dead server need not cost the import
    return patiently(open_client, uri)


def _close_connections(client: Any) -> None:
    """MLflow keeps them for the life of the process, even to a file that has since been deleted."""
    if engine := getattr(client._tracking_client.store, "engine", None):
        engine.dispose()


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
