import jax.numpy as jnp


def squash(x):
    return jnp.tanh(x) * 2
