"""`pipeline.search`: what it finds for large shapes on H100s is right at small ones on CPU devices."""

import dataclasses
import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pipeline
from pipeline.layouts import Layout, searching
from pipeline.results.records import fits
from pipeline.targets import builtin_target
from support.needs import require_gpu_compiler

UNSPLIT = Path(__file__).parents[2] / "benchmarks" / "unsplit"


def shape(*lengths):
    return jax.ShapeDtypeStruct(lengths, jnp.float32)


def filled(*shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda each: np.asarray(rng.normal(size=each.shape) / 4, each.dtype), shapes)


def assert_right(laid_out, fn, arguments):
    expected = jax.jit(fn)(*arguments)
    for got, wanted in zip(*map(jax.tree.leaves, (laid_out(*jax.device_get(arguments)), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max(), rtol=0)


def step(params, x):
    gradients = jax.grad(lambda p: jnp.mean((jnp.tanh(x @ p["up"]) @ p["down"]) ** 2))(params)
    return jax.tree.map(jnp.subtract, params, gradients)


def inputs(batch, width):
    return {"up": shape(width, 4 * width), "down": shape(4 * width, width)}, shape(batch, width)


def cpu_with(memory):
    return dataclasses.replace(builtin_target("cpu"), device_memory_size=memory, memory_fraction=1.0)


@pytest.fixture(scope="module")
def on_h100s():
    require_gpu_compiler()
    return pipeline.search(
        step, *inputs(2**16, 4096), devices=16, target="h100", donate=0, in_specs=(P(), P(None, "x")), keep=3
    )


def test_the_best_come_first_and_beat_a_poor_layout(on_h100s):
    times = [each.record["predicted"]["time_s"] for each in (*on_h100s, on_h100s.own)]
    assert times == sorted(times)
    assert [each.record["strategy"] for each in on_h100s] == ["found_1", "found_2", "found_3"]
    assert "x:0" in on_h100s[0].layout.split["data"]


def test_state_keeps_its_layout_and_its_buffers(on_h100s):
    for found in on_h100s:
        assert [leaf["spec"] for leaf in found.record["outputs"]] == [e["spec"] for e in found.record["inputs"][:2]]
        assert "donation_unused" not in [finding["code"] for finding in found.findings]


def test_every_layout_is_right_at_another_size_on_other_devices(on_h100s):
    for found in on_h100s:
        assert_right(found.apply(step), step, filled(*inputs(32, 8)))


@pytest.mark.parametrize(
    ("name", "size", "params", "memory", "splits"),
    [
        ("experts", 4, {"experts": 4, "width": 64, "tokens": 8}, None, "params['router']:1"),
        ("convnet", 1, {"side": 128, "channels": 3, "stages": 1}, None, "images:"),
        ("long_sequence", 512, {"width": 8, "layers": 2}, 3 << 20, "x:1"),
    ],
)
def test_experts_rows_and_sequences_come_of_the_one_mechanism(name, size, params, memory, splits):
    spec = importlib.util.spec_from_file_location(name, UNSPLIT / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    arguments = jax.eval_shape(lambda: module.build(None, **params, dtype="float32")["make_inputs"](size))
    (best,) = pipeline.search(module.fn, *arguments, devices=4, target=cpu_with(memory), keep=1)
    assert fits(best.record) is not False
    assert any(each.startswith(splits) for names in best.layout.split.values() for each in names)
    assert_right(best.apply(module.fn), module.fn, filled(*arguments))


def test_an_fft_is_cut_into_slabs_with_one_exchange():
    (best,) = pipeline.search(jnp.fft.rfftn, shape(64, 64, 64), devices=4, keep=1)
    assert [each["kind"] for each in best.collectives] == ["all-to-all"]
    assert_right(best.apply(jnp.fft.rfftn), jnp.fft.rfftn, filled(shape(8, 12, 6)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.fft.irfftn(jnp.fft.rfftn(x) ** 2, x.shape),
        lambda x: jnp.linalg.cholesky(x @ x.mT + jnp.eye(4)),
        lambda x: jax.lax.top_k(x, 2),
    ],
    ids=["fft", "cholesky", "top_k"],
)
def test_what_the_compiler_would_gather_runs_on_each_device(fn):
    laid_out, arguments = Layout({"x": -1}, {"x": ["x:0", "x:1"]}).apply(fn), filled(shape(8, 4, 4))
    assert_right(laid_out, fn, arguments)


def test_a_block_that_is_recomputed_gathers_its_weight_once_each_way():
    def train(weights, x):
        layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None))
        return weights - jax.grad(lambda weights: jax.lax.scan(layer, x, weights)[0].mean())(weights)

    laid_out = Layout({"x": -1}, {"x": ["x:0"]}, {"x": "weights"}).apply(train)
    planned = pipeline.plan(laid_out, shape(3, 512, 512), shape(64, 512), devices=4, in_specs=(P(None, "x"), P("x")))
    assert sum(each["executions"] for each in planned.collectives if each["kind"] == "all-gather") == 2 * 3
    assert_right(laid_out, train, filled(shape(3, 16, 16), shape(8, 16)))


def test_own_constraints_are_set_aside():
    def constrained(x):
        return jax.lax.with_sharding_constraint(jnp.sin(x), P()) + jax.lax.with_sharding_constraint(x, P(None, "data"))

    (best,) = pipeline.search(constrained, shape(4096, 64), devices=4, mesh={"data": -1}, keep=1)
    assert best.collectives == []
    assert_right(best.apply(constrained), lambda x: jnp.sin(x) + x, filled(shape(8, 3)))


def test_a_shard_map_stays_as_it_is():
    def with_sum(x, w):
        return jax.shard_map(lambda y: y - jax.lax.pmean(y, "rows"), in_specs=P("rows"), out_specs=P("rows"))(x @ w)

    def whole(x, w):
        blocks = (x @ w).reshape(4, -1, w.shape[1])
        return (blocks - blocks.mean(0)).reshape(len(x), -1)

    (best,) = pipeline.search(with_sum, shape(4096, 64), shape(64, 64), devices=4, mesh={"rows": -1}, keep=1)
    assert (best.record["mesh"], [each["kind"] for each in best.collectives]) == ({"rows": 4}, ["all-reduce"])
    assert_right(best.apply(with_sum), whole, filled(shape(8, 3), shape(3, 5)))


@pytest.mark.parametrize(
    ("fn", "argument", "said"),
    [(jnp.sin, shape(1009, 7), "divides"), (jnp.sum, shape(), "divides"), (jnp.sum, shape(8), "No sharding improves")],
)
def test_it_says_when_there_is_nothing_to_gain(fn, argument, said):
    best, *_ = results = pipeline.search(fn, argument, devices=4, keep=1)
    assert (best.status, best.layout.split, best.sentence) == ("planned", {}, "mesh data=4; inputs replicated")
    assert said in results.notes[0]
    assert_right(best.apply(fn), fn, filled(argument))


def test_if_nothing_fits_it_gives_the_nearest_miss_and_a_count_that_does():
    search = functools.partial(pipeline.search, jnp.sin, shape(2**20), target=cpu_with(3 << 19))
    (miss,) = results = search(devices=2)
    assert (fits(miss.record), miss.record["memory"]["per_device_bytes"]) == (False, 4 << 20)
    assert "are 8 " in results.notes[-1]
    assert [fits(search(devices=devices)[0].record) for devices in (4, 8)] == [False, True]


def test_the_same_input_gives_the_same_answer():
    first, second = (pipeline.search(jnp.matmul, shape(64, 64), shape(64, 64), devices=8, keep=2) for _ in range(2))
    assert [each.layout for each in first] == [each.layout for each in second]


def test_a_spent_budget_and_ctrl_c_keep_what_was_found(monkeypatch):
    search = functools.partial(pipeline.search, jnp.matmul, shape(64, 64), shape(64, 64), devices=8)
    hurried = search(budget_s=1e-3)
    assert ({each.status for each in hurried}, "budget_s" in hurried.notes[-1]) == ({"planned"}, True)
    assert len(hurried) <= 2
    assert "make_mesh" in hurried[0].code

    def interrupt(found):
        raise KeyboardInterrupt

    monkeypatch.setattr(searching, "_outcome", interrupt)
    interrupted = search()
    assert ([each.status for each in interrupted], "interrupted" in interrupted.notes[-1]) == (["planned"], True)


def test_a_custom_derivative_is_never_dropped_in_silence():
    with pytest.raises(TypeError, match="take the gradient inside"):
        jax.grad(Layout({"x": -1}).apply(lambda x: jax.nn.relu(x).sum()))(jnp.ones(8))


def test_the_update_of_a_reference_is_never_dropped_in_silence():
    total = jax.new_ref(jnp.zeros(8))
    with pytest.raises(TypeError, match="pass its value in"):
        Layout({"x": -1}).apply(lambda x: jax.ref.addupdate(total, ..., x))(jnp.ones(8))


def test_the_options_of_a_functions_own_jit_reach_the_compiler():
    odd = jax.jit(jnp.sin, compiler_options={"no_such_option": True})
    assert "no_such_option" in pipeline.search(odd, shape(8), devices=2, keep=1)[0].record["reason"]
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        Layout({"x": -1}).apply(odd)(jnp.ones(8))


@pytest.mark.parametrize("options", [{"keep": 0}, {"budget_s": -1}, {"devices": 0}, {"donate": 3}, {"target": "h1"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=r"keep|budget_s|devices|donates input 3|h100"):
        pipeline.search(jnp.sin, shape(8), **options)
