"""30 SGD steps of a ReLU network. The size is 1,024 plus four times the seed."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

IN_SPECS = (P(), P("x"), P("x"))


def make_inputs(size):
    keys = jax.random.split(jax.random.key((size - 1024) // 4), 5)
    shapes = [(32, 64), (64, 64), (64, 1)]
    weights = [jax.random.normal(key, shape) * (2 / shape[0]) ** 0.5 for key, shape in zip(keys, shapes, strict=False)]
    return weights, jax.random.normal(keys[3], (size, 32)), jax.random.normal(keys[4], (size, 1))


def loss(weights, x, y):
    for layer in weights[:-1]:
        x = jax.nn.relu(x @ layer)
    return jnp.mean((x @ weights[-1] - y) ** 2)


def train(weights, x, y, rate):
    def step(weights, _):
        value, gradient = jax.value_and_grad(loss)(weights, x, y)
        return jax.tree.map(lambda weight, slope: weight - rate * slope, weights, gradient), value

    return jax.lax.scan(step, weights, length=30)


def fn(weights, x, y):
    return train(weights, x, y, 0.05)


VARIANTS = {"drops_a_row": {"fn": lambda weights, x, y: train(weights, x.at[-1].set(0), y.at[-1].set(0), 0.05)}}
