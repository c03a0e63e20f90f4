"""Parameters, optimizer state, data and successors, told by the flow of data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from pipeline.frontends import functions
from pipeline.program.program import Leaf, type_of
from pipeline.program.roles import roles
from support.nestings import mesh

A = np.ones((8, 8), np.float32)  # one shape for all, so that shapes tell nothing
PARAMS = {"a": A, "b": A}


def told(fn, *arguments):
    """The arguments that hold parameters, optimizer state and data, and the successors."""
    leaves, tree = jax.tree.flatten(arguments)
    program = functions.trace(fn, tree, [Leaf("", type_of(leaf)) for leaf in leaves], None)
    found, owners = roles(program), program.argument_positions
    kinds = [found.parameters, found.optimizer_state, found.data]
    whole = [{owners[n] for n in kind} for kind in kinds]
    arrays = {n for n, leaf in enumerate(leaves) if leaf.dtype == np.float32}  # a counter need not be of any use
    assert [{n for n in arrays if owners[n] in each} for each in whole] == [arrays & kind for kind in kinds]
    return *whole, found.successors


def same_places(count):
    return {n: n for n in range(count)}


def predict(params, x):
    return jnp.tanh(x @ params["a"] + params["b"])


def loss(params, statistics, x):
    hidden = predict(params, x - statistics)
    return (hidden**2).mean(), 0.9 * statistics + 0.1 * hidden


def train(optimizer, state, x, reduce=lambda grads: grads):
    params, moments, statistics, count = state
    grads, statistics = jax.grad(loss, has_aux=True)(params, statistics, x)
    updates, moments = optimizer.update(reduce(grads), moments, params)
    return optax.apply_updates(params, updates), moments, statistics, count + 1


AROUND = {
    "plain": lambda step, state: step(state),
    "jit": lambda step, state: jax.jit(step)(state),
    "unrolled": lambda step, state: step(step(state)),
    "scan": lambda step, state: lax.scan(lambda state, _: (step(state), None), state, length=3)[0],
    "while": lambda step, state: lax.while_loop(lambda state: state[3] < 3, step, state),
    "cond": lambda step, state: lax.cond(state[3] < 3, step, lambda state: state, state),
    "shard_map": lambda step, state: jax.shard_map(step, mesh=mesh(), in_specs=P(), out_specs=P())(state),
}
OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)),
    "flat_momentum": optax.flatten(optax.sgd(0.1, 0.9)),
    "muon": optax.contrib.muon(0.1),
}


@pytest.mark.parametrize(
    ("around", "name"), [*((around, "adamw") for around in AROUND), ("scan", "flat_momentum"), ("plain", "muon")]
)
def test_a_training_step(around, name):
    def fn(params, moments, statistics, count, x):
        return AROUND[around](lambda state: train(OPTIMIZERS[name], state, x), (params, moments, statistics, count))

    state = PARAMS, jax.eval_shape(OPTIMIZERS[name].init, PARAMS), A, np.int32(0)
    assert told(fn, *state, A) == ({0}, {1}, {4}, same_places(len(jax.tree.leaves(state))))


@pytest.mark.parametrize("rollout_first", [True, False])
def test_an_epoch_of_rollouts_and_updates_under_pmap(rollout_first):
    optimizer = optax.adam(0.1)

    def rollout(params, environment):
        return lax.scan(lambda state, _: (state + predict(params, state), state), environment, length=2)

    def iteration(carry, _):
        state, environment, key = carry
        key, noise = jax.random.split(key)
        moved, seen = rollout(state[0], environment + jax.random.normal(noise, A.shape))

        def update(state, x):
            return train(optimizer, state, x, lambda grads: lax.pmean(grads, "i")), None

        state = lax.scan(update, state, seen)[0]
        return (state, moved if rollout_first else rollout(state[0], environment)[0], key), None

    def epoch(params, moments, statistics, count, environment, key):
        return lax.scan(iteration, ((params, moments, statistics, count), environment, key), length=2)[0]

    state = PARAMS, jax.eval_shape(optimizer.init, PARAMS), A, np.int32(0), A, np.zeros(2, np.uint32)
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((8, *x.shape), x.dtype), state)
    assert told(jax.pmap(epoch, "i"), *stacked) == ({0}, {1}, set(), same_places(len(jax.tree.leaves(state))))


def test_a_returned_gradient_is_no_successor():
    gradient = jax.value_and_grad(lambda params, x: predict(params, x).sum())
    assert told(gradient, PARAMS, A) == ({0}, set(), {1}, {})


def test_a_target_network_a_loss_scale_and_a_metric_train_nothing():
    def step(w, target, scale, temperature, x):
        grad = jax.grad(lambda w: scale * ((x @ w - x @ target) ** 2).sum() / temperature)(w) / scale
        new = w - 0.1 * grad
        scale = jnp.where(jnp.isfinite(grad).all(), 2 * scale, scale / 2)
        return jnp.linalg.norm(grad), scale, 0.99 * target + 0.01 * new, new

    assert told(step, A, A, np.float32(1), np.float32(1), A) == ({0}, set(), {3, 4}, {0: 3, 1: 2, 2: 1})


def test_an_update_through_a_reference():
    def step(w, x):
        held = jax.new_ref(w)
        held[...] -= jax.grad(lambda w: (x @ w).sum() ** 2)(held[...])
        return jax.freeze(held)

    assert told(step, A, A) == ({0}, set(), {1}, {0: 0})


def test_a_simulation_has_state_and_no_parameters():
    def step(field, filter):
        return jnp.fft.irfft(jnp.fft.rfft(field) * filter)

    assert told(step, A, A[:, :5]) == (set(), set(), {1}, {0: 0})
