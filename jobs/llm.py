"""One AdamW step of a Llama-style decoder: bfloat16 arithmetic on float32 weights. `size` is the batch, in sequences.

    python -m pipeline plan workload=llm strategy=jit +model=llama2_7b target=h100 devices=64 size=128 mesh.tensor=1,2

The model is a file of conf/model/, and each other keyword of `build` is a `params.NAME`. The mesh has three axes:
data:   shards the batch. Each replica has all the weights, and their gradients are summed.
fsdp:   shards the batch, and the weights along the width. A layer's weights are gathered when they are needed.
tensor: shards the heads, hidden units and vocabulary. The weights stay put and the activations travel.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import checkpoint_policies as policies
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

MESH = {"data": 1, "fsdp": -1, "tensor": 1}  # the last axis joins neighbours, whose links are the fastest
DONATE = (0, 1)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, b2=0.95, eps=1e-5, weight_decay=0.1))


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int = 2
    d_model: int = 64
    d_ff: int = 192
    heads: int = 8
    kv_heads: int = 4
    head_dim: int = 8
    vocab: int = 256
    context: int = 32  # the default `seq`
    gated_mlp: bool = True  # SwiGLU, or else GELU
    rotary: bool = True  # or else learned positions
    tied_embedding: bool = False


def attention_saveable(primitive, *avals, **params):
    # cuDNN's backward pass also needs the softmax's sums, which only its own primitive returns.
    return primitive.name.startswith("dot_product_attention_fwd") or params.get("name") == "attended"


REMAT = {  # what a layer keeps for the backward pass, from least to most; the rest is computed again
    "full": policies.nothing_saveable,
    "projections": policies.save_only_these_names("query", "key", "value", "out", "down"),
    "dots": policies.dots_with_no_batch_dims_saveable,
    "dots_attention": policies.save_from_both_policies(policies.dots_with_no_batch_dims_saveable, attention_saveable),
    "none": None,
}


def weights_of(model, seq, width, weight):
    """The tree of `weight(shape, spec)`, with the model's width on the mesh axes `width`. Layers are stacked."""
    n, d, f, k = model.layers, model.d_model, model.d_ff, model.head_dim
    layers = {
        "attention_norm": weight((n, d), P()),
        "query": weight((n, d, model.heads, k), P(None, width, "tensor")),
        "key": weight((n, d, model.kv_heads, k), P(None, width, "tensor")),
        "value": weight((n, d, model.kv_heads, k), P(None, width, "tensor")),
        "out": weight((n, model.heads, k, d), P(None, "tensor", None, width)),
        "mlp_norm": weight((n, d), P()),
        "up": weight((n, d, f), P(None, width, "tensor")),
        "down": weight((n, f, d), P(None, "tensor", width)),
    }
    weights = {"embedding": weight((model.vocab, d), P("tensor", width)), "layers": layers, "norm": weight((d,), P())}
    if model.gated_mlp:
        layers["gate"] = weight((n, d, f), P(None, width, "tensor"))
    if not model.rotary:
        weights["positions"] = weight((seq, d), P(None, width))
    if not model.tied_embedding:
        weights["unembedding"] = weight((model.vocab, d), P("tensor", width))
    return weights


def normalize(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-5) * (1 + gain)).astype(x.dtype)


def rotate(x):
    _, length, _, head_dim = x.shape
    angles = jnp.arange(length)[:, None, None] * 10000.0 ** (-jnp.arange(0, head_dim, 2) / head_dim)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def make_loss(model, batch, remat, attention, scan, sequence_parallel, pinned, dtype):
    """The mean cross-entropy of the next token, over sequences that the mesh axes `batch` shard."""
    rows, features = P(batch), P(batch, None, "tensor")
    stream = P(batch, "tensor") if sequence_parallel else rows

    def constrain(x, spec, name=None):
        # Where weights and batch share an axis, XLA must gather one of them. Pinning the activations says which.
        x = jax.lax.with_sharding_constraint(x, spec) if pinned else x
        return checkpoint_name(x, name) if name else x

    def normalized(x, gain):
        return constrain(constrain(normalize(x, gain), stream), rows)

    def layer(x, weights):
        w = jax.tree.map(lambda weight: weight.astype(dtype), weights)  # before they are gathered, to halve the bytes
        h = normalized(x, weights["attention_norm"])
        query = constrain(jnp.einsum("btd,dhk->bthk", h, w["query"]), features, "query")
        key = constrain(jnp.einsum("btd,dhk->bthk", h, w["key"]), features, "key")
        value = constrain(jnp.einsum("btd,dhk->bthk", h, w["value"]), features, "value")
        if model.rotary:
            query, key = rotate(query), rotate(key)
        h = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation=attention)
        x += constrain(jnp.einsum("bthk,hkd->btd", constrain(h, features, "attended"), w["out"]), stream, "out")

        h = normalized(x, weights["mlp_norm"])
        up = constrain(h @ w["up"], features)
        h = jax.nn.silu(constrain(h @ w["gate"], features)) * up if model.gated_mlp else jax.nn.gelu(up)
        x += constrain(h @ w["down"], stream, "down")
        return constrain(x, stream), None

    def loss(params, tokens):
        x = constrain(constrain(params["embedding"], P("tensor"))[tokens[:, :-1]], rows)
        if not model.rotary:
            x += params["positions"]
        x, _ = jax.lax.scan(layer, constrain(x.astype(dtype), stream), params["layers"], unroll=not scan)
        unembedding = params["embedding" if model.tied_embedding else "unembedding"].astype(dtype)
        logits = constrain(normalized(x, params["norm"]) @ unembedding.T, features).astype(jnp.float32)
        right = jnp.sum(logits, axis=-1, where=tokens[:, 1:, None] == jnp.arange(model.vocab))
        return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - right)

    if remat != "none":
        layer = jax.checkpoint(layer, policy=REMAT[remat], prevent_cse=not scan)
    return loss


