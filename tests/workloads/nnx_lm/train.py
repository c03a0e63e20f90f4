"""An ordinary training script: it runs until it is stopped, and evaluates now and then."""

import argparse
import functools
import itertools

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from lm import config, model, train

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--dtype", default="bfloat16")
args = parser.parse_args()

c = config.Config(dtype=args.dtype)
jax.set_mesh(mesh := Mesh(np.array(jax.devices()).reshape(-1, args.tensor), ("data", "model")))
specs = train.state_specs(jax.eval_shape(lambda: train.init(c)))
graph, update = nnx.graphdef(nnx.eval_shape(lambda: model.LM(c, nnx.Rngs(0)))), train.make_step(c)


@functools.partial(jax.jit, out_shardings=specs)
def initialise():
    return train.init(c)


@functools.partial(jax.jit, donate_argnames="state", out_shardings=(specs, P()))
def train_step(state, *, batch, key):
    return update(state, batch, key)


@jax.jit
def evaluate(params, tokens):
    logits = nnx.merge(graph, params)(tokens[:, :-1], jax.random.key(0)).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


rng = np.random.default_rng(0)
held_out = jax.device_put(rng.integers(c.vocab, size=(16 * args.batch, c.seq_len + 1)), NamedSharding(mesh, P("data")))
state = initialise()
for step in itertools.count():
    if step % 2 == 0:
        print(f"step {step}: held-out loss", *(f"{evaluate(state['params'], held_out):.3f}" for _ in range(4)))
    tokens = rng.integers(c.vocab, size=(c.accum, args.batch, c.seq_len + 1))
    batch = jax.device_put(tokens, NamedSharding(mesh, P(None, "data")))
    state, loss = train_step(state, batch=batch, key=jax.random.key(step))
    print(f"step {step}: loss {loss:.3f}")
