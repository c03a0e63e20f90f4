"""make_inputs needs values, and returns a memmap."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np


def make_inputs(size):
    offset = float(jax.random.uniform(jax.random.key(0)))
    with tempfile.NamedTemporaryFile() as file:
        stored = np.memmap(file.name, np.float32, "w+", shape=(3, size))
    stored[:] = np.random.default_rng(0).normal(size=(3, size))
    return stored, jnp.arange(size) + offset


def fn(stored, ramp):
    return (stored * ramp).max(axis=0)
