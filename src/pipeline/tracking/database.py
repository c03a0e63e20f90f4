"""A SQLite tracking database, and the artifacts beside it."""

import contextlib
import sqlite3
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from pipeline.results.files import write_atomically
from pipeline.tracking import internals


def artifact_root(database: Path) -> Path:
    return database.with_name(f"{database.stem}-artifacts")


def exists(database: Path) -> bool:
    return database.exists() and database.stat().st_size > 0


def create_if_missing(database: Path) -> None:
    """Appears whole or not at all: MLflow's own migration breaks when it is killed or run twice at once."""
    if exists(database):
        return
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")):
        if exists(database):
            return
        # SQLite would replay a deleted database's journal into the new one.
        for suffix in ("-journal", "-wal", "-shm"):
            database.with_name(database.name + suffix).unlink(missing_ok=True)
        write_atomically(database, internals.empty_database(artifact_root(database)))


def follow_move(database: Path) -> None:
    """Points MLflow at its artifacts after `outputs/` was moved or copied."""
    root = artifact_root(database)
    new = root.as_uri()
    with contextlib.closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        for old in internals.artifact_locations(connection):
            former = Path(unquote(urlsplit(old or "").path))
            if old == new or former.name != root.name or not old.startswith("file:"):
                continue
            # Leave alone a second name for the same folder, and artifacts that did not come along.
            if former.exists() and (not root.exists() or root.samefile(former)):
                continue
            internals.relocate_artifacts(connection, old, new)
