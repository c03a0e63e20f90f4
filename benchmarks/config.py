"""Seconds to compose 1,000 points, and to refuse small files that grow without end: python benchmarks/config.py"""

import sys
import tempfile
import time
from pathlib import Path

from harness import PIPELINE, Figure, report, wall_s

from pipeline.config import grid
from pipeline.config.compose import compose
from pipeline.results.points import WorkloadInfo

THOUSANDS = ("size=range(1,1001)", "params.seq=range(1,1001)", "+model=tiny model.layers=range(1,1001)")
LLM = {"llm": WorkloadInfo("llm", "", ["jit"], x64=False, parameters=["model", "seq"])}
LEVELS = range(9)
GROWING = {
    "aliases": ["a0: &a0 [1]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]" for n in LEVELS), "size: *a9"],
    "interpolations": ["a0: x", *(f"a{n + 1}: {f'${{a{n}}}' * 9}" for n in LEVELS), "out: ${a9}"],
}


def figures():
    for words in THOUSANDS:
        start = time.perf_counter()
        points = grid.expand(compose(["workload=llm", "devices=2", *words.split()]).config.grids, LLM, grid.Machines())
        yield Figure(f"{words}: seconds", time.perf_counter() - start, "<", 1.5, f"{len(points):,} points")
    with tempfile.TemporaryDirectory() as scratch:
        for name, lines in GROWING.items():
            Path(scratch, "my.yaml").write_text("\n".join(["workload: loss", *lines]))
            seconds = wall_s([*PIPELINE, "+sweep=my.yaml"], scratch, status=2)
            yield Figure(f"nested {name}: seconds to refuse", seconds, "<", 2)


if __name__ == "__main__":
    sys.exit(report(figures()))
