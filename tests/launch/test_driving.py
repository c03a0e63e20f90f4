"""The submitting process: killed, interrupted, detached, or one of two."""

import os
import re
import shutil
import signal
import socket

import psutil
import pytest

from support.background import (
    Background,
    assert_nothing_left,
    assert_one_run_per_point,
    job_ids,
    processes_of,
    records_on_disk,
    until,
)
from support.command import pipeline, sweep
from support.faults import GATED, arrivals, open_gate, write_gated
from support.slurm import ON_SLURM


def test_after_a_kill_two_resumes_reattach_and_run_nothing_twice(where, cwd):
    write_gated(cwd)
    env, settings = where and where.env, (*ON_SLURM, "cluster.max_jobs=1") if where else ()
    with Background.sweep(*GATED, "devices=1,2", "processes=1", *settings, cwd=cwd, env=env) as killed:
        killed.until(lambda: arrivals(killed.folder), "the first point")
    finished = records_on_disk(killed.folder)

    resume = ("resume", "out", "tracking.uri=sqlite:///runs.db")
    with (
        Background(*resume, cwd=cwd, env=env, folder=killed.folder) as one,
        Background(*resume, cwd=cwd, env=env) as two,
    ):
        one.until(lambda: "Another process is driving" in one.output + two.output, "one had the lock")
        open_gate(cwd)
        ran, other = one.finish(), two.finish()
    assert (ran.status, other.status) == (0, 0)
    assert len(finished) == 1
    assert finished.items() <= records_on_disk(ran.folder).items()
    assert len(job_ids(ran.folder, "*")) == 2
    assert_nothing_left(cwd, where)
    assert_one_run_per_point(ran, cwd / "runs.db")


def test_a_kill_in_the_middle_of_a_submission_leaves_no_second_job(slurm, cwd):
    """The job is queued, but neither its id nor its task has been written down."""
    write_gated(cwd)
    open_gate(cwd)
    wrapper = cwd / "bin" / "sbatch"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@"\nkill -KILL $PPID\n')
    wrapper.chmod(0o755)
    killing = slurm.env | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    ran = sweep(*GATED, "devices=1", *ON_SLURM, cwd=cwd, env=killing)
    assert ran.status == -signal.SIGKILL
    assert len(slurm.queue()) == 1

    assert pipeline("resume", "out", cwd=cwd, env=slurm.env).status == 0
    assert_nothing_left(cwd, slurm)


def test_ctrl_c_ends_local_jobs_and_resume_survives_the_loss_of_every_process(cwd):
    write_gated(cwd)
    with Background.sweep(*GATED, "devices=1", cwd=cwd) as running:
        running.until(lambda: arrivals(running.folder), "the first point")
        os.killpg(running.process.pid, signal.SIGINT)
        ran = running.finish()
    assert ran.status == 4, ran
    assert "Nothing is still running" in ran.stdout
    assert "python -m pipeline resume out" in ran.stdout
    assert_nothing_left(cwd)
    finished = records_on_disk(ran.folder)

    with Background("resume", "out", cwd=cwd) as running:
        running.until(lambda: arrivals(ran.folder) == 2, "the second point")
        os.killpg(running.process.pid, signal.SIGKILL)
    assert_nothing_left(cwd)

    open_gate(cwd)
    assert pipeline("resume", "out", cwd=cwd).status == 0
    assert len(finished) == 1
    assert finished.items() <= records_on_disk(ran.folder).items()


def test_a_detached_local_sweep_is_managed_from_a_new_shell_without_jax(cwd):
    def light(verb):
        ran = pipeline(verb, "out", cwd=cwd, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = set(re.findall(r"^import time:.*\| +(\w+)$", ran.stderr, re.MULTILINE))
        assert "pipeline" in imported
        assert not imported & {"jax", "jaxlib", *(["mlflow"] if verb == "status" else [])}
        return ran

    write_gated(cwd)
    ran = sweep(*GATED, "devices=1,2", "detach=true", "tracking.uri=sqlite:///runs.db", cwd=cwd)
    assert ran.status == 0, ran
    until(lambda: arrivals(ran.folder), "the first point")
    status = light("status")
    assert status.status == 4
    assert "RUNNING, 1 of 2 points done" in status.stdout
    assert "Another process is driving this sweep" in status.stdout

    cancelled = light("cancel")
    assert cancelled.status == 4
    assert "CANCELLED, 1 of 2 points done" in cancelled.stdout
    until(lambda: not processes_of(cwd), "the driver's end")
    assert light("collect").status == 4
    assert_one_run_per_point(ran, cwd / "runs.db")

    open_gate(cwd)
    assert pipeline("resume", "out", "detach=true", "tracking.uri=none", cwd=cwd).status == 0
    until(lambda: not processes_of(cwd), "the driver's end")
    assert [point["status"] for point in ran.points()] == ["ok"] * 4


@pytest.fixture
def dead_proxy():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{refusing.getsockname()[1]}"


def test_two_sweeps_share_a_node_and_a_fresh_database_and_listen_on_loopback_only(where, cwd, dead_proxy):
    write_gated(cwd)
    one_node = (*ON_SLURM, "+cluster.sbatch.nodelist=node1") if where else ()
    settings = (*GATED, "devices=2", "processes=2", "tracking.uri=sqlite:///runs.db", *one_node)
    # A site's web proxy must not come between the ranks.
    env = {**(where.env if where else {}), "http_proxy": dead_proxy, "https_proxy": dead_proxy, "no_proxy": ""}
    with (
        Background.sweep(*settings, cwd=cwd, out="one", env=env) as one,
        Background.sweep(*settings, cwd=cwd, out="two", env=env) as two,
    ):
        one.until(lambda: arrivals(one.folder) and arrivals(two.folder), "both first points")
        sockets = [
            c for process in processes_of(cwd) for c in process.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        open_gate(cwd)
        sweeps = one.finish(), two.finish()
    assert len(sockets) >= 2
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
    for ran in sweeps:
        assert ran.status == 0, ran
        assert {point["environment"]["job"] for point in ran.points()} == set(job_ids(ran.folder, "*"))
        assert_one_run_per_point(ran, cwd / "runs.db")
    assert_nothing_left(cwd, where)
