"""Is a parameter update inside jit safe, with the batch sharded and the weights replicated?

Yes. The compiler sums the gradients across devices, so every replica takes the same step as one device would.
`jit` updates inside the compiled program, `update_outside` after it, and `per_shard` averages gradients by hand.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

STEPS = 30
LEARNING_RATE = 0.1
FEATURES, HIDDEN = 16, 32

IN_SPECS = (P(), P("x"), P("x"))


def make_inputs(size):
    keys = jax.random.split(jax.random.key(0), 4)
    params = {
        "hidden": jax.random.normal(keys[0], (FEATURES, HIDDEN)) / FEATURES**0.5,
        "readout": jax.random.normal(keys[1], (HIDDEN,)) / HIDDEN**0.5,
    }
    x = jax.random.normal(keys[2], (size, FEATURES))
    return params, x, jnp.sin(x[:, 0]) + 0.1 * jax.random.normal(keys[3], (size,))


def loss(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["readout"] - y) ** 2)


def train(params, loss_and_gradient):
    """The weights after the last step, and the loss that it started from."""
    for _ in range(STEPS):
        value, gradient = loss_and_gradient(params)
        params = jax.tree.map(lambda weight, slope: weight - LEARNING_RATE * slope, params, gradient)
    return params, value


loss_and_gradient = jax.jit(jax.value_and_grad(loss))


def fn(params, x, y):
    return train(params, lambda params: loss_and_gradient(params, x, y))


def per_shard(params, x, y):
    def averaged(params):
        # As a device's own copy: under shard_map, the gradient of a shared value arrives already summed.
        own = jax.lax.pcast(params, "x", to="varying")
        return jax.lax.pmean(loss_and_gradient(own, x, y), "x")

    return train(params, averaged)


# The same function with no jit around it: only the gradient is compiled, and the host applies each update.
VARIANTS = {"update_outside": {"jit": False}}
