"""Layouts that `search` found, best first. This file is a workload, with each of them as a strategy.

In your own program: step = LAYOUTS["found_1"].apply(fn)
"""

from pipeline.layouts import Layout, with_layouts

# For 8 h100 devices at size 8192. A dimension is INPUT:AXIS, and stands for all that must be split like it.
LAYOUTS = {
    # 488 µs predicted, 104 MiB: rows axis 0 and weights['down'] axis 0 over 8
    "found_1": Layout(
        mesh={"x": -1},
        split={"x": ["rows:0", "weights['down']:0"]},
        donate=(0,),
    ),
    # 489 µs predicted, 114 MiB: rows axis 0 and weights['down'] axis 0 over 4; rows axis 0 and weights['up'] axis 0
    # over 2
    "found_2": Layout(
        mesh={"x": -1, "y": 2},
        split={"x": ["rows:0", "weights['down']:0"], "y": ["rows:0", "weights['up']:0"]},
        donate=(0,),
    ),
}

MESH = {"x": -1}
build = with_layouts("/study/mlp.py", LAYOUTS)
