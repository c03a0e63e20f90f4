"""Databases of other MLflow versions.

The dump is of the database that the release made, under MLflow 3.8.1, by collecting tests/stored/format-1. Only its
paths and user name were changed. Never regenerate it.
"""

import contextlib
import gzip
import json
import re
import shlex
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tracking.sweeps import client_for, write_sweep

from pipeline.tracking import TrackingError, log_sweep, migration
from pipeline.tracking.store import connect
from pipeline.tracking.uris import sqlite_uri
from support.command import pipeline, sweep
from support.records import make_record

HERE = Path(__file__).parent
RUNS = "SELECT run_uuid FROM runs WHERE lifecycle_stage = 'active' ORDER BY 1"


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


@pytest.fixture
def old(tmp_path):
    script = gzip.decompress((HERE / "release-mlflow-3.8.sql.gz").read_bytes()).decode()
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as connection:
        connection.executescript(script.replace("file:///home/me/outputs", tmp_path.as_uri()))
    return tmp_path / "mlflow.db"


def test_the_releases_database_is_backed_up_migrated_once_and_keeps_its_runs(old, tmp_path):
    old.chmod(0o600)
    before, runs = dump(old), sql(old, RUNS)

    def collect(name):
        shutil.copytree(HERE.parent / "stored/format-1", tmp_path / name)
        return pipeline("collect", name, "tracking.uri=sqlite:///mlflow.db", cwd=tmp_path)

    with ThreadPoolExecutor() as pool:
        both = list(pool.map(collect, "ab"))
    assert all("MLflow:" in ran.stdout for ran in both), both
    (backup,) = tmp_path.glob("mlflow.db.backup-*")
    assert sorted(ran.stdout.count(str(backup)) for ran in both) == [0, 1]
    assert (dump(backup), backup.stat().st_mode) == (before, old.stat().st_mode)
    assert sql(old, RUNS) == runs
    points = client_for(sqlite_uri(old)).search_runs(["1"], "tags.kind = 'point'")
    logged = [
        json.loads(Path(run.info.artifact_uri.removeprefix("file://"), "record.json").read_text()) for run in points
    ]
    stored = json.loads((tmp_path / "a/results.json").read_text())["points"]
    assert {point["id"]: point for point in logged} == {point["id"]: point for point in stored}


def test_one_with_other_work_is_left_alone_until_the_command_shown_is_run(old, tmp_path):
    sql(old, f"DELETE FROM tags WHERE run_uuid = '{sql(old, RUNS)[0][0]}'")  # so that it is like any other run
    before = old.read_bytes()
    ran = sweep(
        "workload=loss", "strategy=jit", "devices=1", "size=8", "tracking.uri=sqlite:///mlflow.db", cwd=tmp_path
    )
    assert (ran.status, old.read_bytes() == before, list(tmp_path.glob("*backup*"))) == (3, True, [])
    subprocess.run(shlex.split(re.search(r"`([^`]*upgrade[^`]*)`", ran.stdout)[1]), check=True, capture_output=True)
    assert log_sweep(ran.results, ran.folder, sqlite_uri(old), "e").runs_written == 2


@pytest.mark.parametrize(
    "other_work",
    [
        lambda client: client.create_experiment("theirs"),
        lambda client: client.delete_run(client.create_run("0").info.run_id),
        lambda client: client.create_registered_model("theirs"),
        lambda client: client.register_prompt("theirs", "text"),
        lambda client: client.create_logged_model("1"),
        lambda client: client.delete_experiment_tag("0", "mlflow.shardsweep.database"),
    ],
    ids=["experiment", "deleted run", "registered model", "prompt", "logged model", "made by another"],
)
def test_a_database_is_ours_until_it_holds_anything_else(tmp_path, other_work):
    uri = sqlite_uri(tmp_path / "runs.db")
    log_sweep(write_sweep(tmp_path, [make_record()]), tmp_path, uri, "e")
    assert migration.is_ours(client_for(uri))
    other_work(client_for(uri))
    assert not migration.is_ours(client_for(uri))


def test_one_of_a_newer_mlflow_is_left_alone_with_advice(tmp_path):
    path = tmp_path / "runs.db"
    connect(sqlite_uri(path))
    sql(path, "UPDATE alembic_version SET version_num = 'of_the_future'")
    before = path.read_bytes()
    with pytest.raises(TrackingError, match="pip install --upgrade mlflow"):
        connect(sqlite_uri(path))
    assert path.read_bytes() == before


def test_another_programs_database_gets_no_tables(tmp_path):
    path = tmp_path / "notes.db"
    sql(path, "CREATE TABLE notes (text)")
    before = path.read_bytes()
    with pytest.raises(TrackingError, match=r"notes\.db is unchanged"):
        connect(sqlite_uri(path))
    assert path.read_bytes() == before


def test_a_refused_sweep_leaves_no_database(tmp_path):
    ran = pipeline("workload=loss", "strategy=unknown", "devices=1", "size=8", cwd=tmp_path)
    assert (ran.status, list(tmp_path.rglob("*mlflow*"))) == (2, [])
