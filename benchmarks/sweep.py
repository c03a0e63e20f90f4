"""A whole sweep against the conventional set-up in baseline/, which starts one job for each point.

    pip install hydra-submitit-launcher
    python benchmarks/sweep.py

Both start from a fresh MLflow database and measure the same 30 points. Ours runs before and after the baseline.
"""

import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path

from harness import PIPELINE, points_in, ratio, report, wall_s

GRID = ["workload=loss", "strategy=[single,pmap,jit,shard_map]", "devices=[1,2,4]", "size=[1e4,1e5,1e6]"]


def ours():
    with tempfile.TemporaryDirectory() as scratch:
        seconds = wall_s([*PIPELINE, *GRID, "timing.samples=30", "out=out"], scratch)
        if [point["status"] for point in points_in(Path(scratch, "out"))] != ["ok"] * 30:
            sys.exit("the sweep did not give 30 checked points")
        return seconds


def baseline():
    with tempfile.TemporaryDirectory() as scratch:
        return wall_s(
            [sys.executable, Path(__file__).resolve().parent / "baseline/bench.py", "+sweep=strategies"], scratch
        )


if __name__ == "__main__":
    if not importlib.util.find_spec("hydra_plugins"):
        sys.exit("The baseline needs Hydra's launcher: pip install hydra-submitit-launcher")
    before, theirs, after = ours(), baseline(), ours()
    sys.exit(report([ratio("speed-up over the baseline", theirs, statistics.mean([before, after]), ">=", 11)]))
