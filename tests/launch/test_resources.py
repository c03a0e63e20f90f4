"""When MLflow, the disk or memory lets a sweep down."""

import shutil
import socket
import subprocess
import sys
import time

import pytest

from support.background import assert_nothing_left, assert_one_run_per_point, records_on_disk
from support.command import BRIEF, Ran, pipeline, sweep, write
from support.faults import SUM
from support.slurm import ON_SLURM, SCRIPTS, UNSHARE, require_namespaces, require_slurm

TINY = ("workload=tiny.py", "strategy=jit", "devices=1")

FILLS_THE_DISK = """
import contextlib, pathlib

def filling(x):
    if x.size == 16 and not pathlib.Path("filled").exists():
        pathlib.Path("filled").touch()
        with contextlib.suppress(OSError):
            pathlib.Path("disk/ballast").write_bytes(bytes(2**23))
    return total(x)

VARIANTS = {"filling": {"fn": filling, "jit": False}}
"""
# Started inside the test's namespace, so that its nodes see the small disk.
OWN_CLUSTER = f"""
cluster=$(mktemp -d /tmp/slurm-XXXXXX)
trap '"{SCRIPTS}/cluster.sh" down $cluster; rm -r $cluster' EXIT
eval "$(OWNER=$$ NODES=1 "{SCRIPTS}/cluster.sh" up $cluster)"
"""
# No memory is really filled: the control group is a set of plain files, in a mount namespace of the test's own.
HOARDS = """
import pathlib, time

def hoarding(x):
    pathlib.Path("/sys/fs/cgroup/memory.stat").write_text(f"anon {2**30 - 2**20}")
    time.sleep(600)

VARIANTS = {"hoarding": {"fn": hoarding, "jit": False}}
"""


def with_own_mounts(script, cwd):
    """In the script, `pipeline` is our command."""
    require_namespaces()
    script = f'pipeline() {{ "$0" -m pipeline "$@"; }}\n{script}'
    ran = subprocess.run([*UNSHARE, "bash", "-c", script, sys.executable], cwd=cwd, capture_output=True, text=True)
    return Ran(ran.returncode, ran.stdout, ran.stderr, cwd / "out")


@pytest.fixture(scope="module")
def untracked(shared_path):
    """A finished sweep whose MLflow server accepted the connection and never answered."""
    write(shared_path / "tiny.py", SUM)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        ran = sweep(*TINY, "size=8,16", f"tracking.uri={uri}", cwd=shared_path)
    return ran, time.time() - max(path.stat().st_mtime for path in ran.folder.glob("points/*.json"))


@pytest.fixture
def finished(untracked, cwd):
    return Ran(0, "", "", shutil.copytree(untracked[0].folder, cwd / "out"))


def test_a_silent_mlflow_is_given_up(untracked):
    ran, seconds_after_last_point = untracked
    assert ran.status == 3, ran
    assert "gave no answer" in ran.stdout
    assert "python -m pipeline collect out" in ran.stdout
    assert seconds_after_last_point < 30  # promised are 15, on a machine with nothing else to do


def test_after_a_refusal_collect_logs_it_all(finished, cwd):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused = pipeline("collect", "out", f"tracking.uri=http://127.0.0.1:{closed.getsockname()[1]}", cwd=cwd)
    assert refused.status == 3
    assert "Connection refused" in refused.stdout
    assert pipeline("collect", "out", "tracking.uri=sqlite:///runs.db", cwd=cwd).status == 0
    assert_one_run_per_point(finished, cwd / "runs.db")


def test_a_folder_that_holds_a_sweep_is_refused(finished, cwd):
    def contents():
        return {path: path.read_bytes() for path in finished.folder.rglob("*") if path.is_file()}

    before = contents()
    ran = sweep("workload=loss", cwd=cwd)
    assert ran.status == 2
    assert "already holds a sweep" in ran.stderr
    assert contents() == before


def test_half_written_files_cost_only_their_own_points(finished, cwd):
    damaged, whole = sorted(finished.folder.glob("points/*.json"))
    for path in (damaged, finished.folder / "results.json", *finished.folder.glob("jobs/*/1/job.json")):
        path.write_bytes(path.read_bytes()[:40])
    kept = records_on_disk(finished.folder)[whole.name]
    status = pipeline("status", "out", cwd=cwd)
    assert status.status == 4, status
    assert f"points/{damaged.name} is damaged; it counts as pending" in status.stdout
    assert pipeline("resume", "out", "tracking.uri=none", cwd=cwd).status == 0
    assert records_on_disk(finished.folder)[whole.name] == kept


@pytest.mark.parametrize("on_slurm", [False, True])
def test_a_full_disk_is_named_and_earlier_results_still_open(cwd, on_slurm):
    if on_slurm:
        require_slurm()
    write(cwd / "tiny.py", SUM + FILLS_THE_DISK)
    settings = " ".join(BRIEF + ON_SLURM * on_slurm)
    ran = with_own_mounts(
        f"""
        mkdir disk && mount -t tmpfs -o size=4m disk disk || exit
        {OWN_CLUSTER if on_slurm else ""}
        pipeline workload=tiny.py strategy=filling devices=1 size=8,16 {settings} out=disk/out >run.txt 2>&1
        echo $?
        pipeline status disk/out >status.txt 2>&1
        echo $?
        rm disk/ballast
        pipeline resume disk/out >resume.txt 2>&1
        echo $?
        """,
        cwd,
    )
    run, status = (cwd / "run.txt").read_text(), (cwd / "status.txt").read_text()
    assert ran.stdout.split() == ["4", "4", "0"], (ran, run, status)
    assert "No space left on device" in run
    assert "Traceback" not in run + status
    assert "1 ok and 1 pending" in status
    assert_nothing_left(cwd)


def test_a_point_that_cannot_fit_fails_with_its_numbers_before_it_is_made(cwd):
    write(cwd / "tiny.py", SUM)
    ran = with_own_mounts(
        f"""
        mount -t tmpfs groups /sys/fs/cgroup || exit
        echo {2**28} >/sys/fs/cgroup/memory.max
        echo anon 0 >/sys/fs/cgroup/memory.stat
        pipeline {" ".join(TINY)} size=8,2**27 {" ".join(BRIEF)} out=out
        """,
        cwd,
    )
    assert ran.status == 1, ran
    assert ran.point(size=8)["status"] == "ok"
    point = ran.point(size=2**27)
    assert point["failure"]["stage"] == "fitting"
    assert point["memory"]["per_device_bytes"] >= 2**29 > 2**28 > point["memory"]["limit_bytes"]
    assert "MiB" in point["reason"]


def test_a_rank_that_uses_up_the_memory_is_ended(cwd):
    write(cwd / "tiny.py", SUM + HOARDS)
    ran = with_own_mounts(
        f"""
        mount -t tmpfs groups /sys/fs/cgroup || exit
        echo {2**30} >/sys/fs/cgroup/memory.max
        echo anon 0 >/sys/fs/cgroup/memory.stat
        pipeline workload=tiny.py strategy=hoarding devices=1 size=8 {" ".join(BRIEF)} out=out
        """,
        cwd,
    )
    assert ran.status == 1, ran
    assert "Rank 0 ran out of memory, holding" in ran.point()["reason"]
    assert "with 1 MiB left" in ran.point()["reason"]
    assert_nothing_left(cwd)
