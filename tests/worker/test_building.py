"""Workloads with `build`, default specs, filled shapes, and points that leave each other alone."""

import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

from pipeline.failures import ContractError
from pipeline.frontends.workload.contract import read_names
from pipeline.frontends.workload.making import make
from pipeline.frontends.workload.strategies import Jitted
from pipeline.ownership import is_library
from pipeline.runtime.generating import Generator
from support.command import sweep
from support.in_process import codes, opened

BUILT = Path(__file__).parents[1] / "workloads" / "built"


def written(tmp_path, text):
    path = tmp_path / "mine.py"
    path.write_text(
        "import jax, jax.numpy as jnp\nfrom jax.sharding import PartitionSpec as P\n" + textwrap.dedent(text)
    )
    return path


def test_each_point_is_built_for_its_own_mesh_and_the_reference_for_one_device(tmp_path):
    with opened(BUILT / "concrete.py", tmp_path, shape={"width": 12}) as measure:
        records = measure(16, "jit", "explicit", "square", "summed", mesh={"model": 4})
        assert measure(16, mesh={"model": 3})["jit"]["status"] == "skipped"
    assert {name: (record["status"], record["mesh"]) for name, record in records.items()} == {
        "jit": ("ok", {"data": 1, "model": 4}),
        "explicit": ("ok", {"data": 1, "model": 4}),
        "square": ("ok", {"data": 2, "model": 2}),
        "summed": ("wrong", {"data": 1, "model": 4}),
    }
    assert records["square"]["throughput"] == {"unit": "cells", "per_call": 16 * 12, "per_s": None}


def test_inputs_whose_shapes_depend_on_the_mesh_reach_the_reference_too(tmp_path):
    with opened(BUILT / "concrete.py", tmp_path, per_device=True) as measure:
        record = measure(4)["jit"]
    assert (record["status"], record["inputs"][0]["shape"]) == ("ok", [16, 8])


def test_an_equinox_model_goes_through_whole(tmp_path):
    with opened(BUILT / "equinox_mlp.py", tmp_path) as measure:
        record = measure(16)["jit"]
    assert (record["status"], codes(record)) == ("ok", set())
    assert "model.layers[0].layers[0].weight" in [leaf["path"] for leaf in record["inputs"]]


@pytest.mark.parametrize(
    ("build", "named"),
    [
        ("def build(mesh): return fn", "function"),
        ("def build(mesh): return {'in_spec': P()}", "in_specs"),
        ("def build(mesh): return {'mesh': mesh}", "MESH"),
        ("def build(mesh, seq): return {}", "seq"),
    ],
)
def test_a_build_that_breaks_the_contract_is_refused(tmp_path, build, named):
    path = written(tmp_path, f"fn = make_inputs = lambda x: x\n{build}")
    with pytest.raises(ContractError, match=named), opened(path, tmp_path / "copies"):
        pass


def test_a_build_that_refuses_one_device_is_quoted_whole_as_the_references(tmp_path):
    text = """
        def build(mesh):
            if mesh.size == 1:
                raise ValueError("1 validation error\\n  the ring needs 2 devices")
            return {"make_inputs": jnp.arange, "fn": jnp.sum}
    """
    ran = sweep(f"workload={written(tmp_path, text)}", "devices=2", cwd=tmp_path)
    assert (ran.status, "reference" in ran.stderr, "the ring needs 2 devices" in ran.stderr) == (2, True, True), ran


def test_helpers_that_happen_to_be_called_build_and_work_are_left_alone(tmp_path):
    text = """
        def build(rows): return jnp.arange(rows, dtype=jnp.float32)
        def work(x): return x * x
        def make_inputs(size): return build(size)
        def fn(x): return work(x)
    """
    with opened(written(tmp_path, text), tmp_path / "copies") as measure:
        record = measure(8)["jit"]
    assert (record["status"], record["throughput"]) == ("ok", None)


def test_a_function_decorated_with_shard_map_runs_on_every_mesh(tmp_path):
    text = """
        def make_inputs(size): return jax.random.normal(jax.random.key(0), (size, 8))
        @jax.shard_map(in_specs=P("x"), out_specs=P())
        def fn(x): return jax.lax.psum(x.sum(0), "x")
    """
    with opened(written(tmp_path, text), tmp_path / "copies") as measure:
        assert [measure(8, devices=count)["jit"]["status"] for count in (4, 2)] == ["ok", "ok"]


def test_what_a_point_does_to_the_settings_reaches_no_other(tmp_path):
    text = """
        def make_inputs(size): return jax.random.normal(jax.random.key(0), (size, 8))
        def fn(x): return x + jnp.arange(8.0)
        def strict(x):
            jax.config.update("jax_numpy_rank_promotion", "raise")
            return x + jnp.arange(8.0)[None]
        VARIANTS = {"strict": {"fn": strict}}
    """
    with opened(written(tmp_path, text), tmp_path / "copies") as measure:
        records = measure(8, "strict", "jit")
    assert [record["status"] for record in records.values()] == ["ok", "ok"]
    assert jax.config.values["jax_numpy_rank_promotion"] == "allow"


def laid_out(shapes, size, devices):
    def make_inputs(size):
        return [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes(size)]

    workload = read_names({"make_inputs": make_inputs, "fn": lambda *inputs: inputs})
    return Jitted(workload.strategies["jit"], make(workload, size), jax.devices()[:devices])


@pytest.mark.parametrize("size", [32, 64, 4096])
def test_default_specs_split_what_grows(size):
    def shapes(n):
        return [(shape, "float32") for shape in [(64, 32), (64, n), (2 * n, 32), (n + 1,), (2 * n, n)]]

    assert laid_out(shapes, size, 4).specs == [jax.P(), jax.P(None, "x"), jax.P("x"), jax.P(), jax.P(None, "x")]


def test_filled_shapes_differ_from_each_other_and_not_between_layouts():
    def shapes(n):
        return [((n, width), dtype) for width in (64, 1 << 18) for dtype in ("bfloat16", "bfloat16", "int8", "bool")]

    one, four = (Generator(p.inputs, p.shardings)() for p in (laid_out(shapes, 8, 1), laid_out(shapes, 8, 4)))
    for whole, split, (shape, dtype) in zip(one, four, shapes(8), strict=True):
        assert (split.shape, split.dtype) == (shape, dtype)
        np.testing.assert_array_equal(whole, split)
    for first, second in (one[:2], one[4:6]):
        assert abs(np.corrcoef(np.ravel(first).astype(float), np.ravel(second).astype(float))[0, 1]) < 0.2
        assert np.std(np.asarray(first, float)) == pytest.approx(1, abs=0.1)


def test_libraries_on_pythonpath_are_not_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "layers-1.0.dist-info").mkdir()
    (tmp_path / "layers-1.0.dist-info" / "RECORD").write_text("layers/dense.py,,\n")
    (tmp_path / "layers").mkdir()
    (tmp_path / "layers" / "dense.py").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    files = ["flax/nnx/linear.py", "layers/dense.py", "lm/model.py", "lm/flax/model.py", "flax.py"]
    assert [is_library(tmp_path / name) for name in files] == [True, True, False, False, False]
