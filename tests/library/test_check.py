"""`pipeline.check` and `pipeline.plan` on code as it really is."""

import json
import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline
from pipeline.results.records import Record
from support.needs import require_gpu_compiler

X = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(16, 8)).astype(np.float32)
MESH = Mesh(np.array(jax.devices()[::-1]).reshape(4, 2), ("data", "model"))


def placed(array, *spec, mesh=MESH):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def layer(x, w):
    return jnp.tanh(x @ w)


def gathering(x, w):
    whole = jax.lax.with_sharding_constraint(jnp.tanh(x), NamedSharding(MESH, P()))
    return whole @ w


def specs(result, side):
    return [leaf["spec"] for leaf in result.record[side]]


def test_sharded_arrays_bring_their_mesh_and_specs_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = pipeline.check(layer, placed(X, "data"), placed(W, None, "model")).require(max_sent_bytes=0)
    assert (result.status, result.findings, result.collectives, result.sent_bytes) == ("ok", [], [], 0)
    assert (result.record["mesh"], result.record["size"]) == ({"data": 4, "model": 2}, 64)
    assert specs(result, "inputs") == [["data", None], [None, "model"]]
    assert json.loads(json.dumps(result.record, allow_nan=False)).keys() == Record.__annotations__.keys()
    assert not list(tmp_path.iterdir())


def test_a_jitted_function_brings_its_shardings_and_donation_and_the_caller_keeps_everything():
    def update(x, w, scale):
        jax.config.update("jax_numpy_rank_promotion", "warn")
        return x + layer(x, w) @ w.T * len(scale)

    rows, whole = NamedSharding(MESH, P("data")), NamedSharding(MESH, P())
    jitted = jax.jit(update, in_shardings=(rows, whole), out_shardings=rows, donate_argnums=0, static_argnums=2)
    x, settings = jnp.asarray(X), dict(jax.config.values)
    with jax.set_mesh(MESH):
        result = pipeline.check(jitted, x, W, "abc").require()
        assert jax.sharding.get_mesh() == MESH
    assert specs(result, "inputs") == [["data", None], [None, None]]
    assert result.record["memory"]["per_device_bytes"] - result.record["memory"]["temporary_bytes"] == 1024 + 512
    np.testing.assert_array_equal(x, X)
    assert dict(jax.config.values) == settings


def test_the_failure_of_require_names_the_line():
    result = pipeline.check(gathering, placed(X, "data"), W, expected="output_replicated")
    lines = {f"test_check.py:{gathering.__code__.co_firstlineno + offset}" for offset in (1, 2)}
    (gather,) = result.collectives
    assert (result.status, gather["kind"], gather["source"] in lines) == ("ok", "all-gather", True)
    for bound in ({"no": ["all_gather"]}, {"max_sent_bytes": result.sent_bytes - 1}):
        with pytest.raises(AssertionError, match=gather["source"]):
            result.require(**bound)
    with pytest.raises(ValueError, match="all-gather"):
        result.require(no=["all-gahter"])


def test_bounds_hold_at_their_edge():
    result = pipeline.check(lambda x: x.sum(0), X, in_specs=P("rows"))
    need = result.record["memory"]["per_device_bytes"]
    result.require(no="all-gather", max_sent_bytes=result.sent_bytes, max_memory_bytes=need)
    for broken in ({"no": "all-reduce"}, {"max_memory_bytes": need - 1}):
        with pytest.raises(AssertionError):
            result.require(**broken)


def test_explicit_axes():
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)

    def contract(x, w):
        return jnp.einsum("bi,io->bo", x, w, out_sharding=P("data", None))

    result = pipeline.check(contract, placed(X, "data", "model", mesh=mesh), placed(W, "model", mesh=mesh))
    assert (result.status, result.record["strategy"], result.collectives[0]["mesh_axes"]) == (
        "ok",
        "explicit",
        ["model"],
    )


@pytest.mark.parametrize(("combine", "status"), [(jax.lax.pmean, "ok"), (jax.lax.psum, "wrong")])
def test_a_shard_map_is_never_compared_with_itself(combine, status):
    def mapped(**mesh):
        return jax.shard_map(lambda x: combine(x.mean(), "data"), in_specs=P("data"), out_specs=P(), **mesh)

    x = placed(X, "data")
    alone = pipeline.check(mapped(mesh=MESH), x)
    assert (alone.status, alone.collectives[0]["kind"]) == (status, "all-reduce")
    assert pipeline.check(mapped(mesh=MESH), x, reference=np.mean).status == status
    decorated = mapped()
    assert pipeline.check(jax.jit(decorated, in_shardings=x.sharding), x).status == status
    with jax.set_mesh(MESH):  # it has not kept the reference's mesh
        assert jax.eval_shape(decorated, x).shape == ()


