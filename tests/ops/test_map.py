import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from jax.experimental import io_callback
from ops.drawing import any_context, any_mesh, assert_same, compilations, generators, mesh_of, pick, rows, values

from pipeline import ops

both_schedules = pytest.mark.parametrize("schedule", ["static", "queue"])
TWO = jax.devices()[:2]


def collatz_steps(n):
    """Never ends for 0, so padding with zeros would hang."""

    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    return jax.lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def of_item(item):
    return {
        "steps": collatz_steps(item["n"]),
        "pair": (item["row"] * 2, item["row"].sum() > 0),
        "fixed": jnp.ones(2),
    }


@settings(max_examples=10)
@given(generators())
def test_equals_vmap(rng):
    count, mesh = int(rng.integers(0, 30)), any_mesh(rng)
    xs = {"n": rng.integers(1, 20, count), "row": pick(rng, [np.asarray, jnp.asarray])(values(rng, (count, 3)))}
    schedule, chunk_size = pick(rng, ["static", "queue"]), pick(rng, [None, 1, 2, 3, 100])
    devices = pick(rng, [None, mesh, list(mesh.devices.flat)])

    def run(xs):
        return ops.map(of_item, xs, devices=devices, schedule=schedule, chunk_size=chunk_size)

    expected = jax.jit(jax.vmap(of_item))(xs)
    with any_context(rng, mesh):
        actual = (jax.jit(run) if schedule == "static" and rng.random() < 0.5 else run)(xs)
    jax.tree.map(assert_same, actual, expected)


@settings(max_examples=4)
@given(generators())
def test_static_has_gradients_for_items_and_for_what_fn_closes_over(rng):
    mesh, chunk_size = any_mesh(rng), pick(rng, [None, 1, 2])
    xs, weights = 1 + abs(values(rng, (rng.integers(1, 20), 3))), values(rng, (3,))

    def gradient(mapper):
        return jax.jit(jax.grad(lambda xs, w: mapper(lambda x: jnp.log(x) @ w, xs).sum(), (0, 1)))(xs, weights)

    expected = gradient(lambda fn, xs: jax.vmap(fn)(xs))
    with any_context(rng, mesh):
        actual = gradient(lambda fn, xs: ops.map(fn, xs, devices=mesh, chunk_size=chunk_size))
    jax.tree.map(lambda a, b: assert_same(a, b, rtol=1e-5), actual, expected)


@both_schedules
def test_no_items(schedule):
    assert_same(ops.map(lambda x: x[:2] > 0, np.zeros((0, 3)), schedule=schedule), np.zeros((0, 2), bool))


@both_schedules
def test_random_keys_go_in_and_come_out(schedule):
    keys = jax.random.split(jax.random.key(0), 5)
    actual = ops.map(jax.random.split, keys, devices=TWO, schedule=schedule)
    assert_same(jax.random.key_data(actual), jax.random.key_data(jax.vmap(jax.random.split)(keys)))


@both_schedules
def test_the_callers_settings_apply(schedule):
    with jax.enable_x64(True):
        xs = 1 + np.arange(3) * 1e-12
        assert_same(ops.map(jnp.negative, xs, devices=TWO, schedule=schedule), -xs)


@both_schedules
def test_a_second_call_compiles_nothing(schedule):
    ops.map(jnp.sin, np.arange(5.0), devices=TWO, schedule=schedule)
    with compilations() as compiled:
        ops.map(jnp.sin, np.arange(5.0), devices=TWO, schedule=schedule)
    assert not compiled


@both_schedules
def test_exceptions_reach_the_caller(schedule):
    def while_tracing(x):
        raise KeyError("no such column")

    def check(x):
        if x == 3:
            raise RuntimeError("item 3 is bad")
        return x

    def while_running(x):
        return jax.pure_callback(check, x, x)

    with pytest.raises(KeyError, match="no such column"):
        ops.map(while_tracing, np.arange(5), devices=TWO, schedule=schedule)
    # In a thread of its own, since JAX raises a failed callback again at that thread's next effects barrier.
    with ThreadPoolExecutor(1) as caller, pytest.raises(Exception, match="item 3 is bad"):
        caller.submit(ops.map, while_running, np.arange(5), devices=TWO, schedule=schedule, chunk_size=1).result()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ops.map")]


@both_schedules
def test_what_fn_closes_over_is_freed_with_it(schedule):
    class Model:
        def apply(self, x):
            return x + 1

    model = Model()
    alive = weakref.ref(model)
    assert ops.map(model.apply, np.arange(2), devices=TWO, schedule=schedule).tolist() == [1, 2]
    del model
    gc.collect()
    assert alive() is None


def test_fn_may_close_over_an_array_on_explicit_axes():
    xs = np.arange(14, dtype=np.float32).reshape(7, 2)
    with jax.set_mesh(mesh_of(4, kind=jax.sharding.AxisType.Explicit)):
        weights = jnp.ones(2)
        assert_same(jax.grad(lambda w: ops.map(lambda x: x @ w, xs, chunk_size=1).sum())(weights), xs.sum(0))
        with pytest.raises(ValueError, match=r"np\.asarray"):
            ops.map(lambda x: x @ weights, xs, schedule="queue")


def test_a_free_device_takes_the_next_chunk():
    """Item 0 holds its device until the last item has run, which only the other device can bring about."""
    last_ran = threading.Event()

    def visit(item):
        if item == 9:
            last_ran.set()
        return np.bool_(item != 0 or last_ran.wait(30))

    def fn(item):
        return io_callback(visit, jax.ShapeDtypeStruct((), bool), item)

    assert ops.map(fn, np.arange(10), devices=TWO, schedule="queue", chunk_size=1).tolist() == [True] * 10


def test_chunk_size_bounds_memory():
    def temporaries(chunk_size):
        def run(xs):
            return ops.map(lambda x: jnp.sort(jnp.outer(x, x).ravel())[7], xs, devices=TWO, chunk_size=chunk_size)

        xs = jax.ShapeDtypeStruct((200, 64), np.float32, sharding=rows(2))
        return jax.jit(run).lower(xs).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(4) < temporaries(None) / 10


@pytest.mark.parametrize(
    ("misuse", "error", "advice"),
    [
        (lambda: ops.map(abs, np.ones(3), schedule="dynamic"), ValueError, "'static' or 'queue'"),
        (lambda: ops.map(abs, np.ones(3), chunk_size=0), ValueError, "at least 1"),
        (lambda: ops.map(abs, (np.ones(3), np.ones(4))), ValueError, "leading axis"),
        (lambda: ops.map(abs, [1, 2, 3]), ValueError, "stack a list"),
        (lambda: ops.map(abs, np.ones(3), devices=TWO * 2), ValueError, "distinct devices"),
        (lambda: jax.jit(lambda x: ops.map(abs, x, schedule="queue"))(np.ones(3)), TypeError, "outside jit"),
    ],
)
def test_misuse_says_what_to_do(misuse, error, advice):
    with pytest.raises(error, match=advice):
        misuse()
