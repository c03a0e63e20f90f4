import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ops.drawing import (
    DTYPES,
    any_context,
    any_sharding,
    assert_same,
    blocks,
    call_somehow,
    compilations,
    even_shape,
    generators,
    pick,
    rows,
    values,
)

from pipeline import ops
from pipeline.ops.routing import schedule


def any_case(rng, dtypes):
    sharding = any_sharding(rng, int(rng.integers(1, 4)))
    shape = even_shape(rng, sharding)
    axis = int(np.argmax(blocks(sharding))) if rng.random() < 0.8 else int(rng.integers(len(shape)))
    lengths = blocks(sharding)[axis] * rng.integers(0, 6, rng.integers(1, 5))
    parts = [values(rng, (*shape[:axis], n, *shape[axis + 1 :]), pick(rng, dtypes)) for n in lengths]
    return sharding, parts, axis - pick(rng, [0, len(shape)])


@settings(max_examples=15)
@given(generators())
def test_equals_unsharded_concatenate(rng):
    sharding, parts, axis = any_case(rng, [pick(rng, DTYPES), pick(rng, DTYPES)])

    def join(sharding, parts):
        return ops.concatenate(parts, axis=axis, sharding=sharding)

    joined = call_somehow(rng, join, sharding, jax.device_put(parts, sharding))
    assert_same(joined, jnp.concatenate(parts, axis), sharding)


@settings(max_examples=4)
@given(generators())
def test_gradient_is_the_cotangent_split_up(rng):
    sharding, parts, axis = any_case(rng, [np.float32])
    weights = [values(rng, part.shape) for part in parts]

    def loss(parts):
        return (ops.concatenate(parts, axis=axis, sharding=sharding) * np.concatenate(weights, axis)).sum()

    with any_context(rng, sharding.mesh):
        jax.tree.map(assert_same, jax.jit(jax.grad(loss))(jax.device_put(parts, sharding)), weights)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(2, 16))
def test_the_schedule_sends_every_row_once_and_nothing_else(block_lengths, devices):
    rounds = schedule([(source, n * devices) for source, n in enumerate(block_lengths)], devices)
    block, arrived = sum(block_lengths), []
    for transfers in rounds:
        assert [t.sender for t in transfers] == sorted(t.receiver for t in transfers) == list(range(devices))
        assert len({t.count for t in transfers}) == 1
        for t in transfers:
            origin = devices * sum(block_lengths[: t.source]) + t.sender * block_lengths[t.source] + t.read_at
            assert origin == t.receiver * block + t.write_at
            arrived += range(origin, origin + t.count)
    assert sorted(arrived) == list(range(block * devices))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_parts_need_not_split_evenly_if_the_result_does(kind):
    whole, sharding = np.arange(24, dtype=np.float32), rows(kind=kind)
    joined = ops.concatenate([whole[:3], jax.device_put(whole[3:15], sharding), jnp.asarray(whole[15:])])
    assert_same(joined, whole, sharding)


def test_a_second_call_compiles_nothing():
    x = jax.device_put(np.arange(8), rows())
    ops.concatenate([x, x])
    with compilations() as compiled:
        ops.concatenate([x, x])
    assert not compiled


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda x: ops.concatenate([]), "at least one"),
        (lambda x: ops.concatenate([x, np.ones((4, 3))]), "only along axis 0"),
        (lambda x: ops.concatenate([x, np.ones((1, 4))]), "ops.shard"),
        (lambda x: jax.jit(lambda x: ops.concatenate([x, x]))(x), "pass sharding="),
        (lambda x: ops.concatenate([x, jax.device_put(x, NamedSharding(rows().mesh, P(None, "x")))]), "differently"),
    ],
)
def test_misuse_says_what_to_do(misuse, advice):
    with pytest.raises(ValueError, match=advice):
        misuse(jax.device_put(np.zeros((8, 4), np.float32), rows()))
