import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"),)


def make_inputs(size):
    return (jax.random.normal(jax.random.key(0), (size, 8)),)


def fn(rows):
    return jnp.cumsum(rows, axis=0)


def per_shard(rows):
    return jax.lax.psum(rows, "y")


VARIANTS = {
    "by_column": {"in_specs": (P(None, "x"),)},
    "each_shard_alone": {"fn": jax.shard_map(fn, in_specs=P("x"), out_specs=P("x"))},
    "three_ways": {"mesh": {"x": 3}},
}
