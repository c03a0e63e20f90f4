"""In 16 bits and fewer, rounding is never called wrong, and an error is never excused."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline.analysis.comparison.values import Values, compare_values
from pipeline.frontends import functions
from pipeline.program.program import Leaf, type_of
from pipeline.program.replay import evaluate
from pipeline.program.upcast import Upcast, low_precision_types
from support.command import sweep, write
from support.in_process import opened

NUMERICS = Path(__file__).parents[1] / "workloads" / "numerics"
ERRORS = ("shard_times_1p04", "shard_plus_0p1", "all_times_1p03", "zero_small")


@pytest.fixture
def measured(tmp_path):
    def measure(name, *strategies, size=256, limit_bytes=None, **params):
        with opened(NUMERICS / f"{name}.py", tmp_path / "copies", **params) as measure:
            return measure(size, *strategies, limit_bytes=limit_bytes)

    return measure


def with_status(records, status):
    return tuple(name for name, record in records.items() if record["status"] == status)


def test_planted_errors_are_wrong_and_rounding_is_not(measured):
    records = measured("planted", "jit", "in_halves", "other_constants", *ERRORS)
    assert (with_status(records, "ok"), with_status(records, "wrong")) == (tuple(records)[:3], ERRORS)
    check, blunted = records["in_halves"]["check"], records["other_constants"]["check"]
    assert (check["precision"], check["widened_from"], check["note"]) == ("float32", ["bfloat16"], None)
    assert check["upcast_resolution"] < 1e-5 < blunted["upcast_resolution"] < 0.02
    assert "constants" in blunted["note"]
    assert (records["jit"]["check"]["precision"], records["jit"]["check"]["widened_from"]) == ("float32", ["bfloat16"])


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_other_narrow_types_are_widened_too(dtype, measured):
    records = measured("planted", "in_halves", "zero_small", dtype=dtype)
    assert [record["status"] for record in records.values()] == ["ok", "wrong"]


def test_what_goes_wrong_only_in_the_real_types_is_wrong(measured):
    coarser, overflowing = measured("planted", "in_8_bits", "overflowing", dtype="float16").values()
    assert (coarser["status"], "float8_e4m3fn" in coarser["reason"]) == ("wrong", True)
    assert (overflowing["status"], overflowing["check"]["precision"]) == ("wrong", "float16")


@pytest.mark.parametrize(
    "params", [{"reference": "float32"}, {"reference": "numpy"}, {"after": "bits"}, {"host": True}]
)
def test_a_reference_a_bit_cast_or_the_host_excuses_no_error(params, measured):
    records = measured("planted", "in_halves", "shard_times_1p04", **params)
    assert [record["status"] for record in records.values()] == ["ok", "wrong"]


def test_what_cannot_be_traced_says_so_and_is_not_ok_with_an_error(measured):
    records = measured("planted", "in_halves", *ERRORS, "halved", after="host", host=True)
    assert (with_status(records, "ok"), records["halved"]["status"]) == (("in_halves",), "wrong")
    check = records["in_halves"]["check"]
    assert (check["precision"], check["widened_from"], "cannot be traced" in check["note"]) == ("bfloat16", [], True)
    assert check["resolution"] > 0.01


def test_steps_below_the_rounding_of_the_weights_are_checked(measured):
    records = measured("narrow_training", "shard_map", "a_quarter", "too_large")
    assert [record["status"] for record in records.values()] == ["ok", "wrong", "wrong"]


@pytest.mark.parametrize(("mixed", "right"), [(True, ("explicit", "shard_map", "by_hand")), ("pmap", ("pmap",))])
def test_a_gradient_in_mixed_precision_is_right(mixed, right, measured):
    assert with_status(measured("narrow_training", *right, mixed=mixed), "ok") == right


def test_it_is_widened_at_a_smaller_size_where_only_the_real_one_fits(measured):
    need = measured("planted", "jit", size=4096)["jit"]["memory"]["unsharded_bytes"]
    right, wrong = measured("planted", "jit", "all_times_1p03", size=4096, limit_bytes=2 * need).values()
    assert (right["status"], wrong["status"], right["check"]["precision"]) == ("ok", "wrong", "float32")
    assert 1024 <= right["check"]["size"] < 4096


def test_a_tolerance_of_the_users_applies_to_the_real_result(tmp_path):
    text = (NUMERICS / "planted.py").read_text() + '\nTOLERANCE = {"rtol": 0.05, "atol": 0.02}'
    with opened(write(tmp_path / "w.py", text), tmp_path / "copies") as measure:
        within, beyond = measure(256, "all_times_1p03", "zero_small").values()
    assert (within["status"], beyond["status"], within["check"]["precision"]) == ("ok", "wrong", "bfloat16")


def test_ties_and_overflows_of_the_real_types_are_not_wrong(tmp_path):
    text = """
        import jax.numpy as jnp, numpy as np
        from jax.sharding import PartitionSpec as P

        IN_SPECS = (P(None, "x"), P("x"))
        rng = np.random.default_rng(0)
        X, W = rng.normal(size=(512, 64)).astype("float16"), rng.normal(size=(64, 256)).astype("float16")
        make_inputs = lambda size: (X, W)
        fn = lambda x, w: ((x @ w + 64).argmax(1), x * 64 * 1024 / 1024)
        VARIANTS = {"safe": {"fn": lambda x, w: ((x @ w).argmax(1), x * 64)}}
    """
    with opened(write(tmp_path / "w.py", text), tmp_path / "copies") as measure:
        assert measure(64, "safe")["safe"]["status"] == "ok"


TABLE = np.linspace(1, 2, 8).astype(jnp.bfloat16)
PROGRAMS = {
    "while": lambda x: jax.lax.while_loop(lambda c: c.sum() < 50, lambda c: c * 1.5 + x, x),
    "cond": lambda x: jax.lax.cond(x.sum() > 0, jnp.exp, jnp.zeros_like, x),
    "scatter": lambda x: x.at[jnp.array([0, 0, 3])].add(x[:3]).at[jnp.array([1, 2])].max(x[4:6]),
    "windows": jax.grad(lambda x: jax.lax.reduce_window(x * x, -jnp.inf, jax.lax.max, (2,), (2,), "VALID").sum()),
    "reduce": lambda x: jax.lax.reduce(x, x.dtype.type(1), lambda a, b: a * b + a, (0,)),
    "sort": lambda x: jnp.sort(x * x) + jax.lax.top_k(x, 1)[0] + jnp.cumsum(x) + jnp.arange(8, dtype=x.dtype),
    "convolution": lambda x: jnp.convolve(x, x[:3]),
    "remat": jax.grad(lambda x: jax.checkpoint(lambda x: jax.nn.softmax(x * TABLE)[0])(x)),
    "attention": lambda x: jax.nn.dot_product_attention(*[x.reshape(1, 4, 1, 2)] * 3, is_causal=True),
}


def upcast_by(upcast, fn, x):
    program = functions.trace(fn, jax.tree.structure((x,)), [Leaf("x", type_of(x))], None)
    return jax.jit(functools.partial(evaluate, upcast.apply(program).jaxpr))([x])


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_widened_program_is_the_float32_one(name):
    x = np.random.default_rng(0).uniform(size=8).astype(jnp.bfloat16)
    upcast = Upcast([x.dtype])
    in_float32 = upcast_by(upcast, PROGRAMS[name], x)[0]
    np.testing.assert_allclose(in_float32, jax.jit(PROGRAMS[name])(x.astype(np.float32)), rtol=1e-5, atol=1e-7)
    assert (in_float32.dtype, upcast.opaque) == (np.float32, set())


def test_random_numbers_and_callbacks_keep_their_types():
    def fn(x):
        return jax.random.uniform(jax.random.key(0), x.shape, x.dtype), jax.pure_callback(np.negative, x, x)

    x, upcast = np.arange(8).astype(jnp.bfloat16), Upcast([np.dtype(jnp.bfloat16)])
    assert low_precision_types(jax.make_jaxpr(fn)(x)) == {x.dtype}
    for wide, real in zip(upcast_by(upcast, fn, x), jax.jit(fn)(x), strict=True):
        np.testing.assert_array_equal(wide, real.astype(np.float32), strict=True)
    assert upcast.opaque == {"pure_callback"}


def test_several_processes_widen_together(tmp_path):
    text = (NUMERICS / "planted.py").read_text() + "\nper_shard = jnp.matmul"
    strategies = "strategy=pmap,other_constants,shard_times_1p04"
    ran = sweep(
        f"workload={write(tmp_path / 'w.py', text)}", strategies, "devices=4", "processes=2", "size=64", cwd=tmp_path
    )
    points = {point["strategy"]: point for point in ran.points()}
    assert [points[name]["status"] for name in strategies[9:].split(",")] == ["ok", "ok", "wrong"], ran
    assert {point["check"]["precision"] for point in points.values()} == {"float32"}
    with opened(tmp_path / "w.py", tmp_path / "copies") as measure:
        assert compare_values(measure(64, devices=1)["jit"], points["pmap"]) == Values()
