import runpy

import jax
import numpy as np
import pytest

from pipeline.hlo.memory import compiled_memory
from pipeline.resources import JOBS
from support.h100 import builtin_target, h100_devices
from support.programs import collectives_of, compile_on, mesh_of

TRANSFORMER = runpy.run_path(str(JOBS / "transformer.py"))


def compile_layout(name, devices, inputs):
    variant = TRANSFORMER["VARIANTS"][name]
    mesh = mesh_of(devices, **variant.get("mesh", TRANSFORMER["MESH"]))
    compiled = compile_on(mesh, variant["fn"], inputs, variant["in_specs"], variant["out_specs"], TRANSFORMER["DONATE"])
    return compiled, collectives_of(compiled, mesh)


def shapes_at(size):
    return jax.eval_shape(lambda: TRANSFORMER["make_inputs"](size))


@pytest.fixture(scope="module")
def inputs():
    return jax.device_get(jax.jit(lambda: TRANSFORMER["make_inputs"](32))())


@pytest.fixture(scope="module")
def step():
    return jax.jit(TRANSFORMER["fn"])


def test_training_lowers_the_loss(inputs, step):
    params, state, tokens = inputs
    losses = []
    for _ in range(4):
        params, state, loss = step(params, state, tokens)
        losses.append(float(loss))
    assert np.all(np.diff(losses) < 0)


@pytest.mark.parametrize(
    ("name", "gathered_along"),
    [("data_parallel", set()), ("fsdp", {"data"}), ("tensor", {"model"}), ("fsdp_tensor", {"data", "model"})],
)
def test_a_layout_takes_the_step_that_one_device_takes(name, gathered_along, inputs, step):
    compiled, found = compile_layout(name, jax.devices()[:4], inputs)
    results = compiled(*jax.tree.map(np.copy, inputs))
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(step(*inputs)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
    per_layer = [c for c in found if c["in_loop"]]
    assert {c["executions"] for c in per_layer} == {2}
    assert {axis for c in per_layer if c["kind"] == "all-gather" for axis in c["mesh_axes"]} == gathered_along
    assert all(c["source"].startswith("transformer.py:") for c in found)


@pytest.mark.parametrize("size", [1, 7, 100])
def test_any_width_can_be_traced(size):
    params, state, tokens = shapes_at(size)
    assert jax.eval_shape(TRANSFORMER["fn"], params, state, tokens)[0] == params


def test_width_4096_is_too_large_to_replicate_on_h100s_but_fits_32_with_fsdp():
    params, state, tokens = shapes_at(4096)
    limit = builtin_target("h100").limit_bytes
    assert round(sum(leaf.size for leaf in jax.tree.leaves(params)) / 1e9, 1) == 6.6
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((params, state))) > limit

    compiled, found = compile_layout("fsdp", h100_devices(32), (params, state, tokens))
    assert compiled_memory(compiled).total < limit
    assert {(c["kind"], c["executions"]) for c in found if c["in_loop"]} == {("all-gather", 32), ("reduce-scatter", 32)}
