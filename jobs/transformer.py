"""One Adam step of a small language model, laid out four ways. The model is the same in all: only the specs differ.

`size` is the model's width, and the rest follows from it. At 4096 that is 32 layers of 32 heads, 6.6 billion float32
parameters, and a batch of 256 sequences of 2,048 tokens. Use `plan` to see which layouts fit.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

# Adam divides a gradient by its own size plus eps. The default eps would turn the rounding noise in a gradient near
# zero into a visible step, different in each layout.
OPTIMIZER = optax.adam(3e-4, eps=1e-5)


def make_inputs(size):
    depth, heads, vocabulary = max(2, size // 128), max(8, size // 128), 8 * size
    head_size, batch, length = max(1, size // heads), max(8, size // 16), max(2, size // 2)
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def weights(*shape):
        return jax.random.normal(next(keys), shape) * size**-0.5

    layers = {
        "qkv": weights(depth, 3, size, heads, head_size),
        "out": weights(depth, heads, head_size, size),
        "up": weights(depth, size, 4 * size),
        "down": weights(depth, 4 * size, size),
    }
    params = {"embedding": weights(vocabulary, size), "layers": layers}
    return params, OPTIMIZER.init(params), jax.random.randint(next(keys), (batch, length + 1), 0, vocabulary)


def normalize(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def attention(x, layer):
    query, key, value = jnp.einsum("btd,cdhk->cbthk", x, layer["qkv"])
    scores = jnp.einsum("bthk,bshk->bhts", query, key) * key.shape[-1] ** -0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bthk,hkd->btd", jnp.einsum("bhts,bshk->bthk", shares, value), layer["out"])


def loss(params, tokens, constrain):
    @jax.checkpoint  # keep only each layer's input for the backward pass
    def block(x, layer):
        x = constrain(x + attention(normalize(x), layer))
        return constrain(x + jax.nn.gelu(normalize(x) @ layer["up"]) @ layer["down"]), None

    x, _ = jax.lax.scan(block, constrain(params["embedding"][tokens[:, :-1]]), params["layers"])
    logits = normalize(x) @ params["embedding"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def fn(params, state, tokens, constrain=lambda x: x):
    value, gradients = jax.value_and_grad(loss)(params, tokens, constrain)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


def layout(batch=None, fsdp=None, tensor=None):
    """Each argument is the mesh axis that shards something, or None to replicate it.

    batch:  the sequences. Gradients are summed over it.
    fsdp:   the weights and Adam's moments, along the width. A layer's weights are gathered when they are needed.
    tensor: the heads, hidden units and vocabulary. The weights stay put and the activations travel.
    """
    layers = {
        "qkv": P(None, None, fsdp, tensor),
        "out": P(None, tensor, None, fsdp),
        "up": P(None, fsdp, tensor),
        "down": P(None, tensor, fsdp),
    }
    params = {"embedding": P(tensor, fsdp), "layers": layers}
    state = (optax.ScaleByAdamState(count=P(), mu=params, nu=params), optax.EmptyState())
    # Where weights and batch share an axis, XLA must gather one of them. Pinning the activations says which.
    constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=P(batch, None, tensor))
    return {
        "fn": functools.partial(fn, constrain=constrain),
        "in_specs": (params, state, P(batch)),
        "out_specs": (params, state, P()),
    }


MESH = {"data": -1}
IN_SPECS = (P(), P(), P("data"))
DONATE = (0, 1)

VARIANTS = {
    "data_parallel": layout(batch="data"),
    "fsdp": layout(batch="data", fsdp="data"),
    "tensor": {**layout(tensor="model"), "mesh": {"model": -1}},
    "fsdp_tensor": {**layout(batch="data", fsdp="data", tensor="model"), "mesh": {"data": -1, "model": 2}},
}