def test_a_call_that_splits_nothing_is_unchecked():
    assert pipeline.check(layer, X, W).status == "unchecked"


def test_an_equinox_model_with_its_static_parts():
    model = eqx.nn.MLP(16, 1, 8, 1, key=jax.random.key(0))

    @eqx.filter_jit
    def step(model, x):
        gradients = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        return eqx.apply_updates(model, gradients)

    result = pipeline.check(step, model, placed(X, "data")).require()
    assert len(result.record["outputs"]) == 4


def test_what_an_nnx_step_updates_in_place_is_checked_and_left_as_it_was():
    model = nnx.Linear(16, 8, rngs=nnx.Rngs(0))
    optimizer, kernel = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), np.array(model.kernel[...])

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    result = pipeline.check(step, model, optimizer, placed(X, "data")).require()
    assert [16, 8] in [leaf["shape"] for leaf in result.record["outputs"]]
    assert result.sent_bytes > kernel.nbytes
    np.testing.assert_array_equal(model.kernel[...], kernel)


def test_a_plan_allocates_nothing():
    x, w = jax.ShapeDtypeStruct((1 << 30, 1024), jnp.bfloat16), jax.ShapeDtypeStruct((1024, 8), jnp.bfloat16)
    result = pipeline.plan(layer, x, w, devices=4, mesh={"x": -1}, in_specs=(P("x"), P())).require()
    assert (result.status, result.record["inputs"][0]["shard_shape"]) == ("planned", [1 << 28, 1024])


def test_a_function_on_a_concrete_mesh_is_planned_for_other_devices():
    require_gpu_compiler()
    x = jax.ShapeDtypeStruct((1 << 32, 16), jnp.float32, sharding=NamedSharding(MESH, P("data")))
    result = pipeline.plan(gathering, x, W, devices=64, target="h100", mesh={"data": -1, "model": 2})
    assert (result.record["nodes"], result.collectives[0]["group_size"]) == (8, 32)
    assert result.record["predicted"]["time_s"] > 0
    with pytest.raises(AssertionError, match="wont_fit"):
        result.require()


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"mesh": {"x": 3}, "in_specs": P("x")}, "divide"),
        ({"mesh": {"x": 16}}, "JAX_NUM_CPU_DEVICES=16"),
        ({"mesh": {"data": -1}, "in_specs": (P("dtaa"), P())}, "'data'"),
        ({"in_specs": (P("x"),)}, "2 arguments"),
        ({"in_specs": (P("x"), P("y"))}, "mesh="),
        ({"in_specs": P("x"), "expected": ["full_gahter"]}, "full_gather"),
        ({"in_specs": P("x"), "donate": 2}, "donates"),
    ],
)
def test_a_mistake_in_the_call_is_named(keywords, named):
    with pytest.raises(ValueError, match=named):
        pipeline.check(layer, X, W, **keywords)


def test_a_check_needs_no_library_but_those_that_jax_needs():
    script = """if True:
        import sys, jax, jax.numpy as jnp
        allowed = {"pipeline", "jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum", *sys.stdlib_module_names}
        class Only:
            def find_spec(self, name, *_):
                if name.partition(".")[0] not in allowed: raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, Only())
        import pipeline
        x, rows = jnp.arange(2.0**16).reshape(256, -1), {"mesh": {"x": 4}, "in_specs": jax.P("x")}
        local = jax.shard_map(lambda x: x - x.mean(0), in_specs=jax.P("x"), out_specs=jax.P("x"))
        for step in (lambda x: jnp.cumsum(x, 0), local):
            result = pipeline.check(step, x, **rows)
            print(result.status, result.findings[0]["code"], bool(str(result)))
    """
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env=env)
    assert printed.splitlines() == ["ok full_gather True", "wrong wrong_result True"]


def test_with_one_device_the_error_says_how_to_get_more_and_the_sweeps_libraries_stay_out():
    script = """if True:
        import sys, pipeline
        assert "jax" not in sys.modules
        try:
            pipeline.check(abs, 1.0)
        except ValueError as error:
            print(error, {"hydra", "omegaconf", "submitit", "mlflow", "matplotlib", "rich"} & set(sys.modules))
    """
    env = {name: value for name, value in os.environ.items() if name not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, env=env)
    assert "jax_num_cpu_devices" in printed
    assert printed.endswith("set()\n")
