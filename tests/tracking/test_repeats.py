"""Whatever happened before, logging a sweep ends as logging it for the first time would."""

import contextlib
import itertools
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from tracking.sweeps import (
    assert_one_run_per_point,
    client_for,
    contents,
    runs_of,
    scaling_points,
    write_sweep,
)

from pipeline.tracking import Logged, TrackingError, absolute_uri, liveness, log_sweep, store
from pipeline.tracking.links import sweep_route
from pipeline.tracking.uris import sqlite_path
from support.command import pipeline
from support.records import make_finding, make_record

WITH_DELETED = 3


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(writes, monkeypatch):
    requests = itertools.count()

    def dying(call, uri):
        is_write = hasattr(call, "func") and not call.func.__name__.startswith(("get", "search"))
        if is_write and next(requests) == writes:
            raise Killed
        return call()

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(store, "patiently", dying)
        yield


def test_a_repeat_from_a_copied_folder_writes_nothing(uri, experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PAGE", 2)
    results = write_sweep(tmp_path / "a", scaling_points())
    first = log_sweep(results, tmp_path / "a", uri, experiment)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    before = sqlite_path(uri).read_bytes()

    assert first.runs_written == 5
    assert log_sweep(results, tmp_path / "b", uri, experiment) == Logged(first.parent_run_id, first.experiment_id, 0)
    assert sqlite_path(uri).read_bytes() == before


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"status": "pending"}, {}),
        ({"status": "failed", "memory": {"peak_bytes": 9}, "findings": [make_finding()]}, {}),
        ({"status": "wrong", "seconds": 1}, {}),
        ({"nodes": 2}, {}),
        ({}, {"status": "pending"}),
    ],
)
def test_a_changed_point_leaves_nothing_stale(uri, log, tmp_path, experiment, before, after):
    log(write_sweep(tmp_path, [make_record(devices=1), make_record(**before)]))
    results = write_sweep(tmp_path, [make_record(devices=1), make_record(**after)])
    logged = log(results)
    assert contents(uri, logged) == contents(uri, log_sweep(results, tmp_path, uri, f"{experiment}-fresh"))
    assert len(runs_of(uri, logged, "point", WITH_DELETED)) == 2


def test_a_pending_point_keeps_its_run_and_the_users_tags(uri, log, tmp_path):
    (pending,) = runs_of(uri, log(write_sweep(tmp_path, [make_record(status="pending")])), "point")
    client_for(uri).set_tag(pending.info.run_id, "mine", "keep")
    (done,) = runs_of(uri, log(write_sweep(tmp_path, [make_record()])), "point")
    assert (done.info.run_id, done.data.tags["mine"]) == (pending.info.run_id, "keep")


def test_a_point_that_only_gains_metrics_keeps_its_run(uri, log, tmp_path):
    (before,) = runs_of(uri, log(write_sweep(tmp_path, [make_record()])), "point")
    (after,) = runs_of(uri, log(write_sweep(tmp_path, [make_record(memory={"peak_bytes": 9})])), "point")
    assert (after.info.run_id, after.data.metrics["peak_bytes"]) == (before.info.run_id, 9)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_kill_before_any_write_is_made_good(uri, experiment, tmp_path, monkeypatch, resumed):
    # Resuming changes the first point's run in place, and replaces the second's.
    earlier = [make_record(status="failed"), make_record(strategy="pmap", status="wrong")]
    final = [make_record(), make_record(strategy="pmap")] if resumed else [make_record()]
    expected = contents(uri, log_sweep(write_sweep(tmp_path, final), tmp_path, uri, experiment))

    for allowed in itertools.count():
        name = f"{experiment}-{allowed}"
        if resumed:
            log_sweep(write_sweep(tmp_path, earlier), tmp_path, uri, name)
        results = write_sweep(tmp_path, final)

        with killed_after(allowed, monkeypatch):
            log_sweep(results, tmp_path, uri, name)
            break
        assert contents(uri, log_sweep(results, tmp_path, uri, name)) == expected, allowed
    assert allowed > 5


