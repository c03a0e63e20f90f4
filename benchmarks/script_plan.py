"""Planning MaxText's Llama2-7B for 64 H100s, with the report and MLflow, against three steps of its own tiny model.

    python benchmarks/script_plan.py

It installs MaxText as `make scripts` does. Linux only.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import ENVIRONMENT, PIPELINE, Figure, points_in, ratio, report, wall_s

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from public.libraries import LARGE, MAXTEXT, maxtext_command, python_of

PR_SET_CHILD_SUBREAPER = 36


def children_cpu_s():
    """Once all have ended, also those that their parents left behind."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return os.times().children_user + os.times().children_system


def peak_bytes(command, cwd):
    """Of all its processes together, with shared pages counted once."""
    peak = 0
    with subprocess.Popen(command, cwd=cwd, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as running:
        while running.poll() is None:
            with contextlib.suppress(psutil.Error):  # one ended meanwhile
                peak = max(peak, sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)))
            time.sleep(0.2)
    return peak


def figures():
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    python = python_of("maxtext")
    with tempfile.TemporaryDirectory() as scratch:
        tiny = maxtext_command(scratch, MAXTEXT.replace("steps=20", "steps=3"))
        large = maxtext_command(scratch, LARGE + "model_name=llama2-7b")
        start = children_cpu_s()
        wall_s(["env", "JAX_NUM_CPU_DEVICES=4", python, *tiny], scratch)
        between = children_cpu_s()
        peak = peak_bytes([*PIPELINE, "plan", "target=h100", "devices=64", "out=out", "--", python, *large], scratch)
        end = children_cpu_s()
        if points_in(Path(scratch, "out"))[0]["status"] != "planned":
            sys.exit("Llama2-7B was not planned")
    yield ratio("CPU time: the plan / its own tiny run", end - between, between - start, "<", 1.5)
    yield Figure("GB at the peak, in all its processes", peak / 1e9, "<", 2)


if __name__ == "__main__":
    sys.exit(report(figures()))
