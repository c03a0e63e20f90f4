"""`halo`, `stencil`, and `update_slice` with a start for each row, against NumPy."""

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

EXAMPLES = 12
MODES = ["constant", "wrap", "edge", "reflect", "symmetric"]


def padded(x, widths, modes, value, pad=np.pad):
    for axis, mode in enumerate(modes):
        along = [widths[axis] if other == axis else (0, 0) for other in range(x.ndim)]
        x = pad(x, along, mode, **({"constant_values": value} if mode == "constant" else {}))
    return x


@settings(max_examples=EXAMPLES)
@given(generators())
def test_each_shard_of_a_halo_is_its_window_of_the_padded_array(rng):
    sharding = any_sharding(rng, int(rng.integers(1, 4)))
    x = values(rng, even_shape(rng, sharding), pick(rng, DTYPES))
    widths, modes, value = (
        rng.integers(0, 7, (x.ndim, 2)).tolist(),
        rng.choice(MODES, x.ndim).tolist(),
        pick(rng, [0, 1]),
    )
    expected = padded(x, widths, modes, value)
    for axis, count in enumerate(blocks(sharding)):
        length = x.shape[axis] // count
        expected = expected.take((length * np.arange(count)[:, None] + range(length + sum(widths[axis]))).ravel(), axis)

    def exchange(given, x):
        return ops.halo(x, widths, modes, constant_values=value, sharding=given)

    assert_same(call_somehow(rng, exchange, sharding, jax.device_put(x, sharding)), expected, sharding)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("mode", ["constant", "wrap", "reflect"])
def test_a_stencil_and_its_gradients_are_those_of_the_padded_array(mode, kind):
    rng, sharding = np.random.default_rng(0), NamedSharding(mesh_of(4, 2, kind=kind), P("x", "y"))
    fields, scale = {"u": values(rng, (8, 6)), "v": values(rng, (8, 6))}, values(rng, (6,))

    def loss(apply, fields, scale, rate):
        def corners(p, scale):
            return rate * p["u"][:-6, 6:] * p["v"][6:, :-6] + scale * p["u"][3:-3, 3:-3]

        return (apply(corners, fields, scale) ** 2).sum()

    def ours(fn, *arrays):
        return ops.stencil(fn, *arrays, width=3, mode=mode, constant_values=2, sharding=sharding)

    def plain(fn, fields, scale):
        return fn(jax.tree.map(lambda x: padded(x, [(3, 3)] * 2, [mode] * 2, 2, jnp.pad), fields), scale)

    differentiated = jax.jit(jax.value_and_grad(loss, (1, 2, 3)), static_argnums=0)
    expected = differentiated(plain, fields, scale, 2.0)
    with jax.set_mesh(sharding.mesh):
        actual = differentiated(ours, jax.device_put(fields, sharding), scale, 2.0)
    jax.tree.map(assert_same, actual, expected)


def test_an_eager_stencil_compiles_once_and_keeps_the_sharding_and_type():
    def difference(padded, rate):
        return rate * (padded[1:] - padded[:-1])

    x = jax.device_put(np.arange(8).astype(jnp.bfloat16), rows())
    assert_same(ops.stencil(difference, x, 2.0, width=(1, 0)), np.array([0] + [2] * 7, jnp.bfloat16), rows())
    with compilations() as seen:
        ops.stencil(difference, x, 3.0, width=(1, 0))
    assert not seen


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ops.halo(x, -1), "width=-1"),
        (lambda x: ops.halo(x, [1, 2, 3]), "each of 2 axes"),
        (lambda x: ops.halo(x, 1, "periodic"), "wrap"),
        (lambda x: ops.stencil(lambda p: p, x, width=1), "take the padding off"),
        (lambda x: ops.stencil(lambda p, c: p, x, np.ones((3, 2)), width=0), "does not broadcast"),
        (lambda x: ops.stencil(lambda p: p, (x, np.ones((4, 2))), width=0), "sharded alike"),
        (lambda x: ops.update_slice(x, x[:, :1], np.zeros(3, int), axis=1), "batch_axis=0 has length 8"),
        (lambda x: ops.update_slice(x, np.ones((4, 1), np.float32), np.zeros(8, int), axis=1), "only in axis 1"),
    ],
)
def test_a_mistake_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call(jax.device_put(np.ones((8, 2), np.float32), rows()))


@settings(max_examples=EXAMPLES)
@given(generators())
def test_a_start_for_each_row_is_a_mapped_update(rng):
    sharding = any_sharding(rng, int(rng.integers(2, 4)))
    x = values(rng, even_shape(rng, sharding), pick(rng, DTYPES))
    axis, batch_axis = rng.permutation(x.ndim)[:2].tolist()
    length, count = x.shape[axis], int(rng.integers(x.shape[axis] + 1))
    v = values(rng, (*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype.type)
    starts = rng.integers(-length - 2, length + 2, x.shape[batch_axis]).astype(pick(rng, [np.int8, np.int64]))
    expected = x.copy()
    for row, start in enumerate(np.clip(starts + length * (starts < 0), 0, length - count)):
        source, target = (np.moveaxis(each, (batch_axis, axis), (0, 1)) for each in (v, expected))
        target[row, start : start + count] = source[row]

    def write(given, *arrays):
        return ops.update_slice(*arrays, axis=axis, batch_axis=batch_axis, sharding=given)

    assert_same(call_somehow(rng, write, sharding, jax.device_put(x, sharding), v, starts), expected, sharding)
