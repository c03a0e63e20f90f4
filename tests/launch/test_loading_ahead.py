"""Workers that are forks, and views that load between timed calls: neither may change a result or outlast its sweep."""

import os
import signal
import threading

from pipeline import timing_lock
from support.background import Background, assert_nothing_left, assert_one_run_per_point, processes_of
from support.command import sweep, write
from support.faults import GATED, SUM, arrivals, open_gate, write_gated

TELLING = """
import fcntl, os, sys

print("told", "pipeline.worker.warm" in sys.orig_argv, jax.config.jax_default_matmul_precision)

def probing(x):
    with open(os.environ["SHARDSWEEP_SCRATCH"] + "/quiet", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            print("call with the lock free")
        except BlockingIOError:
            print("call with the lock held")
    return total(x)

def crashing(x):
    os.abort()

VARIANTS = {"crashing": {"fn": crashing, "jit": False}, "probing": {"fn": probing, "jit": False}}
"""


def lines_of(log, start):
    return [line.removeprefix(start) for line in log.read_text().splitlines() if line.startswith(start)]


def test_a_fork_serves_only_one_process_under_the_same_variables(cwd):
    write(cwd / "w.py", SUM + TELLING)
    axes = ("devices=2", "processes=1,2", "env.JAX_DEFAULT_MATMUL_PRECISION=null,highest")
    unwanted = "exclude=[{processes:2,env.JAX_DEFAULT_MATMUL_PRECISION:highest}]"
    ran = sweep("workload=w.py", "strategy=jit", "size=8", *axes, unwanted, cwd=cwd)
    told = {}
    for point in ran.points(status="ok"):
        (log,) = ran.folder.glob(f"jobs/*/*/{point['environment']['job']}_0_log.out")
        told[point["processes"], any(point["env"].values())] = lines_of(log, "told ")
    assert told == {(1, False): ["True None"], (1, True): ["False highest"], (2, False): ["False None"]}
    assert_nothing_left(cwd)


def test_a_forks_crash_fails_its_point_and_timed_calls_hold_the_lock(cwd):
    write(cwd / "w.py", SUM + TELLING)
    ran = sweep("workload=w.py", "strategy=crashing,probing", "devices=1", "size=8", cwd=cwd)
    assert "SIGABRT" in ran.point(strategy="crashing", status="failed")["reason"]
    timed = len(ran.point(strategy="probing", status="ok")["time"]["samples_s"])
    (log,) = ran.folder.glob("jobs/*/*/*_0_log.out")
    assert lines_of(log, "call with the lock ")[-timed:] == ["held"] * timed


def test_a_sweep_survives_the_loss_of_what_it_loaded_ahead(cwd):
    write_gated(cwd)
    with Background.sweep(*GATED, "devices=1,2", "tracking.uri=sqlite:///runs.db", cwd=cwd) as running:
        running.until(lambda: arrivals(running.folder), "the first point")
        children = [process for process in processes_of(cwd) if process.ppid() == running.process.pid]
        ahead = [p for p in children if {"pipeline.worker.warm", "pipeline.sweep.helper"} & set(p.cmdline())]
        assert len(ahead) == 2
        for process in ahead:
            os.kill(process.pid, signal.SIGKILL)
        open_gate(cwd)
        ran = running.finish()
    assert ran.status == 0, ran
    assert [point["status"] for point in ran.points()] == ["ok"] * 4
    assert_one_run_per_point(ran, cwd / "runs.db")
    assert_nothing_left(cwd)


def test_timed_calls_and_loading_exclude_each_other(monkeypatch):
    monkeypatch.setenv(timing_lock.SCRATCH_VARIABLE, timing_lock.scratch().name)
    timing, may_end = threading.Event(), threading.Event()

    def time_calls():
        with timing_lock.quiet():
            timing.set()
            may_end.wait()

    job = threading.Thread(target=time_calls, daemon=True)
    with timing_lock.try_acquire():
        job.start()
        assert not timing.wait(0.2)
    assert timing.wait(10)
    assert timing_lock.try_acquire() is None
    may_end.set()
    job.join()
    with timing_lock.try_acquire() as again:
        assert not again.closed
