"""Plans for H100s from the shell, with report and MLflow: python benchmarks/plan.py [loss] [llama] [sweep] [largest]

Needs the `plan` extra and Linux, and no GPU.
"""

import sys
import tempfile
import time
from pathlib import Path

from harness import PIPELINE, Figure, peak_memory, points_in, report, wall_s

LOSS = ["workload=loss", "devices=[8,64,1024]", "size=1073741824", "target=h100"]
LLAMA = ["workload=llm", "strategy=jit", "+model=llama2_70b", "params.attention=cudnn", "mesh.data=8"]
LLAMA += ["devices=1024", "size=2048", "target=h100"]
LARGEST = ["workload=llm", "strategy=jit", "+model=llama2_7b", "params.attention=cudnn", "params.remat=dots"]
LARGEST += ["devices=64", "size=max", "target=h100"]


def planned(folder):
    points = [point for point in points_in(Path(folder, "out")) if point["status"] != "skipped"]  # too few heads
    if not points or any(point["status"] != "planned" or not point["predicted"] for point in points):
        sys.exit("not every point was planned, with a time")
    return f"{len(points)} points"


def loss(folder):
    start = time.perf_counter()
    peaks = peak_memory([*PIPELINE, "plan", *LOSS, "out=out"], folder)
    yield Figure("seconds for loss at 2**30 rows", time.perf_counter() - start, "<", 20, planned(folder))
    yield Figure("GB in its largest process", max(peaks.values()) / 1e9, "<", 1)


def llama(folder):
    seconds = wall_s([*PIPELINE, "plan", *LLAMA, "out=out"], folder)
    yield Figure("seconds for Llama2-70B on 1,024 H100s", seconds, "<", 10, planned(folder))


def sweep(folder):
    seconds = wall_s([*PIPELINE, "plan", "+sweep=transformer_7b", "out=out"], folder, status=1)  # some do not fit
    yield Figure("seconds for +sweep=transformer_7b", seconds, "<", 90, planned(folder))


def largest(folder):
    wall_s([*PIPELINE, "plan", *LARGEST, "out=out"], folder)
    yield Figure("plans for Llama2-7B's size=max", len(points_in(Path(folder, "out"))), "<", 5, planned(folder))


def figures(parts):
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            yield from part(folder)


if __name__ == "__main__":
    known = {part.__name__: part for part in (loss, llama, sweep, largest)}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no part is named {', '.join(unknown)}")
    sys.exit(report(figures(known[name] for name in sys.argv[1:] or known)))
