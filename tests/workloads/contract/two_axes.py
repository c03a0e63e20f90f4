"""A mesh of two axes, with 64-bit types and a reference in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

X64 = True
MESH = {"data": -1, "model": 2}
IN_SPECS = (P("data", "model"), P("model"))
OUT_SPECS = P("data")


def make_inputs(size):
    return jax.random.normal(jax.random.key(0), (size, 8)), jax.ShapeDtypeStruct((8, 3), jnp.float64)


def fn(rows, weights):
    return jax.lax.with_sharding_constraint(rows @ weights, P("data"))


def per_shard(rows, weights):
    return jax.lax.psum(rows @ weights, "model")


def reference(rows, weights):
    return np.asarray(rows) @ np.asarray(weights)
