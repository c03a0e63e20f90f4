"""What SLURM and its users do to running jobs. Each batch of one sweep meets a fate of its own."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest

from support.background import (
    Background,
    assert_nothing_left,
    assert_one_run_per_point,
    job_ids,
    records_on_disk,
    until,
)
from support.command import pipeline, sweep, write
from support.faults import GATED, arrivals, open_gate, write_gated
from support.slurm import ON_SLURM

# Names of empty flag sets make batches. Those of four devices have a node to themselves.
FATES = """
processes: per_node
grids:
  - {devices: 1, xla_flags: {requeued: "", cancelled: "", timed_out: ""}}
  - {devices: 4, xla_flags: {preempted: ""}}
  - {devices: 8, xla_flags: {node_lost: ""}}
"""
BATCHES = {
    "timed_out": "d1-p1-timed_out",
    "requeued": "d1-p1-requeued",
    "cancelled": "d1-p1-cancelled",
    "preempted": "d4-p1-preempted",
    "node_lost": "d8-p2-node_lost",
}


def use_up_time(cluster, job):
    cluster("scontrol", "update", f"JobId={job}", "TimeLimit=0:01", "EndTime=now+1")


def preempt(cluster, job):
    node = cluster.field(job, "N")
    cluster("sbatch", "-p", "urgent", "-w", node, "--gpus-per-node=4", "--output=/dev/null", "--wrap=true")


def lose_a_node(cluster, job):
    node = cluster("scontrol", "show", "hostnames", cluster.field(job, "N")).split()[-1]
    cluster("scontrol", "update", f"JobId={job}", "Requeue=0")
    cluster("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    until(lambda: cluster.field(job, "T") == "NODE_FAIL", "the job's end")
    cluster("scontrol", "update", f"NodeName={node}", "State=IDLE")


@pytest.fixture(scope="module")
def story(cluster, shared_path):
    """A detached sweep runs beside the watched one, since SLURM looks at time limits only twice a minute."""
    cwd, env = shared_path, cluster.env
    write_gated(cwd)
    write(cwd / "fates.yaml", FATES)
    capped = ("devices=1,2", "processes=1", "cluster.max_jobs=1", "detach=true")
    detached = sweep(*GATED, *ON_SLURM, *capped, cwd=cwd, out="detached", env=env)
    database = f"tracking.uri=sqlite:///{cwd}/runs.db"
    with Background.sweep("+sweep=fates.yaml", *GATED, *ON_SLURM, database, cwd=cwd, env=env) as watched:
        watched.until(lambda: arrivals(detached.folder), "the detached job's first point")
        use_up_time(cluster, job_ids(detached.folder, "d2-p1")[0])
        fates = {
            "timed_out": use_up_time,
            "requeued": lambda cluster, job: cluster("scontrol", "requeue", job),
            "cancelled": lambda cluster, job: cluster("scancel", job),
            "preempted": preempt,
            "node_lost": lose_a_node,
        }
        for name, strike in fates.items():
            watched.until(lambda name=name: arrivals(watched.folder, BATCHES[name]), f"the first point of {name}")
            strike(cluster, job_ids(watched.folder, BATCHES[name])[0])
        finished_before = records_on_disk(watched.folder)
        watched.until(lambda: watched.output.count("get a new job") == 3, "three new jobs")
        until(lambda: cluster.field(job_ids(detached.folder, "d2-p1")[0], "T") == "TIMEOUT", "the time limit")
        open_gate(cwd)
        ran = watched.finish()
    assert_nothing_left(cwd, cluster)
    return SimpleNamespace(ran=ran, finished_before=finished_before, detached=detached)


@pytest.mark.parametrize(
    ("fate", "words"),
    [("timed_out", "reached its time limit"), ("preempted", "was preempted"), ("node_lost", "lost a node")],
)
def test_unfinished_points_continue_in_a_new_job(story, fate, words):
    first, second = job_ids(story.ran.folder, BATCHES[fate])
    points = story.ran.points(xla_flags=fate)
    assert [(p["status"], p["environment"]["job"]) for p in points] == [("ok", first), ("ok", second)]
    (line,) = [line for line in story.ran.stdout.splitlines() if line.startswith(f"Job {first} ")]
    assert words in line
    assert f"(retry 1 of 3). Log: out/jobs/{BATCHES[fate]}/1/{first}_0_log.out" in line


def test_a_requeued_job_goes_on_where_it_was(story):
    (job,) = job_ids(story.ran.folder, BATCHES["requeued"])
    assert [point["status"] for point in story.ran.points(xla_flags="requeued")] == ["ok", "ok"]
    assert f"job {job} PENDING (BeginTime), 1 of 2 points done" in story.ran.stdout


def test_after_scancel_points_stay_pending_until_resume(story, cluster, shared_path):
    ran = story.ran
    assert ran.status == 4, ran
    assert [point["status"] for point in ran.points(xla_flags="cancelled")] == ["ok", "pending"]
    assert "was cancelled. Its unfinished points stay pending." in ran.stdout
    assert_one_run_per_point(ran, shared_path / "runs.db")

    resumed = pipeline("resume", "out", cwd=shared_path, env=cluster.env)
    assert resumed.status == 0, resumed
    assert len(story.finished_before) == len(BATCHES)
    assert story.finished_before.items() <= records_on_disk(ran.folder).items()
    assert_one_run_per_point(ran, shared_path / "runs.db")


def test_the_end_of_a_job_that_slurm_has_forgotten_is_read_from_its_log(story, cluster, shared_path):
    copy = shutil.copytree(story.detached.folder, shared_path / "forgotten")
    manifest = json.loads((copy / "sweep.json").read_text())
    manifest["sweep"]["id"] += "-another"  # jobs are found by a name that holds it
    (copy / "sweep.json").write_text(json.dumps(manifest))
    (job,) = job_ids(copy, "d2-p1")
    assert f"job {job} TIMEOUT, 1 of 2 points done" in pipeline("status", copy, cwd=shared_path, env=cluster.env).stdout


def test_a_detached_sweep_says_what_needs_resume(story, cluster, shared_path):
    detached = story.detached
    assert detached.status == 0, detached
    assert "no place for 1 batch" in detached.stdout
    assert "what a time limit cuts off waits for `resume`" in detached.stdout

    status = pipeline("status", "detached", cwd=shared_path, env=cluster.env)
    assert status.status == 4, status
    assert "reached its time limit (TIMEOUT). Its unfinished points are pending." in status.stdout
    assert "d1-p1: not submitted" in status.stdout
    assert "No job is running or queued for 3 pending points." in status.stdout
    assert cluster.queue() == []

    resumed = pipeline("resume", "detached", cwd=shared_path, env=cluster.env)
    assert resumed.status == 0, resumed
    assert [point["status"] for point in detached.points()] == ["ok"] * 4


def test_retries_are_bounded(slurm, cwd):
    write_gated(cwd)
    settings = ("devices=4", "processes=1", "xla_flags={preempted:'',requeued:''}", "cluster.max_retries=0")
    with Background.sweep(*GATED, *ON_SLURM, *settings, cwd=cwd, env=slurm.env) as running:
        running.until(lambda: arrivals(running.folder, "*requeued"), "the first point")
        slurm("scontrol", "requeue", *job_ids(running.folder, "*requeued"))
        running.until(lambda: arrivals(running.folder, "*preempted"), "the first point")
        preempt(slurm, *job_ids(running.folder, "*preempted"))
        ran = running.finish()
    assert ran.status == 4, ran
    assert "stay pending, since cluster.max_retries=0 is used up" in ran.stdout
    assert "was requeued 1 time, and cluster.max_retries is 0" in ran.stdout
    assert len(job_ids(ran.folder, "*")) == 2
    assert_nothing_left(cwd, slurm)


def test_ctrl_c_leaves_jobs_to_cancel_or_resume_and_an_edit_meanwhile_is_kept_out(slurm, cwd):
    workload = write_gated(cwd)
    open_gate(cwd)
    settings = ("devices=1,2", "processes=1", "+cluster.sbatch.hold=true")
    with Background.sweep(*GATED, *ON_SLURM, *settings, cwd=cwd, env=slurm.env) as running:
        running.until(lambda: running.output.count("PENDING (JobHeld") == 2, "both jobs were queued")
        os.killpg(running.process.pid, signal.SIGINT)
        ran = running.finish()
    assert ran.status == 4, ran
    farewell = ran.stdout.partition("Interrupted")[2]
    assert farewell.count("PENDING (JobHeld") == len(slurm.queue()) == 2
    assert "python -m pipeline cancel out" in farewell
    assert "python -m pipeline resume out" in farewell

    workload.write_text(workload.read_text().replace("return total(x)", "return total(x) + 1"))
    with Background("resume", "out", cwd=cwd, env=slurm.env) as resumed:
        slurm("scontrol", "release", *job_ids(ran.folder, "d1-p1"))
        resumed.until(lambda: "COMPLETED" in resumed.output, "the released job's end")
        cancelled = pipeline("cancel", "out", cwd=cwd, env=slurm.env)
        assert resumed.finish().status == cancelled.status == 4
    assert "CANCELLED, 0 of 2 points done" in cancelled.stdout
    assert [(p["devices"], p["status"]) for p in ran.points() if p["status"] != "pending"] == [(1, "ok")] * 2
    assert "gated.py changed after the sweep began" in cancelled.stdout
    assert len(job_ids(ran.folder, "*")) == 2
    assert_nothing_left(cwd, slurm)
