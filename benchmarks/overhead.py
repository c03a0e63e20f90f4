"""Our median against a bare block_until_ready loop, for calls of about 0.1, 1 and 30 ms: python benchmarks/overhead.py

On a shared machine one loop differs from the next by more than 10%. So the bare loop runs as a host-driven variant of
the same sweep, in turns with the strategy that it is compared with, and keeps its own clock.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from harness import PIPELINE, Figure, points_in, report, wall_s

from pipeline.resources import JOBS
from pipeline.wording import format_seconds

BARE_LOOP = """
import time

jitted = jax.jit(fn)

def bare(params, data):
    samples = []
    with jax.set_mesh(None):
        jax.block_until_ready(jitted(params, data))
        end = time.perf_counter() + 0.05
        while (start := time.perf_counter()) < end:
            result = jax.block_until_ready(jitted(params, data))
            samples.append(time.perf_counter() - start)
    with open(f"bare-{jax.device_count()}-{len(data['X_a'])}.txt", "a") as log:
        print(sorted(samples)[len(samples) // 2], file=log)
    return result

VARIANTS = {"bare": {"fn": bare, "jit": False}}
"""
GRID = ["workload=loss.py", "strategy=jit,bare", "devices=1,2", "size=10k,50k,1400k", "timing.budget_s=4"]


def figures():
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "loss.py").write_text((JOBS / "loss.py").read_text() + BARE_LOOP)
        wall_s([*PIPELINE, *GRID, "tracking.uri=none", "out=out"], scratch)
        for point in points_in(Path(scratch, "out")):
            if point["strategy"] == "jit":
                log = Path(scratch, f"bare-{point['devices']}-{point['size']}.txt")
                ours, bare = point["time"]["median_s"], statistics.median(map(float, log.read_text().split()))
                name = f"devices={point['devices']} size={point['size']}: difference"
                detail = f"{format_seconds(ours)} against {format_seconds(bare)}"
                yield Figure(name, abs(ours / bare - 1), "<", 0.1, detail)


if __name__ == "__main__":
    sys.exit(report(figures()))
