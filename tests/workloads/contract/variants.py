"""Every key of a variant, and a neighbour to import."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from variants_neighbour import squash

IN_SPECS = (P("x"),)


def make_inputs(size):
    return (jax.random.normal(jax.random.key(0), (size, 8)),)


def fn(rows):
    return squash(rows)


def transposed(inputs, mesh):
    return (jax.jit(jnp.transpose, out_shardings=NamedSharding(mesh, P(None, "x")))(inputs[0]),)


VARIANTS = {
    "by_column": {"in_specs": (P(None, "c"),), "out_specs": P(None, "c"), "mesh": {"c": -1}, "donate": (0,)},
    "whole": {"out_specs": P(), "expected": ["full_gather", "output_replicated", "no_memory_saving"]},
    "placed": {"place": transposed, "fn": lambda columns: squash(columns).T},
    "from_host": {"jit": False},
    "off_by_a_little": {"fn": lambda rows: squash(rows) * 1.001},
}
