"""A map that doubles any rounding at each step."""

import jax
import jax.numpy as jnp


def make_inputs(size):
    return (jax.random.uniform(jax.random.key(0), (size, 8)),)


def fn(x):
    return jax.lax.fori_loop(0, 100, lambda _, value: 3.99 * value * (1 - value), jnp.mean(x, 0))
