import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from ops.drawing import (
    DTYPES,
    any_context,
    any_sharding,
    assert_same,
    compilations,
    generators,
    pick,
    rows,
    values,
)

from pipeline import ops

KINDS = ["sum", "mean", "min", "max"]


def any_case(rng, dtype):
    ndim = int(rng.integers(1, 4))
    x = values(rng, rng.integers(1, 12, ndim), dtype)
    axis = pick(rng, [None, int(rng.integers(-ndim, ndim)), tuple(rng.permutation(ndim)[:2].tolist())])
    return x, any_sharding(rng, ndim), {"axis": axis, "keepdims": bool(rng.integers(2))}


@settings(max_examples=14)
@given(generators())
def test_padding_never_counts(rng):
    x, sharding, options = any_case(rng, pick(rng, DTYPES))
    kind, junk = pick(rng, KINDS), values(rng, (), x.dtype.type)

    def use(x):
        padded = ops.shard(x, sharding)
        spoiled = dataclasses.replace(padded, data=jnp.where(padded.mask, padded.data, junk))
        return padded, padded.unpad(), [getattr(one, kind)(**options) for one in (padded, spoiled)]

    source = pick(rng, [x, jnp.asarray(x)])
    with any_context(rng, sharding.mesh):
        padded, unpadded, results = pick(rng, [use, jax.jit(use)])(source)
    assert padded.data.sharding.is_equivalent_to(sharding, x.ndim)
    np.testing.assert_array_equal(np.asarray(padded.data)[np.broadcast_to(padded.mask, padded.data.shape)], x.ravel())
    assert_same(unpadded, x)
    for result in results:
        assert_same(result, getattr(jnp, kind)(x, **options), rtol=1e-6)


@settings(max_examples=6)
@given(generators())
def test_gradients_are_those_without_padding_even_at_ties(rng):
    x, sharding, options = any_case(rng, np.float32)
    kind = pick(rng, KINDS)

    def gradient(wrap):
        return jax.jit(jax.grad(lambda x: jnp.sin(getattr(wrap(x), kind)(**options)).sum()))(x)

    expected = gradient(lambda x: x)
    with any_context(rng, sharding.mesh):
        assert_same(gradient(lambda x: ops.shard(x, sharding)), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_infinities_and_nan_in_the_data_count_and_in_the_padding_do_not(kind):
    for x in np.float32([[np.inf] * 5, [-np.inf] * 5, [np.nan, 1, 2, 3, 4], [1, 2, 3, 4, np.nan], [1, 2, 3, 4, 5]]):
        padded = ops.shard(x, rows())
        spoiled = dataclasses.replace(padded, data=padded.data / padded.mask)
        for one in (padded, spoiled):
            np.testing.assert_array_equal(getattr(one, kind)(), getattr(np, kind)(x))


def test_by_default_fewer_rows_than_devices_go_over_all_devices():
    padded = ops.shard(np.float32([[1, 2], [3, 4], [5, 6]]))
    assert [shard.data.shape for shard in padded.data.addressable_shards] == [(1, 2)] * 8
    assert padded.mask.ravel().tolist() == [True] * 3 + [False] * 5
    assert jax.jit(lambda padded: padded.mean(0))(padded).tolist() == [3, 4]


def test_data_may_be_replaced_by_a_function_of_each_row():
    padded = ops.shard(np.zeros((5, 3), np.float32), rows())
    assert dataclasses.replace(padded, data=jnp.exp(padded.data).sum(1)).sum() == 15
    with pytest.raises(ValueError, match="keep those axes"):
        dataclasses.replace(padded, data=padded.data[:4]).sum()


def test_a_long_bfloat16_mean_accumulates_in_float32():
    assert ops.shard(np.full(4097, 3, jnp.bfloat16), rows()).mean() == 3


def test_no_rows():
    padded = ops.shard(np.zeros((0, 2), np.float32), rows())
    assert padded.sum(0).tolist() == [0, 0]
    assert padded.unpad().shape == (0, 2)
    with pytest.raises(ValueError, match="zero-size"):
        padded.max()


def test_a_second_call_compiles_nothing():
    def use():
        padded = ops.shard(np.arange(5.0), rows())
        return padded.mean(), padded.unpad()

    use()
    with compilations() as compiled:
        use()
    assert not compiled
