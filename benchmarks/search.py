"""What `search` finds against layouts written by hand, and how long it takes: python benchmarks/search.py [NAME ...]

Needs the `plan` extra and Linux, and no GPU. A search is given the function alone: `llm` runs with pinned=false, and
the others' hand layouts are variants with functions of their own. Both sides' times are predicted, for H100s.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import PIPELINE, Figure, points_in, ratio, report, wall_s

from pipeline.results.records import fits

UNSPLIT = Path(__file__).parent / "unsplit"
WITHIN = 1.02


class Case(NamedTuple):
    settings: str
    grid: str = ""  # of hand layouts, where they are not the workload's variants
    seconds: int | None = None


def llm(model, devices, size, data, tensor, seconds):
    grid = f"strategy=jit mesh.data={data} mesh.tensor={tensor}"
    return Case(f"workload=llm +model={model} devices={devices} size={size}", grid, seconds)


CASES = {
    "7b_8": llm("llama2_7b", 8, 16, "1,2,4,8", "1,2,4,8", 120),
    "7b_64": llm("llama2_7b", 64, 128, "1,2,4,8,16", "1,2,4,8", 120),
    "70b_256": llm("llama2_70b", 256, 256, "1,2,4,8,16", "1,2,4,8", 60),
    "experts": Case(f"workload={UNSPLIT / 'experts.py'} devices=16 size=64"),
    "convnet": Case(f"workload={UNSPLIT / 'convnet.py'} devices=8 size=256"),
    "one_image": Case(f"workload={UNSPLIT / 'convnet.py'} devices=8 size=1 params.side=8192"),
    "stencil": Case("workload=stencil devices=8 size=2048"),
    "fft_8": Case(f"workload={UNSPLIT / 'fft3d.py'} devices=8 size=1024"),
    "fft_32": Case(f"workload={UNSPLIT / 'fft3d.py'} devices=32 size=2048"),
    "long_sequence": Case(f"workload={UNSPLIT / 'long_sequence.py'} devices=8 size=131072"),
}


def fastest(points):
    fitting = [point for point in points if point["status"] == "planned" and point["predicted"] and fits(point)]
    return min(fitting, key=lambda point: point["predicted"]["time_s"], default=None)


def figures(name, case, scratch):
    settings = [*case.settings.split(), "target=h100"]
    unpinned = ["params.pinned=false"] if case.grid else []
    seconds = wall_s([*PIPELINE, "search", *settings, *unpinned, f"out={name}"], scratch, status=(0, 1))
    points = points_in(Path(scratch, name))
    found, by_hand = [point for point in points if point["layout"]], [point for point in points if not point["layout"]]
    if case.grid:
        grid = [*case.grid.split(), "tracking.uri=none", f"out={name}_grid"]
        wall_s([*PIPELINE, "plan", *settings, *grid], scratch, status=(0, 1))
        by_hand = points_in(Path(scratch, f"{name}_grid"))
    best, rival = fastest(found), fastest(by_hand)
    if rival is None:
        sys.exit(f"{name}: no hand layout fits")
    found_s = best["predicted"]["time_s"] if best else float("inf")
    figure = ratio(f"{name}: found over by hand", found_s, rival["predicted"]["time_s"], "<", WITHIN)
    rivals = f"{best['layout']['sentence'] if best else 'nothing fits'}, against {rival['strategy']} {rival['mesh']}"
    yield figure._replace(detail=f"{figure.detail}: {rivals}")
    if case.seconds:
        yield Figure(f"{name}: seconds to search, with report and MLflow", seconds, "<", case.seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(report(figure for name in sys.argv[1:] or CASES for figure in figures(name, CASES[name], folder)))
