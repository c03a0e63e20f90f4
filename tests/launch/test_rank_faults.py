"""One batch of two ranks, in which rank 1 goes wrong in a new way at each point; here and over two SLURM nodes."""

import pytest

from support.background import assert_nothing_left, assert_one_run_per_point, job_ids
from support.command import sweep, write
from support.faults import SUM
from support.slurm import ON_SLURM

FAULTS = """
import ctypes, os, pathlib, signal, subprocess, sys, time
import numpy as np

HERE = pathlib.Path(__file__).parent

def raises():
    raise ValueError("bad luck")

def killed():
    os.kill(os.getpid(), signal.SIGKILL)

def segfaults():
    ctypes.string_at(0)

def out_of_memory():
    np.empty(2**60, np.uint8)

def loses_shepherd():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)

def hangs():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", str(HERE)])
    ctypes.PyDLL(None).sleep(600)  # holds the GIL

def on_rank_one(fault):
    def variant(x):
        if jax.process_index() == 1:
            (HERE / fault.__name__).touch()
            fault()
        return total(x)
    return {"fn": variant, "jit": False}

def skips_collective(x):
    return jnp.zeros(()) if jax.process_index() == 1 else total(x)

def fails_on_device(x):
    jax.block_until_ready(jax.jit(lambda: jnp.zeros(2**55))())  # beyond any address space

FAULTS = raises, killed, segfaults, out_of_memory, loses_shepherd, hangs
VARIANTS = {fault.__name__: on_rank_one(fault) for fault in FAULTS}
VARIANTS |= {fault.__name__: {"fn": fault, "jit": False} for fault in (skips_collective, fails_on_device)}
"""
# Smaller sizes run first, so a good point comes before the faults and another after them.
SWEEP = """
workload: faulty.py
devices: 2
processes: 2
grids:
  - {strategy: jit, size: [8, 64]}
  - {strategy: [raises, killed, segfaults, out_of_memory, loses_shepherd, fails_on_device], size: 16}
  - {strategy: [hangs, skips_collective], size: 32, timeout_s: 5}
"""


@pytest.fixture(scope="module")
def ran(where, shared_path):
    cwd = shared_path / ("slurm" if where else "local")
    write(cwd / "faulty.py", SUM + FAULTS)
    write(cwd / "faults.yaml", SWEEP)
    settings = (*ON_SLURM, "cluster.gpus_per_node=1") if where else ()
    database = f"tracking.uri=sqlite:///{shared_path}/runs.db"
    return sweep("+sweep=faults.yaml", database, *settings, cwd=cwd, env=where and where.env)


def line_of(text):
    return next(number for number, line in enumerate((SUM + FAULTS).lstrip().splitlines(), 1) if text in line)


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        ("raises", f"raised ValueError at faulty.py:{line_of('bad luck')} while calling: bad luck"),
        ("killed", "was killed by SIGKILL while calling"),
        ("segfaults", "was killed by SIGSEGV while calling"),
        ("out_of_memory", "MemoryError"),
        ("loses_shepherd", "was killed while calling, and its job with it"),
    ],
)
def test_a_dead_rank_fails_its_point_within_seconds(ran, strategy, words):
    point = ran.point(strategy=strategy)
    assert point["status"] == "failed"
    assert point["reason"].startswith("Rank 1 ")
    assert words in point["reason"]
    assert point["reason"] in ran.stdout
    assert point["failure"]["rank"] == 1
    assert "rank 1 of 2" in (ran.folder / point["failure"]["log"]).read_text()
    assert point["failure"]["log"] in ran.stdout
    happened, recorded = ran.folder.parent / strategy, ran.folder / "points" / f"{point['id']}.json"
    assert recorded.stat().st_mtime - happened.stat().st_mtime < 30  # left alone, JAX takes 100 s and more


def test_a_failure_shows_its_own_stack_and_no_earlier_points(ran):
    assert f"line {line_of('string_at')}, in segfaults" in ran.point(strategy="segfaults")["failure"]["traceback"]
    for strategy in ("killed", "loses_shepherd"):
        assert "Traceback" not in (ran.point(strategy=strategy)["failure"]["traceback"] or "")


def test_a_hang_ends_at_the_timeout_and_is_located(ran):
    point = ran.point(strategy="hangs")
    assert point["status"] == "failed"
    assert "timeout_s=5" in point["reason"]
    assert f"rank 1 was still calling at faulty.py:{line_of('holds the GIL')}" in point["reason"]


def test_a_skipped_collective_ends_at_the_timeout(ran):
    point = ran.point(strategy="skips_collective")
    assert point["status"] == "failed"
    assert "timeout_s=5: rank 0 was still calling" in point["reason"]
    assert "rank 1 had finished that step" in point["reason"]


def test_a_program_that_fails_on_its_device_gets_the_rest_new_processes(ran):
    assert "JaxRuntimeError" in ran.point(strategy="fails_on_device")["reason"]
    assert len(list(ran.folder.glob("jobs/*/*/launch-*/fresh-start.json"))) == 1


def test_the_rest_of_the_batch_runs(ran):
    assert [point["status"] for point in ran.points(strategy="jit")] == ["ok", "ok"]
    assert ran.status == 1


def test_only_the_loss_of_a_shepherd_costs_a_new_job(ran):
    assert len(job_ids(ran.folder, "d2-p2")) == 2


def test_nothing_is_left_behind(ran, where):
    assert_nothing_left(ran.folder.parent, where)


def test_mlflow_has_one_run_per_point(ran, shared_path):
    assert_one_run_per_point(ran, shared_path / "runs.db")
