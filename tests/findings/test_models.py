"""Real models: no false alarm, and the two tables."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import pipeline
from pipeline.findings.fixes.trials import FixTrials
from support.needs import require_gpu_compiler

NNX_LM = Path(__file__).parents[1] / "workloads" / "nnx_lm"


def test_a_flax_model_on_h100s_has_patterns_and_its_memory_by_subtree_and_line(monkeypatch):
    require_gpu_compiler()
    monkeypatch.syspath_prepend(NNX_LM)
    monkeypatch.setattr(FixTrials, "_compiled", lambda *_: pytest.fail("a point with no fix was compiled again"))
    names = runpy.run_path(str(NNX_LM / "bench" / "big.py"))
    options = {key: names[key.upper()] for key in ("in_specs", "out_specs", "donate")}
    shapes = jax.eval_shape(lambda: names["make_inputs"](64))
    record = pipeline.plan(
        names["fn"], *shapes, devices=8, target="h100", mesh={"data": 4, "model": 2}, **options
    ).record
    assert [finding["code"] for finding in record["findings"]] == ["attention_scores"]

    traffic = record["traffic"]
    assert (traffic[0]["pattern"], traffic[0]["mesh_axes"]) == ("tensor_parallel", ["model"])
    assert {(row["pattern"], *row["mesh_axes"]) for row in traffic} >= {
        ("weights_gathered", "data"),
        ("gradient_sum", "data"),
    }
    assert [row["share"] for row in traffic] == sorted((row["share"] for row in traffic), reverse=True)
    assert sum(row["share"] for row in traffic if row["pattern"]) == pytest.approx(1, abs=0.01)

    held = record["memory"]["at_peak"]
    inputs = {part["name"]: part["bytes"] for part in held if part["what"] == "input"}
    assert inputs["state['opt']"] == pytest.approx(2 * inputs["state['params']"], rel=0.001)
    assert sum(part["bytes"] for part in held) == pytest.approx(record["memory"]["per_device_bytes"], rel=0.03)
    lines = [part for part in held if part["source"]]
    assert sum(part["bytes"] for part in lines) > 0.9 * record["memory"]["temporary_bytes"]
    assert lines[0]["source"] == "model.py:28"  # the attention's scores


def test_replicated_moments_of_a_flax_module_get_specs_that_can_be_pasted():
    graph, params = nnx.split(nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
    optimizer = optax.adam(0.1)
    state = {"params": params, "moments": optimizer.init(params)}

    def step(state, x):
        slopes = jax.grad(lambda params: jnp.tanh(nnx.merge(graph, params)(x)).mean())(state["params"])
        updates, moments = optimizer.update(slopes, state["moments"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}

    def findings(**specs):
        return pipeline.plan(step, state, jnp.ones((256, 64)), mesh={"x": 4}, devices=4, **specs).record["findings"]

    weights = jax.tree.map(lambda leaf: P("x") if leaf.ndim == 2 else P(), params)
    (finding,) = findings(in_specs=({"params": weights, "moments": P()}, P("x")))
    assert finding["code"] == "state_replicated"
    assert findings(**eval(f"dict({finding['remedy']})", {"jax": jax, "optax": optax, "P": P, "state": state})) == []
