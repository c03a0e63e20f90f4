"""Whether a process's host memory follows its shard of an input made with JAX: python benchmarks/memory.py

The same 2 GiB input is run in 4 processes, and a tiny one for what a process needs anyway. Rank 0 also computes the
reference, which needs the whole array. Linux only.
"""

import sys
import tempfile
from pathlib import Path

from harness import PIPELINE, peak_memory, points_in, ratio, report

from pipeline.wording import format_bytes

WORKLOAD = """
import jax

def make_inputs(size):
    return (jax.random.uniform(jax.random.key(0), (size, 256)),)

def fn(rows):
    return rows.max(axis=0)
"""
ROWS = 2**21
RANK_POSITION = -3  # in a worker's command line


def peaks_by_rank(rows):
    grid = ["workload=rows.py", "strategy=jit", "devices=4", "processes=4", f"size={rows}"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows.py").write_text(WORKLOAD)
        peaks = peak_memory([*PIPELINE, *grid, "timing.samples=3", "tracking.uri=none", "out=out"], scratch)
        (point,) = points_in(Path(scratch, "out"))
    if point["status"] != "ok":
        sys.exit(point["reason"])
    return {int(command[RANK_POSITION]): peak for command, peak in peaks.items() if "pipeline.worker" in command}


if __name__ == "__main__":
    idle, full = peaks_by_rank(1024), peaks_by_rank(ROWS)
    whole = ROWS * 256 * 4
    print(f"rank 0, with the reference, grew by {format_bytes(full[0] - idle[0])}")
    growth = max(full[rank] - idle[rank] for rank in (1, 2, 3))
    sys.exit(report([ratio("growth of the other ranks / the whole array", growth, whole, "<", 0.5, format_bytes)]))
