"""`cumsum`, `top_k` and the Fourier transforms, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from ops.drawing import (
    DTYPES,
    any_sharding,
    assert_same,
    blocks,
    call_somehow,
    compilations,
    even_shape,
    generators,
    mesh_of,
    pick,
    rows,
    values,
)

from pipeline import ops


def any_case(rng, dtypes):
    sharding = any_sharding(rng, int(rng.integers(1, 4)))
    x = values(rng, even_shape(rng, sharding), pick(rng, dtypes))
    axis = int(np.argmax(blocks(sharding))) if rng.random() < 0.8 else int(rng.integers(x.ndim))
    return sharding, x, axis - pick(rng, [0, x.ndim])


def called(rng, operation, sharding, x):
    return call_somehow(rng, lambda given, x: operation(x, sharding=given), sharding, jax.device_put(x, sharding))


def best_first(x, k, axis):
    indices = np.argsort(-x.astype(float), axis, kind="stable").take(np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices.astype(np.int32)


def assert_close(actual, expected, sharding=None):
    scale = max(1, np.abs(expected).max())
    assert_same(actual / float(scale), (expected / scale).astype(actual.dtype), sharding, rtol=2e-6)


@settings(max_examples=10)
@given(generators())
def test_cumsum_equals_numpy(rng):
    sharding, x, axis = any_case(rng, DTYPES)
    dtype = pick(rng, [None, None, np.complex64, bool])
    summed = called(rng, functools.partial(ops.cumsum, axis=axis, dtype=dtype), sharding, x)
    assert_same(summed, np.cumsum(x, axis, dtype or (np.int32 if x.dtype == bool else x.dtype)), sharding)


@settings(max_examples=10)
@given(generators())
def test_top_k_equals_a_stable_sort(rng):
    sharding, x, axis = any_case(rng, [np.float32, np.int32, jnp.bfloat16, np.uint8])
    k = int(rng.integers(x.shape[axis] + 1))
    best = called(rng, functools.partial(ops.top_k, k=k, axis=axis), sharding, x)
    whole = sharding.update(spec=P(*(None if i == axis % x.ndim else names for i, names in enumerate(sharding.spec))))
    for actual, expected in zip(best, best_first(x, k, axis), strict=True):
        assert_same(actual, expected, whole)


@settings(max_examples=10)
@given(generators())
def test_transforms_equal_numpy(rng):
    sharding, x, _ = any_case(rng, [np.float32, np.int32, np.complex64])
    name, norm = pick(rng, ["fftn", "ifftn"]), pick(rng, [None, "ortho", "forward"])
    axes = pick(rng, [None, rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()])
    transformed = called(rng, functools.partial(getattr(ops, name), axes=axes, norm=norm), sharding, x)
    assert transformed.dtype == np.complex64
    assert_close(transformed, getattr(np.fft, name)(x, axes=axes, norm=norm), sharding)


@settings(max_examples=3)
@given(generators())
@pytest.mark.parametrize("name", ["cumsum", "top_k", "fftn"])
def test_gradient_equals_numpy(name, rng):
    sharding, x, axis = any_case(rng, [np.float32])
    if name == "top_k":
        indices = best_first(x, int(rng.integers(1, x.shape[axis] + 1)), axis)[1]
        weights, expected = values(rng, indices.shape), np.zeros_like(x)
        np.put_along_axis(expected, indices, weights, axis)
    else:
        weights = values(rng, x.shape)
        expected = np.fft.fftn(weights).real if name == "fftn" else np.flip(np.flip(weights, axis).cumsum(axis), axis)
    operation = {
        "cumsum": lambda x: ops.cumsum(x, axis, sharding=sharding),
        "top_k": lambda x: ops.top_k(x, weights.shape[axis], axis=axis, sharding=sharding)[0],
        "fftn": lambda x: ops.fftn(x, sharding=sharding).real,
    }[name]
    gradient = jax.grad(lambda x: (operation(x) * weights).sum())
    with jax.set_mesh(sharding.mesh):
        assert_close(pick(rng, [gradient, jax.jit(gradient)])(jax.device_put(x, sharding)), expected)


@pytest.mark.parametrize("length", [8 * 8 * 512, 8 * 4099])
def test_one_long_signal_is_transformed_to_float32_accuracy(length):
    sharding = NamedSharding(mesh_of(2, 4), P(("y", "x")))
    x = np.random.default_rng(0).standard_normal(length, np.float32)
    assert_close(ops.fftn(x, sharding=sharding), np.fft.fft(x.astype(float)), sharding)


def test_blocks_keep_their_order_when_the_mesh_axes_are_named_backwards():
    sharding = NamedSharding(mesh_of(2, 4), P(("y", "x")))
    x = values(np.random.default_rng(0), (64,))
    assert_same(ops.cumsum(x, sharding=sharding), x.cumsum(), sharding)
    jax.tree.map(assert_same, ops.top_k(x, 20, sharding=sharding), best_first(x, 20, 0))


def test_s_pads_and_crops_split_and_whole_axes():
    x = values(np.random.default_rng(0), (8, 5))
    for s in [(12, 4), (4, 7)]:
        assert_close(ops.fftn(x, s, sharding=rows()), np.fft.fftn(x, s, (0, 1)), rows())


def test_cumsum_with_no_axis_flattens():
    x, sharding = np.arange(24, dtype=np.int32).reshape(8, 3), rows(kind=AxisType.Explicit)
    assert_same(ops.cumsum(x, sharding=sharding), np.cumsum(x, dtype=np.int32), sharding)


def test_cumsum_rounds_16_bits_once():
    x = np.random.default_rng(0).integers(0, 99, 256).astype(jnp.bfloat16)
    assert_same(ops.cumsum(x, sharding=rows(8)), np.cumsum(x, dtype=np.float32).astype(x.dtype))


def test_values_that_are_not_finite_stay_in_their_place():
    x = np.array([1, -0.0, 0, np.inf, -np.inf, 2, np.nan, 3], np.float32)
    with np.errstate(invalid="ignore"):
        assert_same(ops.cumsum(x, sharding=rows()), np.cumsum(x))
    jax.tree.map(assert_same, ops.top_k(x, 8, sharding=rows()), tuple(jax.lax.top_k(x, 8)))


def test_a_second_call_compiles_nothing():
    x = jax.device_put(np.arange(20.0), rows())
    for expected in (3, 0):
        with compilations() as compiled:
            ops.cumsum(x), ops.top_k(x, 3), ops.ifftn(x)
        assert len(compiled) == expected


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda x: jax.jit(ops.cumsum)(x), "ops.cumsum cannot know"),
        (lambda x: ops.cumsum(x, 2), "out of range"),
        (lambda x: ops.cumsum(x, sharding=x.sharding.update(spec=P(None, "x"))), "pass axis="),
        (lambda x: ops.top_k(x, 9, axis=0), "from 0 to 8"),
        (lambda x: ops.top_k(np.zeros(7), 1, sharding=x.sharding), "ops.shard"),
        (lambda x: ops.fftn(x, axes=(0, -2)), "twice"),
        (lambda x: ops.fftn(x, (8,), (0, 1)), "each needs"),
        (lambda x: ops.fftn(x, (6, 4)), "cannot shard"),
        (lambda x: ops.fftn(np.zeros(8), (16,), sharding=x.sharding), "pad it first"),
        (lambda x: ops.fftn(x, norm="unit"), "ortho"),
    ],
)
def test_misuse_says_what_to_do(misuse, advice):
    with pytest.raises(ValueError, match=advice):
        misuse(jax.device_put(np.zeros((8, 4), np.float32), rows()))
