"""`uneven` where the first fifth of the items cost about a hundred times as much as the rest.

A static split gives all the heavy items to the first devices, and the others wait. With the queue a free device takes
the next chunk, so they finish together.
"""

import jax.numpy as jnp
import uneven

IN_SPECS = uneven.IN_SPECS
VARIANTS = uneven.VARIANTS
fn = uneven.fn


def make_inputs(size):
    states, steps = uneven.make_inputs(size)
    return states, jnp.where(jnp.arange(size) < size // 5, 5 * steps, steps // 20)
