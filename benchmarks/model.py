"""At a real model's size: python benchmarks/model.py [point] [leaves] [sizes] [library]"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import ENVIRONMENT, PIPELINE, peak_memory, points_in, ratio, report, wall_s

from pipeline.wording import format_bytes

NNX_LM = Path(__file__).resolve().parents[1] / "tests" / "workloads" / "nnx_lm"
PLAIN_STEP = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 8)
from jax.sharding import Mesh, NamedSharding
from bench import step

for shape in ((4, 2), (1, 1)):
    mesh = Mesh(np.array(jax.devices()[: shape[0] * shape[1]]).reshape(shape), ("data", "model"))
    placed, returned = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (step.IN_SPECS, step.OUT_SPECS))
    if mesh.size > 1:
        with jax.set_mesh(mesh):
            made = jax.device_get(jax.jit(lambda: step.make_inputs(16)[:2])())
    inputs = jax.device_put((*made, jax.random.key(2)), placed)
    with jax.set_mesh(mesh):
        jax.block_until_ready(jax.jit(step.fn, out_shardings=returned, donate_argnums=0)(*inputs))
"""
LEAVES = """
import jax, jax.numpy as jnp, numpy as np

IN_SPECS = (jax.P("x"),)

def make_inputs(size):
    return ({{f"k{{n}}": {leaf} for n in range(500)}},)

def fn(tree):
    return jax.tree.map(lambda x: x + 0.01 * jnp.tanh(x - x.mean(0)), tree)
"""
SMALL = """
import jax, jax.numpy as jnp

def make_inputs(size):
    return jax.ShapeDtypeStruct((size, 4), jnp.float32)

def fn(x):
    return x.sum(0)
"""
SMALL_CHECKS = """
import json, time, jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from jax.sharding import Mesh, NamedSharding
import pipeline

mesh = Mesh(np.array(jax.devices()), "x")

def plain(fn, x, w):
    jax.block_until_ready(jax.jit(fn)(x, w))
    jax.block_until_ready(jax.jit(fn)(*jax.device_put((x, w), jax.devices()[0])))

def checked(fn, x, w):
    pipeline.check(fn, x, w).require()

times = {"plain": [], "checked": []}
for turn in range(24):  # new shapes each time, so that nothing is cached
    run, random = (plain, checked)[turn % 2], np.random.default_rng(turn)
    x, w = (random.normal(size=shape).astype(np.float32) for shape in ((256 + 4 * turn, 64), (64, 32)))
    x, w = jax.device_put((x, w), (NamedSharding(mesh, jax.P("x")), NamedSharding(mesh, jax.P())))
    start = time.perf_counter()
    run(lambda x, w: jnp.mean(jnp.tanh(x @ w) ** 2), x, w)
    times[run.__name__].append(time.perf_counter() - start)
print(json.dumps(times))
"""
ONE_SAMPLE = ("strategy=jit", "timing.samples=1", "tracking.uri=none")


def require_ok(folder):
    if {point["status"] for point in points_in(folder)} != {"ok"}:
        sys.exit(f"not every point of {folder.name} is ok")


def point(scratch):
    """From the shell, with the default timing and the report."""
    grid = ("workload=bench/step.py", "strategy=tp2", "devices=8", "size=16", "tracking.uri=none")
    ours = wall_s([*PIPELINE, *grid, f"out={scratch / 'point'}"], NNX_LM)
    require_ok(scratch / "point")
    yield ratio(
        "a checked point of nnx_lm / a plain script", ours, wall_s([sys.executable, "-c", PLAIN_STEP], NNX_LM), "<", 3
    )


def leaves(scratch):
    seconds, peaks = [], []
    for name, leaf in {
        "shapes": "jax.ShapeDtypeStruct((size, 8), jnp.float32)",
        "arrays": "np.random.default_rng(n).normal(size=(size, 8)).astype(np.float32)",
    }.items():
        (scratch / f"{name}.py").write_text(LEAVES.format(leaf=leaf))
        start = time.perf_counter()
        command = [*PIPELINE, f"workload={name}.py", "devices=4", "size=64", *ONE_SAMPLE, f"out={name}"]
        peaks.append(max(peak_memory(command, scratch).values()))
        seconds.append(time.perf_counter() - start)
        require_ok(scratch / name)
    yield ratio("500 ShapeDtypeStructs / NumPy leaves: time", *seconds, "<", 1.5)
    yield ratio("500 ShapeDtypeStructs / NumPy leaves: memory", *peaks, "<", 1.5, format_bytes)


def sizes(scratch):
    (scratch / "small.py").write_text(SMALL)
    seconds = []
    for count in (1000, 100):
        grid = ("workload=small.py", "devices=2", f"size=range(2,{2 * count + 1},2)", *ONE_SAMPLE)
        seconds.append(wall_s([*PIPELINE, *grid, f"out=n{count}"], scratch))
        require_ok(scratch / f"n{count}")
    yield ratio("1,000 sizes in one batch / 100", *seconds, "<", 12)


def library(scratch):
    times = json.loads(subprocess.check_output([sys.executable, "-c", SMALL_CHECKS], env=ENVIRONMENT, cwd=scratch))
    medians = (statistics.median(times[side]) for side in ("checked", "plain"))
    yield ratio("pipeline.check / running sharded and on one device", *medians, "<", 1.7)


def figures(names):
    parts = {part.__name__: part for part in (point, leaves, sizes, library)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or parts:
            yield from parts[name](Path(scratch))


if __name__ == "__main__":
    sys.exit(report(figures(sys.argv[1:])))
