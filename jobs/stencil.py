"""One step of 3-D diffusion on a periodic cube of `size` cells a side, cut into slabs.

A slab needs one plane from each of its two neighbours. `fn` leaves XLA to find that out, and `per_shard` sends the
planes by hand. Compare what they send, and the memory that they need to do it.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"),)
OUT_SPECS = P("x")

RATE = 0.1  # diffusivity * dt / dx**2; the step is stable up to 1/6


def make_inputs(size):
    return (jax.random.uniform(jax.random.key(0), (size, size, size)),)


def diffuse(field, before, after):
    """`before` and `after` are each cell's neighbours along the sharded axis. The other four are always local."""
    sideways = sum(jnp.roll(field, shift, axis) for axis in (1, 2) for shift in (1, -1))
    return field + RATE * (before + after + sideways - 6 * field)


def fn(field):
    before = jnp.roll(field, 1, axis=0)
    after = jnp.roll(field, -1, axis=0)
    return diffuse(field, before, after)


def per_shard(slab):
    count = jax.lax.axis_size("x")
    from_previous = jax.lax.ppermute(slab[-1:], "x", [(i, (i + 1) % count) for i in range(count)])
    from_next = jax.lax.ppermute(slab[:1], "x", [(i, (i - 1) % count) for i in range(count)])
    before = jnp.concatenate([from_previous, slab[:-1]])
    after = jnp.concatenate([slab[1:], from_next])
    return diffuse(slab, before, after)
