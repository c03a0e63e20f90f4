"""A search's answer as code, pasted as a user would; and the layouts that it is never worse than."""

import runpy
import textwrap

import jax
import jax.numpy as jnp
import pytest
from jax import P

import pipeline
from support.needs import require_gpu_compiler

MODEL = """
import jax, jax.numpy as jnp

def dense(x, w):
    return x @ w.astype(x.dtype)

@jax.checkpoint
def layer(h, w):
    hidden = jax.nn.gelu(dense(h, w["up"]))
    return h + dense(hidden, w["down"]), None

def step(params, tokens):
    def loss(params):
        h = params["table"][tokens].astype(jnp.bfloat16)
        h, _ = jax.lax.scan(layer, h, params["layers"])
        logits = jnp.einsum("btd,vd->btv", h, params["table"].astype(h.dtype))
        return jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1).mean()

    value, slopes = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, slopes), value
"""


@pytest.fixture(autouse=True)
def _compiler():
    require_gpu_compiler()


def shape(*lengths, dtype="float32"):
    return jax.ShapeDtypeStruct(lengths, dtype)


def seconds(result):
    return result.record["predicted"]["time_s"]


def test_pasting_the_answer_gives_its_plan_and_the_specs_alone_do_not(tmp_path):
    (path := tmp_path / "model.py").write_text(MODEL)
    layers = {"up": shape(96, 8192, 32768), "down": shape(96, 32768, 8192)}
    arguments = {"params": {"table": shape(32768, 8192), "layers": layers}, "tokens": shape(32, 8192, dtype="int32")}
    options = {"devices": 8, "target": "h100"}
    (best,) = pipeline.search(runpy.run_path(str(path))["step"], *arguments.values(), donate=0, keep=1, **options)
    assert best.record["mesh"].keys() <= {"data", "fsdp", "tensor"}
    exec(best.code, pasted := {"jax": jax, **arguments})

    def planned(text):
        (edited := tmp_path / f"model_{len(text)}.py").write_text(text)
        step = jax.jit(runpy.run_path(str(edited))["step"], **pasted["options"])
        return pipeline.plan(step, *arguments.values(), mesh=dict(pasted["mesh"].shape), **options)

    lines = MODEL.split("\n")
    for edit in best.record["layout"]["constraints"]:
        number = int(edit["source"].rpartition(":")[2]) - 1
        assert edit["new"] in best.code
        lines[number] = lines[number].replace(edit["old"], edit["new"], 1)
    constrained, bare = planned("\n".join(lines)), planned(MODEL)
    assert [leaf["spec"] for leaf in constrained.record["inputs"]] == [leaf["spec"] for leaf in best.record["inputs"]]
    assert seconds(constrained) == pytest.approx(seconds(best), rel=0.03)
    needs = [each.record["memory"]["per_device_bytes"] for each in (constrained, best, bare)]
    assert needs[0] == pytest.approx(needs[1], rel=0.1)
    assert seconds(bare) > 1.02 * seconds(best) or needs[2] > 1.1 * needs[1]


def test_micro_batches_are_no_slower_than_with_data_parallelism_and_sum_their_gradient_once():
    def step(w, micro):
        slope = jax.grad(lambda w, x: ((jax.nn.gelu(x @ w["up"]) @ w["down"] - x) ** 2).mean())
        zeros = jax.tree.map(jnp.zeros_like, w)
        total, _ = jax.lax.scan(lambda g, x: (jax.tree.map(jnp.add, g, slope(w, x)), None), zeros, micro)
        return jax.tree.map(jnp.subtract, w, total)

    shapes = {"up": shape(1024, 4096), "down": shape(4096, 1024)}, shape(16, 8192, 1024)
    options = {"devices": 8, "target": "h100", "mesh": {"batch": -1}, "in_specs": (P(), P(None, "batch"))}
    (best,) = results = pipeline.search(step, *shapes, keep=1, **options)
    assert seconds(best) <= 1.005 * seconds(results.own)
    assert (best.record["mesh"], best.layout.inputs_only) == ({"batch": 8}, False)
    assert {each["executions"] for each in best.collectives} == {1}


def test_the_programs_own_layout_wins_if_it_is_the_fastest(tmp_path):
    # No class of dimensions says "sum along one dimension, then along the other".
    (path := tmp_path / "sums.py").write_text(
        textwrap.dedent("""
        import jax, jax.numpy as jnp
        def step(x):
            x = jax.lax.with_sharding_constraint(jnp.sort(x, axis=1), jax.P("rows"))
            x = jax.lax.with_sharding_constraint(x, jax.P(None, "rows"))
            return jax.lax.with_sharding_constraint(jnp.sort(x, axis=0), jax.P(None, "rows"))
        """)
    )
    step = runpy.run_path(str(path))["step"]
    options = {"devices": 8, "target": "h100", "mesh": {"rows": -1}, "in_specs": (P("rows"),)}
    (best,) = results = pipeline.search(step, shape(8192, 8192), keep=1, **options)
    assert seconds(best) <= 1.005 * seconds(results.own)
    x = jax.random.normal(jax.random.key(0), (16, 16))
    assert (best.apply(step)(x) == jnp.sort(jnp.sort(x, axis=1), axis=0)).all()
    assert best.layout.as_written == {"x": ["rows", None], "output": [None, "rows"]}
