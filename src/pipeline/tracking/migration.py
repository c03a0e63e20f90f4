"""Databases whose schema is that of another MLflow. Call `load_mlflow` first.

MLflow's client migrates a database that lacks a table, without asking, and an older MLflow then refuses it. So the
client gets only a database that it could open without writing.
"""

import contextlib
import importlib.metadata
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from pipeline.tracking import database
from pipeline.tracking.errors import TrackingError
from pipeline.tracking.library import mlflow_environment
from pipeline.tracking.runs import KEY
from pipeline.tracking.uris import local_path, shown, sqlite_uri
from pipeline.wording import printable

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run

_READ_ONLY_OPTIONS = {
    "postgresql": f"options={quote('-c default_transaction_read_only=on')}",
    "mysql": f"init_command={quote('SET SESSION TRANSACTION READ ONLY')}",
}
_BUSY_S = 20


def is_current(path: Path) -> bool:
    try:
        database.reader(path)
    except Exception:  # of any library beneath MLflow; `migrate` finds out why
        return False
    return True


def migrate(path: Path) -> None:
    """Only a database that is wholly ours. A copy is migrated, and then takes its place in one transaction."""
    with database.lock(path), tempfile.TemporaryDirectory(prefix="shardsweep-") as scratch:
        copy, changes = Path(scratch, "copy.db"), _last_change(path)
        _copy(path, copy)
        if is_current(copy):  # another sweep was quicker, or the database was only busy
            return
        _upgrade(copy, path)
        if not is_ours(database.reader(copy)):
            raise _left_alone(sqlite_uri(path), "holds work that is not Shardsweep's, or another program made it")
        backup = path.with_name(f"{path.name}.backup-{datetime.now(UTC):%Y%m%d-%H%M%S}")
        _back_up(path, backup)
        if _last_change(path) != changes:
            backup.unlink()
            raise _error(f"{path} needs migrating for {_installed()}, but another program is writing to it.")
        _copy(copy, path)
    with contextlib.suppress(OSError):  # nobody may be reading any more
        print(printable(f"Migrated {path} for {_installed()}. The backup is {backup}"), flush=True)


def refuse_to_migrate_server(uri: str) -> None:
    """We make no database on a server, and cannot back one up."""
    from mlflow import MlflowClient

    if option := _READ_ONLY_OPTIONS.get(urlsplit(uri).scheme.partition("+")[0]):
        try:
            MlflowClient(f"{uri}{'&' if urlsplit(uri).query else '?'}{option}")
        except Exception as error:  # any other comes again, and is explained, when the database is opened
            if "read only transaction" in str(error).lower().replace("-", " "):
                raise _left_alone(uri, "is on a server") from None


def _upgrade(copy: Path, original: Path) -> None:
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", sqlite_uri(copy)]
    ended = subprocess.run(
        command, env=mlflow_environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if "Can't locate revision" in ended.stderr:
        raise _error(
            f"{original} was written by a newer MLflow than the installed {_installed()}, and is unchanged. Run "
            f"`{_python()} -m pip install --upgrade mlflow`, or set tracking.uri to another database."
        )
    if ended.returncode:
        errors = [line for line in ended.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
        cause = errors[-1][:300].rstrip(".") if errors else f"exit status {ended.returncode}"
        raise _error(
            f"{original} is unchanged, since {_installed()} can neither open it nor migrate a copy of it ({cause}). "
            "Set tracking.uri to another database."
        )


def is_ours(client: "MlflowClient") -> bool:
    """Whether we made the database, and it holds nothing but our runs."""
    default = client.get_experiment(database.DEFAULT_EXPERIMENT)
    # Before there was a tag, the sign was that this experiment's artifacts lay beside the database.
    if database.MADE_BY_US not in default.tags and not _is_beside_a_database(default):
        return False
    if client.search_registered_models(max_results=1) or client.search_prompts(max_results=1):
        return False
    for experiment in _experiments(client):
        number = experiment.experiment_id
        if (
            (number != database.DEFAULT_EXPERIMENT and not _is_beside_a_database(experiment))
            or any(KEY not in run.data.tags for run in _runs(client, number))
            or client.search_logged_models([number], max_results=1)
            or client.search_traces(locations=[number], max_results=1, include_spans=False)
        ):
            return False
    return True


def _is_beside_a_database(experiment: "Experiment") -> bool:
    folder = local_path(experiment.artifact_location)
    return folder is not None and folder.name.endswith("-artifacts")


def _experiments(client: "MlflowClient") -> Iterator["Experiment"]:
    from mlflow.entities import ViewType

    yield from (page := client.search_experiments(ViewType.ALL))
    while page.token:
        yield from (page := client.search_experiments(ViewType.ALL, page_token=page.token))


def _runs(client: "MlflowClient", experiment_id: str) -> Iterator["Run"]:
    from mlflow.entities import ViewType

    yield from (page := client.search_runs([experiment_id], "", ViewType.ALL))
    while page.token:
        yield from (page := client.search_runs([experiment_id], "", ViewType.ALL, page_token=page.token))


def _back_up(path: Path, backup: Path) -> None:
    """Whole or not at all, and as private as the database."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(0o600)
        _copy(path, draft)
        shutil.copymode(path, draft)
        draft.replace(backup)
    finally:
        draft.unlink(missing_ok=True)


def _copy(source: Path, target: Path) -> None:
    def give_up_if_busy(status: int, *_: int) -> None:  # or `backup` would try for ever
        if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise sqlite3.OperationalError("database is locked")

    with (
        contextlib.closing(sqlite3.connect(source, _BUSY_S)) as old,
        contextlib.closing(sqlite3.connect(target, _BUSY_S)) as new,
    ):
        old.backup(new, progress=give_up_if_busy)


def _last_change(path: Path) -> list[int]:
    return [file.stat().st_mtime_ns for file in (path, path.with_name(f"{path.name}-wal")) if file.exists()]


def _left_alone(uri: str, why: str) -> TrackingError:
    target = shlex.quote(uri if uri.startswith("sqlite") else shown(uri))
    return _error(
        f"{shown(uri)} needs migrating for {_installed()}, and is unchanged because it {why}. Set tracking.uri to "
        f"another database, or back it up and run `{_python()} -m mlflow db upgrade {target}`; an older MLflow cannot "
        "open it after that."
    )


def _error(sentence: str) -> TrackingError:
    return TrackingError(printable(sentence))


def _installed() -> str:
    return f"MLflow {importlib.metadata.version('mlflow')}"


def _python() -> str:
    return shlex.quote(sys.executable)
