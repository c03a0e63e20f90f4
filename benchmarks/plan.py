"""A plan for 8, 64 and 1,024 H100s and 2**30 rows, with report and MLflow: python benchmarks/plan.py

Needs the `plan` extra and Linux, and no GPU.
"""

import sys
import tempfile
import time
from pathlib import Path

from harness import PIPELINE, Figure, peak_memory, points_in, report

GRID = ["workload=loss", "devices=[8,64,1024]", "size=1073741824", "target=h100"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        peaks = peak_memory([*PIPELINE, "plan", *GRID, "out=out"], scratch)
        seconds = time.perf_counter() - start
        points = points_in(Path(scratch, "out"))
    if any(point["status"] != "planned" for point in points):
        sys.exit("not every point was planned")
    figures = [
        Figure("seconds", seconds, "<", 20, f"{len(points)} points"),
        Figure("GB in the largest process", max(peaks.values()) / 1e9, "<", 1),
    ]
    sys.exit(report(figures))
