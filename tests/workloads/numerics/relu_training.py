"""30 SGD steps of a ReLU network. With some seeds a unit near zero switches with the rounding, which moves the result
a thousand times further than rounding does otherwise.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

SEED = 0
IN_SPECS = (P(), P("x"), P("x"))


def make_inputs(size):
    keys = jax.random.split(jax.random.key(SEED), 9)
    shapes = [(32, 64), (64, 64), (64, 64), (64, 4)]
    layers = [(jax.random.normal(keys[n], s) * (1 / s[0]) ** 0.5, jnp.zeros(s[1])) for n, s in enumerate(shapes)]
    return layers, jax.random.normal(keys[7], (size, 32)), jax.random.normal(keys[8], (size, 4))


def loss(layers, x, y):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return jnp.mean((x @ layers[-1][0] + layers[-1][1] - y) ** 2)


def fn(layers, x, y):
    def step(layers, _):
        value, gradient = jax.value_and_grad(loss)(layers, x, y)
        return jax.tree.map(lambda weight, slope: weight - 0.3 * slope, layers, gradient), value

    return jax.lax.scan(step, layers, length=30)


VARIANTS = {"drops_a_row": {"fn": lambda layers, x, y: fn(layers, x.at[-1].set(0), y.at[-1].set(0))}}
