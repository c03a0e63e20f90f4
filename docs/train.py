"""A training script with hand-written FSDP, and one fault in it. The tutorial finds and fixes it."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--per-device", type=int, default=4)
args = parser.parse_args()

mesh = Mesh(np.array(jax.devices()), ("data",))
rows, weights = NamedSharding(mesh, P("data")), P(None, "data")
optimizer = optax.adam(optax.linear_schedule(0.0, 1e-2, 5))


@functools.partial(jax.jit, out_shardings=NamedSharding(mesh, weights))
def init(key):
    up = jax.random.normal(key, (args.layers, args.width, 4 * args.width)) / args.width**0.5
    return {"up": up, "down": jnp.zeros((args.layers, 4 * args.width, args.width))}


def local_loss(params, x, y):
    @jax.checkpoint
    def layer(h, w):
        w = jax.tree.map(lambda a: jax.lax.all_gather(a, "data", tiled=True), w)
        return h + jax.nn.gelu(h @ w["up"]) @ w["down"], None

    out, _ = jax.lax.scan(layer, x, params)
    total = jax.lax.psum(jnp.sum((out - y) ** 2), "data")
    return total / x.size


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, x, y):
    loss = jax.shard_map(local_loss, mesh=mesh, in_specs=(weights, P("data"), P("data")), out_specs=P())
    value, grads = jax.value_and_grad(loss)(params, x, y)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, value


params = init(jax.random.key(0))
state = optimizer.init(params)
rng = np.random.default_rng(0)
for step in range(10_000):
    x = rng.standard_normal((args.per_device * jax.device_count(), args.width), dtype=np.float32)
    params, state, loss = train_step(params, state, jax.device_put(x, rows), jax.device_put(np.sin(x), rows))
    print(f"step {step}: loss {float(loss):.4f}")
