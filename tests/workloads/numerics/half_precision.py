"""Sums in bfloat16, whose rounding differs with the split."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"), P("x"))


def make_inputs(size):
    return tuple(jax.random.normal(jax.random.key(seed), (size, 16), jnp.bfloat16) for seed in (0, 1))


def fn(a, b):
    return a.T @ b, a.sum(0)


def per_shard(a, b):
    return jax.lax.psum(fn(a, b), "x")


VARIANTS = {"loses_a_shard": {"fn": lambda a, b: fn(a.at[: len(a) // 4].set(0), b)}}
