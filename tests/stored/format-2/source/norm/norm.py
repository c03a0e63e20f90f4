import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

MESH = {"x": -1, "y": 1}


def build(mesh, width=16, dtype="float32"):
    def make_inputs(size):
        rows, weights = jax.random.split(jax.random.key(0))
        return jax.random.normal(rows, (size, width), dtype), jax.random.normal(weights, (width, width), dtype)

    def fn(rows, weights):
        hidden = jnp.cumsum(rows @ weights, axis=0)
        return jnp.mean(hidden**2)

    def each_shard_alone(rows, weights):
        hidden = jnp.cumsum(rows @ weights, axis=0)
        return jax.lax.pmean(jnp.mean(hidden**2), "x")

    return {
        "make_inputs": make_inputs,
        "fn": fn,
        "per_shard": each_shard_alone,
        "in_specs": (P("x"), P()),
        "work": lambda size: {"rows": size},
    }
