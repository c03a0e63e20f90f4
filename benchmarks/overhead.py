"""Our median against a bare block_until_ready loop, for calls of about 0.1, 1 and 30 ms: python benchmarks/overhead.py

A process's speed varies from start to start, so sweeps and bare loops alternate, and their medians are compared.
"""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import ENVIRONMENT, PIPELINE, Figure, points_in, report, wall_s

from pipeline.resources import JOBS
from pipeline.wording import format_seconds

SIZES = (10_000, 80_000, 1_500_000)
DEVICES = (1, 2)
REPEATS = 7


def bare_loop(devices):
    import jax

    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)
    workload = runpy.run_path(str(JOBS / "loss.py"))
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in workload["IN_SPECS"])
    medians = []
    for size in SIZES:
        inputs = jax.jit(workload["make_inputs"], static_argnums=0, out_shardings=shardings)(size)
        fn, samples = jax.jit(workload["fn"]), []
        jax.block_until_ready(fn(*inputs))
        end = time.perf_counter() + 0.7
        while (start := time.perf_counter()) < end:
            jax.block_until_ready(fn(*inputs))
            samples.append(time.perf_counter() - start)
        medians.append(statistics.median(samples))
    return medians


def bare(devices):
    return json.loads(subprocess.check_output([sys.executable, __file__, str(devices)], env=ENVIRONMENT))


def ours(devices):
    """With a second strategy to take turns with, as in a real sweep."""
    grid = ["workload=loss", "strategy=jit,shard_map", f"devices={devices}", f"size={','.join(map(str, SIZES))}"]
    with tempfile.TemporaryDirectory() as scratch:
        wall_s([*PIPELINE, *grid, "timing.budget_s=0.5", "tracking.uri=none", "out=out"], scratch)
        return [p["time"]["median_s"] for p in points_in(Path(scratch, "out")) if p["strategy"] == "jit"]


def figures():
    for devices in DEVICES:
        runs = [(ours(devices), bare(devices)) for _ in range(REPEATS)]
        for position, size in enumerate(SIZES):
            measured, plain = (statistics.median(run[side][position] for run in runs) for side in (0, 1))
            detail = f"{format_seconds(measured)} against {format_seconds(plain)}"
            yield Figure(f"devices={devices} size={size}: difference", abs(measured / plain - 1), "<", 0.1, detail)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(bare_loop(int(sys.argv[1]))))
    else:
        sys.exit(report(figures()))
