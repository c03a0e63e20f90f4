"""Why is pmap slower than one device, when sharding is faster?

Because its inputs were never placed: `pmap_unplaced` copies them from the first device at every call. With the
inputs already on their devices, `pmap`, `jit` and `shard_map` run the same program.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

X64 = True
IN_SPECS = (P(), P("x"))


def make_inputs(size):
    keys = jax.random.split(jax.random.key(42), 4)
    params = {"w_a": jax.random.uniform(keys[0], (21,)), "w_b": jax.random.uniform(keys[1], (15,))}
    data = {"X_a": jax.random.uniform(keys[2], (size, 21)), "X_b": jax.random.uniform(keys[3], (size, 15))}
    return params, data


def mean_score(params, data):
    return jnp.mean(data["X_a"] @ params["w_a"] + data["X_b"] @ params["w_b"])


def fn(params, data):
    return jnp.exp(mean_score(params, data))


def per_shard(params, data):
    # Average first. The mean of each device's exp(mean) is close to the right answer, and wrong.
    return jnp.exp(jax.lax.pmean(mean_score(params, data), "x"))
