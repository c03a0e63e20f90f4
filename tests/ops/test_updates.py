import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ops.drawing import (
    DTYPES,
    any_context,
    any_sharding,
    assert_same,
    call_somehow,
    compilations,
    even_shape,
    generators,
    pick,
    rows,
    values,
)

from pipeline import ops


def any_index(rng, shape):
    """Integers and arrays reach past both ends."""
    points = pick(rng, [(3,), (2, 2), (5,), (1,)])
    entries = []
    for n in shape:
        start, stop = (pick(rng, [None, int(bound)]) for bound in rng.integers(-n - 2, n + 3, 2))
        low, high = sorted(rng.integers(0, n + 1, 2).tolist())
        array = rng.integers(-n - 2, n + 2, pick(rng, [points, points[-1:], ()]))
        options = [slice(None), slice(low, high + 1), slice(start, stop, pick(rng, [1, 2, 3, -1, -2, 5]))]
        entries.append(pick(rng, [*options, int(rng.integers(-n - 1, n + 1)), array]))
    if rng.random() < 0.4:
        low, high = sorted(rng.integers(0, len(shape) + 1, 2))
        entries[low:high] = [Ellipsis]
    if rng.random() < 0.3:
        entries.insert(rng.integers(len(entries) + 1), None)
    return tuple(entries)


def any_update(rng, shape, dtype):
    shape = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.2 else shape
    return values(rng, [1 if rng.random() < 0.15 else n for n in shape], dtype)


def any_placement(rng, update, mesh):
    splittable = [axis for axis, n in enumerate(update.shape) if n and n % mesh.shape["x"] == 0]
    if not splittable or rng.random() < 0.4:
        return update
    return jax.device_put(update, NamedSharding(mesh, P(*[None] * pick(rng, splittable), "x")))


def any_case(rng, dtype):
    sharding = any_sharding(rng, int(rng.integers(1, 4)))
    x = values(rng, even_shape(rng, sharding), dtype)
    index = any_index(rng, x.shape)
    hits = jax.jit(lambda: jnp.zeros(x.shape, int).at[index].add(1))()
    mode = "add" if np.max(hits) > 1 else pick(rng, ["set", "add"])
    update = any_update(rng, jax.eval_shape(lambda x: x.at[index].get(mode="fill"), x).shape, dtype)
    return sharding, x, index, mode, update


@settings(max_examples=30)
@given(generators())
def test_at_equals_unsharded_at(rng):
    sharding, x, index, mode, update = any_case(rng, pick(rng, DTYPES))
    arrays = {place: entry for place, entry in enumerate(index) if isinstance(entry, np.ndarray)}

    def write(sharding, x, update, arrays):
        return getattr(ops.at(x, sharding)[tuple(arrays.get(i, e) for i, e in enumerate(index))], mode)(update)

    placed = jax.device_put(x, sharding), any_placement(rng, update, sharding.mesh)
    method = "max" if mode == "add" and x.dtype == bool else mode  # NumPy's sum of booleans; JAX has none
    expected = jax.jit(lambda x, update: getattr(x.at[index], method)(update))(x, update)
    assert_same(call_somehow(rng, write, sharding, *placed, arrays), expected, sharding)


@settings(max_examples=8)
@given(generators())
def test_at_has_the_gradient_of_unsharded_at(rng):
    sharding, x, index, mode, update = any_case(rng, np.float32)
    weights = values(rng, x.shape)

    def gradient(at):
        return jax.jit(jax.grad(lambda x, v: (getattr(at(x)[index], mode)(v) * weights).sum(), (0, 1)))

    expected = gradient(lambda x: x.at)(x, update)
    with any_context(rng, sharding.mesh):
        actual = gradient(lambda x: ops.at(x, sharding))(jax.device_put(x, sharding), update)
    jax.tree.map(assert_same, actual, expected)


@settings(max_examples=15)
@given(generators())
def test_update_slice_equals_dynamic_update_slice(rng):
    sharding, dtype = any_sharding(rng, int(rng.integers(1, 4))), pick(rng, DTYPES)
    x = values(rng, even_shape(rng, sharding), dtype)
    axis = int(rng.integers(-x.ndim, x.ndim))
    shape = [rng.integers(n + 1) if i == axis % x.ndim or rng.random() < 0.2 else n for i, n in enumerate(x.shape)]
    update = values(rng, shape, dtype)
    start = int(rng.integers(-x.shape[axis] - 3, x.shape[axis] + 4))

    def write(sharding, x, update, start):
        return ops.update_slice(x, update, start, axis=axis, sharding=sharding)

    placed = jax.device_put(x, sharding), any_placement(rng, update, sharding.mesh)
    expected = jax.lax.dynamic_update_slice_in_dim(x, update, start, axis)
    assert_same(call_somehow(rng, write, sharding, *placed, start), expected, sharding)


