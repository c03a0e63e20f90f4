"""Files that are stale, damaged or enormous, and a holder of the sweep that has died elsewhere."""

import errno
import json
import shutil
import socket
from pathlib import Path

import pytest

from pipeline import drivers, provenance
from pipeline.errors import UsageError
from pipeline.launch import logs
from pipeline.launch.supervisor import Supervisor
from pipeline.results.folder import SweepFolder
from pipeline.sweep import driving, locks
from support.command import pipeline, sweep, write
from support.faults import SUM

SHOUTS = """
def shouting(x):
    raise ValueError("no " * 3_000_000 + "end")

VARIANTS = {"shouting": {"fn": shouting}}
"""
OK = "tiny-jit-d1-p1-n8"


@pytest.fixture(scope="module")
def ran(shared_path):
    write(shared_path / "tiny.py", SUM + SHOUTS)
    return sweep("workload=tiny.py", "strategy=jit,shouting", "devices=1", "size=8", cwd=shared_path)


@pytest.fixture
def folder(ran, tmp_path):
    return SweepFolder(shutil.copytree(ran.folder, tmp_path / "out"))


def test_an_enormous_message_is_cut_everywhere_but_in_the_log(ran):
    failure = ran.point(strategy="shouting")["failure"]
    assert max(len(ran.stdout), len(failure["traceback"])) < 20_000
    assert "no " * 3_000_000 + "end" in (ran.folder / failure["log"]).read_text()


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record.update(status="fine"),
        lambda record: record.update(stauts=record.pop("status")),
        lambda record: record.update(devices="1"),
        lambda record: record.update(workload="another"),
        lambda record: record.update(time=None),
        lambda record: record.update(memory=None),
        lambda record: record["memory"].pop("per_device_bytes"),
        lambda record: record["time"].update(median_s="fast"),
        lambda record: record["inputs"][0].pop("shape"),
    ],
)
def test_a_record_that_is_still_json_is_named_and_its_good_copy_used(folder, damage):
    path = folder.path / "points" / f"{OK}.json"
    record = json.loads(path.read_text())
    damage(record)
    path.write_text(json.dumps(record))
    good = next(point for point in folder.stored_results()["points"] if point["id"] == OK)
    assert (folder.records()[0], list(folder.damaged)) == (good, [OK])


def test_a_manifest_of_the_wrong_shape_is_named(folder):
    content = json.loads((folder.path / "sweep.json").read_text())
    del content["points"][1]["size"]
    (folder.path / "sweep.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match=r"sweep.json.*size.*points\[1\]"):
        folder.records()


def test_stale_handles_do_not_end_the_watch(folder, monkeypatch):
    read, stale = Path.read_bytes, iter(range(7))  # more than one reading outlasts

    def flaky(path):
        if path.parent.name == "points" and next(stale, None) is not None:
            raise OSError(errno.ESTALE, "Stale file handle", str(path))
        return read(path)

    supervisor = Supervisor(folder, print)
    monkeypatch.setattr(Path, "read_bytes", flaky)
    driving.follow(folder, supervisor, print, lambda: None, reopen=False)
    assert [(progress.left, progress.failed) for progress in supervisor.progress] == [(0, 1)]
    assert next(stale, None) is None


def test_the_lease_of_a_holder_that_died_on_another_machine_runs_out(folder, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", 1.5)
    with locks.supervision_lease(folder) as held:
        assert locks.is_driven(folder)
        marker = Path(held.lock_file)
        elsewhere = marker.read_text().replace(socket.gethostname(), "another-host")
    marker.write_text(elsewhere)
    assert locks.is_driven(folder)
    driving.follow(folder, Supervisor(folder, print), print, lambda: None, reopen=False)
    assert not locks.is_driven(folder)


def test_a_report_whose_process_is_killed_is_reported_as_that(folder, tmp_path):
    write(tmp_path / "hook" / "matplotlib.py", "import os\nos.kill(os.getpid(), 9)")
    (folder.path / "results.csv").unlink()
    ran = pipeline("collect", "out", "tracking.uri=off", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "hook")})
    assert (ran.status, "SIGKILL" in ran.stdout, "Make room" in ran.stdout) == (1, True, False), ran
    assert (folder.path / "results.csv").exists()


def test_a_misspelt_xla_flag_launches_nothing(tmp_path):
    write(tmp_path / "tiny.py", SUM)
    ran = sweep("workload=tiny.py", "xla_flags={typo: --xla_cpu_enable_fast_mth=true}", cwd=tmp_path)
    assert (ran.status, ran.folder.exists()) == (2, False)
    assert "xla_cpu_enable_fast_mth" in ran.stderr


@pytest.mark.parametrize("prefix", ["slurmstepd-node1: ", "[2025-11-03T09:15:02.113] "])
def test_a_cancellation_notice_does_not_displace_the_ranks_error(tmp_path, prefix):
    log = write(tmp_path / "log", f"ImportError: no lm\n{prefix}error: *** STEP 7.0 ON node1 CANCELLED ***\n")
    assert logs.last_words(log) == ["ImportError: no lm"]


def test_an_old_driver_is_named_with_what_jax_logged(tmp_path, monkeypatch):
    version = write(tmp_path / "version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19\n")
    monkeypatch.setattr(drivers, "_DRIVER", version)
    monkeypatch.setattr(provenance, "versions", lambda: {"jax-cuda13-plugin": "0.10.2"})
    why = drivers.why_no_gpu("Traceback:\nRuntimeError: cuInit(0) failed\nRuntimeError: Unknown backend cuda")
    assert [words in why for words in ("535.104.05", "cuda12", "cuInit", "Unknown backend")] == [
        True,
        True,
        True,
        False,
    ]
