"""A SQLite tracking database, and the artifacts beside it. Call `load_mlflow` first."""

import contextlib
import functools
import sqlite3
import uuid
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from pipeline.results.files import write_atomically

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_EXPERIMENT = "0"
MADE_BY_US = "mlflow.shardsweep.database"  # a tag of the default experiment


def artifact_root(database: Path) -> Path:
    return database.with_name(f"{database.stem}-artifacts")


def exists(database: Path) -> bool:
    return database.exists() and database.stat().st_size > 0


def lock(database: Path) -> FileLock:
    """Held by whoever creates or migrates it."""
    return FileLock(database.with_name(f".{database.name}.lock"))


def create_if_missing(database: Path) -> None:
    """Appears whole or not at all: MLflow's own migration breaks when it is killed or run twice at once."""
    if exists(database):
        return
    database.parent.mkdir(parents=True, exist_ok=True)
    content = empty_database()
    with lock(database):
        if exists(database):
            return
        # SQLite would replay a deleted database's journal into the new one.
        for suffix in ("-journal", "-wal", "-shm"):
            database.with_name(database.name + suffix).unlink(missing_ok=True)
        write_atomically(database, content)


@functools.cache
def empty_database() -> bytes:
    """Made in memory, so that it can be made ahead and leaves nothing behind if it is not needed."""
    from mlflow import MlflowClient

    name = f"file:{uuid.uuid4().hex}?mode=memory&cache=shared"
    with contextlib.closing(sqlite3.connect(name, uri=True)) as memory:
        MlflowClient(f"sqlite:///{name}&uri=true").set_experiment_tag(DEFAULT_EXPERIMENT, MADE_BY_US, "true")
        return memory.serialize()


def reader(database: Path) -> "MlflowClient":
    """A client that cannot write. Raises unless the schema is this MLflow's, where any other client may migrate it."""
    from mlflow import MlflowClient

    # SQLAlchemy and SQLite each undo one escaping. MLflow remembers every URI that it has opened, so this one is new.
    path = quote(quote(bytes(database), safe=""))
    return MlflowClient(f"sqlite:///file:{path}?mode=ro&uri=true&timeout=60&opening={uuid.uuid4().hex}")
