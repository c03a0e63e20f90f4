"""A SQLite tracking database, and the artifacts beside it."""

import contextlib
import sqlite3
import warnings
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from pipeline.sweep.files import write_atomically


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
        write_atomically(database, _empty_database(artifact_root(database)))


def _empty_database(root: Path) -> bytes:
    import sqlalchemy
    from mlflow.store.db.utils import _initialize_tables

    with contextlib.closing(sqlite3.connect(":memory:")) as memory, warnings.catch_warnings(action="ignore"):
        _initialize_tables(
            sqlalchemy.create_engine("sqlite://", creator=lambda: memory, poolclass=sqlalchemy.StaticPool)
        )
        # Left to MLflow, the default experiment would keep its artifacts in ./mlruns.
        memory.execute(
            "INSERT INTO experiments (experiment_id, name, artifact_location, lifecycle_stage, creation_time,"
            " last_update_time) VALUES (0, 'Default', ?, 'active', 1000 * strftime('%s'), 1000 * strftime('%s'))",
            [root.as_uri()],
        )
        memory.commit()
        return memory.serialize()


def follow_move(database: Path) -> None:
    """MLflow stores absolute paths, and has no call to change them when `outputs/` is moved or copied."""
    root = artifact_root(database)
    new = root.as_uri()
    with contextlib.closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiments'").fetchall():
            return
        for (old,) in connection.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            former = Path(unquote(urlsplit(old or "").path))
            if old == new or former.name != root.name or not old.startswith("file:"):
                continue
            # Leave alone a second name for the same folder, and artifacts that did not come along.
            if former.exists() and (not root.exists() or root.samefile(former)):
                continue
            names = {"old": old, "new": new}
            connection.execute("UPDATE experiments SET artifact_location = :new WHERE artifact_location = :old", names)
            connection.execute(
                "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1)"
                " WHERE instr(artifact_uri, :old || '/') = 1",
                names,
            )