@pytest.mark.parametrize("lost", ["point", "sweep", "curve", "experiment", "artifacts"])
def test_what_was_deleted_is_logged_again(uri, log, tmp_path, lost):
    log(write_sweep(tmp_path, [make_record(seconds=7)]))  # leaves a replaced run behind
    results = write_sweep(tmp_path, scaling_points())
    logged = log(results)
    expected = contents(uri, logged)
    if lost == "experiment":
        client_for(uri).delete_experiment(logged.experiment_id)
    elif lost == "artifacts":
        shutil.rmtree(sqlite_path(uri).with_name("mlflow-artifacts") / runs_of(uri, logged, "point")[0].info.run_id)
    else:
        client_for(uri).delete_run(runs_of(uri, logged, lost)[0].info.run_id)
    assert contents(uri, log(results)) == expected


def test_a_database_can_be_deleted_and_have_any_path(tmp_path):
    """As a command, since MLflow keeps a deleted file open for the life of a process."""
    home = tmp_path / "é 100%41? #a"
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", home / "sweep")
    for _ in range(2):
        (home / "runs.db").unlink(missing_ok=True)
        assert "MLflow:" in pipeline("collect", "sweep", "tracking.uri=sqlite:///runs.db", cwd=home).stdout
    results = json.loads((home / "sweep/results.json").read_text())
    uri = absolute_uri("sqlite:///runs.db", home)
    logged = log_sweep(results, home / "sweep", uri, results["sweep"]["config"]["tracking"]["experiment"])
    assert logged.runs_written == 0
    assert {path.name for path in home.iterdir()} - {".runs.db.lock"} == {"sweep", "runs.db", "runs-artifacts"}


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_database_keeps_its_runs_whole_even_through_kills(tmp_path, monkeypatch, move):
    results = write_sweep(tmp_path, scaling_points())
    before, after = (absolute_uri(None, tmp_path / name) for name in ("before", "after"))
    logged = log_sweep(results, tmp_path, before, "e")
    client_for(before).set_tag(runs_of(before, logged, "point")[0].info.run_id, "mine", "keep")
    expected = contents(before, logged)
    theirs = client_for(before).create_run(logged.experiment_id).info.run_id
    move(tmp_path / "before", tmp_path / "after")

    for allowed in itertools.count():
        with killed_after(allowed, monkeypatch):
            sweep_route(after, "e", None)
            break
    experiment_id = client_for(after).get_experiment_by_name("e").experiment_id
    (parent,) = client_for(after).search_runs([experiment_id], "tags.kind = 'sweep'")
    assert contents(after, Logged(parent.info.run_id, experiment_id, 0)) == expected
    assert parent.info.artifact_uri.startswith((tmp_path / "after").as_uri())
    assert [run.info.run_id for run in runs_of(after, logged)] == [theirs]
    assert_one_run_per_point(after, log_sweep(results, tmp_path, after, "e"), results)
    assert (tmp_path / "before").exists() == (move is shutil.copytree)


def test_four_processes_share_a_fresh_database_quietly(tmp_path):
    # Two log copies of one sweep, and a fifth process is killed while it writes.
    sweeps = [write_sweep(tmp_path / name, scaling_points(), id=name[0]) for name in ("a", "a copy", "b", "c")]
    uri = absolute_uri(None, tmp_path)
    command = [sys.executable, str(Path(__file__).with_name("crowd.py")), uri, "a", "a copy", "b", "c"]
    crowd = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert (crowd.returncode, crowd.stderr) == (0, "")
    assert json.loads(crowd.stdout) == [-9, 0, 0, 0, 0]
    for name, results in zip(("a", "a copy", "b", "c"), sweeps, strict=True):
        logged = log_sweep(results, tmp_path / name, uri, "shared")
        assert logged.runs_written == 0
        assert_one_run_per_point(uri, logged, results)


def test_a_locked_database_is_given_up_on(uri, log, tmp_path, monkeypatch):
    results = write_sweep(tmp_path, [make_record()])
    log(results)
    monkeypatch.setattr(liveness, "SILENCE_S", 0.5)
    with contextlib.closing(sqlite3.connect(sqlite_path(uri))) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TrackingError, match="stayed locked"):
            log(results)


@pytest.mark.parametrize(("path", "cause"), [("junk", "file is not a database"), ("junk/a.db", "exists|Not a dir")])
def test_an_unusable_database_is_named_and_left_alone(tmp_path, path, cause):
    (tmp_path / "junk").write_text("my notes\n" * 100)
    with pytest.raises(TrackingError, match=f"junk.*({cause})"):
        log_sweep(write_sweep(tmp_path, [make_record()]), tmp_path, absolute_uri(f"sqlite:///{path}", tmp_path), "e")
    assert (tmp_path / "junk").read_text() == "my notes\n" * 100