def accumulated(loss, replicas, params, tokens):
    """The mean loss and gradient over micro-batches. Each replica adds up its own, and they meet once, at the end."""
    of_each_replica = jax.vmap(jax.value_and_grad(loss), in_axes=(None, 0), spmd_axis_name="data")

    def add(total, micro_batch):
        return jax.tree.map(jnp.add, total, of_each_replica(params, micro_batch)), None

    zeros = jax.tree.map(lambda x: jnp.zeros((replicas, *jnp.shape(x))), (0.0, params))
    total, _ = jax.lax.scan(add, zeros, tokens.reshape(len(tokens), replicas, -1, tokens.shape[-1]))
    return jax.tree.map(lambda x: x.mean(axis=0) / len(tokens), total)


def build(
    mesh,
    model=None,  # fields of Model
    seq=None,  # tokens in a sequence
    remat="full",  # a key of REMAT; true is "full" and false is "none"
    accumulate=1,  # micro-batches in a step
    attention="xla",  # or "cudnn", on GPUs
    scan=True,  # false unrolls the layers
    sequence_parallel=False,  # between the matmuls, `tensor` shards the sequence
    split_optimizer=False,  # `data` shards AdamW's moments too, as in ZeRO's first stage
    pinned=True,  # false leaves the activations' sharding to XLA
    dtype="bfloat16",  # of the activations and matmuls
):
    if not isinstance(model or {}, dict):
        raise ValueError(f"params.model is {model!r}; name a file of conf/model with +model={model}")
    model = Model(**(model or {}))
    seq = model.context if seq is None else seq
    remat = {True: "full", False: "none"}.get(remat, remat)
    for name, value, choices in [
        ("remat", remat, list(REMAT)),
        ("attention", attention, ["xla", "cudnn"]),
        ("dtype", dtype, ["bfloat16", "float32"]),
    ]:
        if value not in choices:
            raise ValueError(f"params.{name} is {value!r}; choose from {', '.join(choices)}")
    for name, value in [("seq", seq), ("accumulate", accumulate)]:
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"params.{name} is {value!r}; give a whole number from 1 up")

    def make_inputs(size):
        if size % accumulate:
            raise ValueError(f"{size} sequences do not make {accumulate} equal micro-batches")
        keys = iter(jax.random.split(jax.random.key(0), 16))
        params = weights_of(model, seq, None, lambda shape, _: jax.random.normal(next(keys), shape) * scale)
        tokens = jax.random.randint(jax.random.key(1), (accumulate, size // accumulate, seq + 1), 0, model.vocab)
        return params, OPTIMIZER.init(params), tokens

    def fn(params, state, tokens):
        if accumulate == 1:
            loss, gradients = jax.value_and_grad(loss_over(("data", "fsdp")))(params, tokens[0])
        else:
            loss, gradients = accumulated(loss_over("fsdp"), mesh.shape["data"], params, tokens)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}

    def loss_over(batch):
        return make_loss(model, batch, remat, attention, scan, sequence_parallel, pinned, dtype)

    scale = model.d_model**-0.5
    weights = weights_of(model, seq, "fsdp", lambda _, spec: spec)
    moments = weights_of(model, seq, ("fsdp", "data") if split_optimizer else "fsdp", lambda _, spec: spec)
    state = (P(), (optax.ScaleByAdamState(count=P(), mu=moments, nu=moments), P(), P()))
    return {
        "make_inputs": make_inputs,
        "fn": fn,
        "in_specs": (weights, state, P(None, ("data", "fsdp"))),
        "out_specs": (weights, state, P()),
        "work": lambda size: {"tokens": size * seq},
    }
