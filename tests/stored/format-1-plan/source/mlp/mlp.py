import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

IN_SPECS = (P(), P("x"))
DONATE = (0,)


def make_inputs(size):
    shape = jax.ShapeDtypeStruct
    return {"up": shape((1024, 4096), "float32"), "down": shape((4096, 1024), "float32")}, shape((size, 1024), "float32")


def loss(weights, rows):
    return jnp.mean((jnp.tanh(rows @ weights["up"]) @ weights["down"]) ** 2)


def fn(weights, rows):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, rows))
