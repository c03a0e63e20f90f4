"""Predicted times against published ones: python benchmarks/prediction.py [steps] [ffts] [tensor] [--cache DIR]

Needs the `plan` extra and no GPU. It compiles about 90 programs; --cache keeps their text for the next time.
Each error stands beside that of a guess that every program reaches one share of its card's peak. The guess gets the
share that fits the very rows that it is tried on.
"""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import rebuilt
from harness import Figure, report

from pipeline.analysis.selection import grouped
from pipeline.cost import predict
from pipeline.program.offline import kernels_shared

CALIBRATED = "gpt-126m"  # `sustained_share` in conf/target comes from it


class Case(NamedTuple):
    name: str
    measured: float
    predicted: float
    guessed: float

    def error(self, which):
        return getattr(self, which) / self.measured - 1


def predicted_s(row, rebuild, cache):
    predicted = predict(rebuild(row, cache), rebuilt.target_of(row))
    if predicted["lower_bound"]:
        sys.exit(f"no model for {predicted['unmodelled']}")
    return predicted["time_s"]


def against_guess(names, measured, predicted, at_peak):
    slowdown = statistics.median(seconds / least for seconds, least in zip(measured, at_peak, strict=True))
    return [Case(*case) for case in zip(names, measured, predicted, (slowdown * s for s in at_peak), strict=True)]


def mean_error(name, cases, target):
    ours, guess = (100 * statistics.mean(abs(c.error(which)) for c in cases) for which in ("predicted", "guessed"))
    return Figure(name, ours, "<", target, f"{len(cases)} cases; the guess errs by {guess:.3g}%")


def show(title, cases):
    print(f"\n{title:50}{'measured':>10}{'predicted':>10}{'error':>8}{'guess':>8}")
    for case in cases:
        errors = "".join(f"{case.error(which):>+8.0%}" for which in ("predicted", "guessed"))
        print(f"{case.name:50}{case.measured:>10.4g}{case.predicted:>10.4g}{errors}")


def step_at_peak_s(row):
    """Six operations for each weight and token, and those of causal attention."""
    model = rebuilt.architecture(row["model"])
    attended = model["heads"] * model["head_dim"]
    layer = model["d_model"] * (2 * attended + 2 * model["kv_heads"] * model["head_dim"])
    layer += model["d_model"] * model["d_ff"] * (3 if model["gated_mlp"] else 2) + row["seq_len"] * attended
    per_token = 6 * (model["layers"] * layer + model["vocab"] * model["d_model"])
    tokens = row["seq_len"] * row["global_batch_sequences"] / row["gpus"]
    return per_token * tokens / (rebuilt.target_of(row).peak_tflops * 1e12)


def steps(cache):
    rows = [row for row in rebuilt.rows("step_times") if row["precision"] == "bf16" and row["fully_specified"]]
    cases = against_guess(
        [row["id"] for row in rows],
        [row["step_s"] for row in rows],
        [predicted_s(row, rebuilt.step, cache) for row in rows],
        [step_at_peak_s(row) for row in rows],
    )
    show("bfloat16 training steps, seconds", cases)
    held_out = [case for case, row in zip(cases, rows, strict=True) if row["model"] != CALIBRATED]
    yield mean_error("% error of step times", cases, 10)
    yield mean_error(f"  without {CALIBRATED}, which calibrates", held_out, 10)


def ffts(cache):
    # The earlier run repeats some of these, within 1.3%.
    rows = [r for r in rebuilt.rows("fft_times") if r["nodes"] == 1 and r["x"] >= 512 and r["run"] == "2024-08"]
    cases = against_guess(
        [f"{row['function']} {row['x']} cubed, {row['px']} x {row['py']}" for row in rows],
        [row["time_s"] for row in rows],
        [predicted_s(row, rebuilt.fft, cache) for row in rows],
        [row["x"] ** 3 * math.log2(row["x"]) for row in rows],
    )
    show("FFTs on 8 A100s, seconds", cases)
    pairs = [
        (slab.measured < pencil.measured) == (slab.predicted < pencil.predicted)
        for same in grouped(zip(rows, cases, strict=True), lambda pair: (pair[0]["function"], pair[0]["x"])).values()
        for slab in [case for row, case in same if 1 in (row["px"], row["py"])]
        for pencil in [case for row, case in same if 1 not in (row["px"], row["py"])]
    ]
    yield mean_error("% error of one-node FFTs", cases, 25)
    yield Figure("  slabs and pencils in the wrong order", pairs.count(False), "<", 1, f"of {len(pairs)} pairs")


def tensor(cache):
    """Each width is taken by its fastest published run. The guess is that no width costs more than another."""
    cases = []
    for group, rows in grouped(rebuilt.rows("layout_rankings"), lambda row: row["group"]).items():
        by_width = sorted(grouped(rows, lambda row: row["tp"]).items())
        narrowest, *wider = (min(runs, key=lambda row: row["step_s"]) for _, runs in by_width)
        base_s = predicted_s(narrowest, rebuilt.pytorch_step, cache)
        for row in wider:
            name = f"{group}, tensor {row['tp']}, micro-batch {row['micro_batch']}"
            ratio = predicted_s(row, rebuilt.pytorch_step, cache) / base_s
            cases.append(Case(name, row["step_s"] / narrowest["step_s"], ratio, 1))
    show("PyTorch steps, over the narrowest tensor axis's", cases)
    yield mean_error("% error of what a wider tensor axis costs", cases, 25)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, ffts, tensor)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is named {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch, kernels_shared():
        cache = arguments.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        figures = [figure for name in arguments.parts or parts for figure in parts[name](cache)]
    print()
    sys.exit(report(figures))
