"""An Optax state in and out, donated, with the default specs."""

import jax
import jax.numpy as jnp
import optax

OPTIMIZER = optax.adam(1e-2)
DONATE = (0, 1)


def make_inputs(size):
    params = {"w": jax.random.normal(jax.random.key(0), (5, 3)), "b": jnp.zeros(3)}
    return params, OPTIMIZER.init(params), jax.random.normal(jax.random.key(1), (size, 5))


def fn(params, state, batch):
    gradient = jax.grad(lambda p: jnp.mean((batch @ p["w"] + p["b"] - 1) ** 2))(params)
    updates, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(params, updates), state
