"""`pipeline.check` on 160 MiB of input against checking by hand: python benchmarks/check_memory.py

By hand, a step runs sharded and on one device, and np.allclose compares every leaf. Each side has a process of its
own, whose peak resident memory is the figure.
"""

import json
import subprocess
import sys

from harness import ENVIRONMENT, ratio, report

from pipeline.wording import format_bytes

SCRIPT = """
import json, resource, sys, jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from jax import P

case, side = sys.argv[1:]
mesh, random = jax.sharding.Mesh(np.array(jax.devices()), "x"), np.random.default_rng(0)

def placed(shape, spec):
    return jax.device_put(random.standard_normal(shape, np.float32) / 32, jax.NamedSharding(mesh, spec))

def training(layers, x):
    def loss(layers):
        h = x
        for w in layers:
            h = jnp.tanh(h @ w)
        return jnp.mean(h**2)
    return [w - 0.1 * g for w, g in zip(layers, jax.grad(loss)(layers))]

def stencil(u):
    n = jax.lax.axis_size("x")
    above = jax.lax.ppermute(u[-1:], "x", [(i, (i + 1) % n) for i in range(n)])
    return jnp.maximum(u - jnp.concatenate([above, u[:-1]]), 0)

if case == "training":
    fn, arguments = training, ([placed((2048, 2048), P("x")) for _ in range(10)], placed((16, 2048), P("x")))
else:
    fn, arguments = jax.shard_map(stencil, in_specs=P("x"), out_specs=P("x")), (placed((10240, 4096), P("x")),)

if side == "check":
    import pipeline
    assert pipeline.check(fn, *arguments).status == "ok"
else:
    with jax.set_mesh(mesh):
        sharded = jax.jit(fn)(*arguments)
    one = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")
    alone = fn if case == "training" else jax.shard_map(stencil, in_specs=P("x"), out_specs=P("x"))
    whole = jax.device_put(arguments, jax.NamedSharding(one, P()))
    with jax.set_mesh(one):
        expected = jax.jit(alone)(*whole)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.allclose(a, b, atol=1e-6), sharded, expected)))
usage = resource.getrusage(resource.RUSAGE_SELF)
print(json.dumps([usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime]))
"""


def figures():
    for case in ("training", "stencil"):
        commands = ([sys.executable, "-c", SCRIPT, case, side] for side in ("check", "by hand"))
        peaks, seconds = zip(*(json.loads(subprocess.check_output(c, env=ENVIRONMENT)) for c in commands), strict=True)
        print(f"{case}: {seconds[0]:.1f} s of CPU against {seconds[1]:.1f} s")
        yield ratio(f"{case}: peak memory of pipeline.check / by hand", *peaks, "<", 1.5, format_bytes)


if __name__ == "__main__":
    sys.exit(report(figures()))