def test_ones_scattered_into_three_rows_sum_to_six():
    """JAX 0.4.31 gave 2 for this with lax.scatter."""
    x = jax.device_put(np.zeros((8, 2), np.float32), rows(4))
    for index in (np.arange(3), slice(0, 3)):
        assert ops.at(x)[index].set(jnp.ones((3, 2))).sum() == 6
        assert x.at[index].set(jnp.ones((3, 2))).sum() == 6
    numbers = jax.lax.ScatterDimensionNumbers((1,), (0,), (0,))
    assert jax.lax.scatter(x, jnp.arange(3)[:, None], jnp.ones((3, 2)), numbers).sum() == 6


def test_a_start_past_the_end_lands_on_the_last_row():
    """XLA's partitioner loses this update."""
    x, row = np.zeros((16, 8), np.float32), np.full((1, 8), 50, np.float32)
    write = jax.jit(lambda x, start: ops.update_slice(x, row, start, sharding=rows()))
    assert_same(write(jax.device_put(x, rows()), 19), np.concatenate([x[:-1], row]), rows())


@pytest.mark.parametrize(
    ("index", "hit"),
    [
        (jnp.array([-1, 127], jnp.int8), [127, 399]),
        (jnp.array([255, 0], jnp.uint8), [0, 255]),
        (jnp.array([2**32 - 1, 3], jnp.uint32), [3]),
        (np.array([2**32 + 1, -(2**40), 5]), [5]),
        (2**70, []),
        ([], []),
        (np.arange(400) % 150 == 1, [1, 151, 301]),
    ],
)
def test_indices_of_any_type_never_wrap_around(index, hit):
    x = jax.device_put(np.zeros(400, np.int32), rows())
    assert np.flatnonzero(ops.at(x)[index].set(1)).tolist() == hit


def test_new_positions_compile_nothing():
    x = jax.device_put(np.zeros((16, 3), np.float32), rows())

    def write(i):
        return ops.at(x)[i : i + 2].set(1.0), ops.at(x)[i].add(2.0), ops.update_slice(x, np.ones((2, 3), "f"), i)

    with compilations() as first:
        write(0)
    with compilations() as later:
        write(7)
    assert first
    assert not later


def test_arguments_may_live_anywhere():
    x = np.arange(8, dtype=np.float32)
    update = jax.device_put(np.float32([-1, -2]), jax.devices()[7])
    expected = np.float32([0, 1, 2, -1, -2, 5, 6, 7])
    with jax.set_mesh(rows(2).mesh):
        assert_same(ops.at(x, rows())[3:5].set(update), expected, rows())
        assert_same(ops.at(x, P("x"))[3:5].set(update), expected, rows(2))
    assert_same(ops.at(jnp.asarray(x))[3:5].set(update), expected)


def test_grad_works_without_jit():
    x = jax.device_put(np.ones(8, np.float32), rows())
    with jax.set_mesh(rows().mesh):
        gradient = jax.grad(lambda x: ops.at(x, P("x"))[1:4].set(0).sum())(x)
    assert gradient.tolist() == [1, 0, 0, 0, 1, 1, 1, 1]


def test_random_keys_can_be_set():
    keys, new = jax.random.split(jax.random.key(0), 8), jax.random.split(jax.random.key(1), 2)
    for index in (slice(1, 3), np.array([7, 0])):
        updated = ops.at(jax.device_put(keys, rows()))[index].set(new)
        assert_same(jax.random.key_data(updated), jax.random.key_data(keys.at[index].set(new)))


def test_a_lossy_cast_warns_as_in_jax():
    x = jax.device_put(np.full(4, 2**24 + 1, np.int32), rows())
    with pytest.warns(FutureWarning, match="astype"):
        assert ops.at(x)[0].set(1.5).tolist() == [1, *[2**24 + 1] * 3]


@pytest.mark.parametrize(
    ("misuse", "error", "advice"),
    [
        (lambda x: jax.jit(lambda x: ops.at(x)[0].set(1))(x), ValueError, "pass sharding="),
        (lambda x: jax.jit(lambda i: ops.at(x)[i : i + 1].set(1))(0), TypeError, "update_slice"),
        (lambda x: jax.jit(lambda m: ops.at(x)[m].set(1))(np.ones(8, bool)), TypeError, "jnp.where"),
        (lambda x: ops.at(x)[0, 0, 0], IndexError, "too many"),
        (lambda x: ops.at(x)[np.ones(3, bool)], IndexError, "does not match"),
        (lambda x: ops.at(x)[1.0], TypeError, "must be an integer"),
        (lambda x: ops.at(x)[:3].set(np.ones((2, 2), int)), ValueError, "cannot be broadcast"),
        (lambda x: ops.at(x)[:3].add(0.5), TypeError, "astype"),
        (lambda x: ops.at(np.ones(7), rows()), ValueError, "ops.shard"),
        (lambda x: ops.at(x, P("x")), ValueError, "set_mesh"),
        (lambda x: ops.update_slice(x, np.ones((9, 2), int), 0), ValueError, "does not fit"),
        (lambda x: ops.update_slice(x, x, (0, 0)), ValueError, "one integer"),
        (lambda x: ops.update_slice(x, x, 0, axis=2), ValueError, "out of range"),
    ],
)
def test_misuse_says_what_to_do(misuse, error, advice):
    with pytest.raises(error, match=advice):
        misuse(jax.device_put(np.zeros((8, 2), np.int32), rows()))
