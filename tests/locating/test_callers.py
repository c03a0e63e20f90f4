"""Locating in a sweep of several processes and in the library, and errors inside XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline
from support.bugs import HEADER
from support.command import sweep, write
from support.locating import TESTS, finding, measured

WORKLOAD = """
import inspect, os

def fn(x, w):
    start = len(x) + (w[0, 0] < 9)
    return lax.dynamic_update_slice(x, w[:1], (start, 0)).sum(0)  # the compiler's

def per_shard(x, w):
    is_last = lax.axis_index("x") == lax.axis_size("x") - 1
    return lax.pmean(jnp.where(is_last, x.at[-1].set(w[0]), x).sum(0), "x")  # the user's

def dies(x, w):
    if any("/localize/" in frame.filename for frame in inspect.stack(0)):
        os.abort()
    return x.sum(0)

VARIANTS = {"dies": {"fn": dies, "jit": False}}
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cwd = tmp_path_factory.mktemp("processes")
    write(cwd / "w.py", HEADER + WORKLOAD)
    return sweep("workload=w.py", "strategy=dies,jit,pmap", "devices=4", "processes=2", "size=64", cwd=cwd)


@pytest.mark.parametrize(
    ("strategy", "cause", "line"),
    [("jit", "compiler", "# the compiler's"), ("pmap", "wrong_reduction", "# the user's")],
)
def test_several_processes_find_the_line(ran, strategy, cause, line):
    point = ran.point(strategy=strategy)
    assert (point["location"]["faults"][0]["cause"], point["location"]["mended"]) == (cause, True)
    assert finding(point)["source_text"].endswith(line)
    assert 3 in point["location"]["parting"]["difference"]["devices"]  # which the second process holds


def test_a_crash_while_locating_leaves_the_point_wrong(ran):
    point = ran.point(strategy="dies")
    assert (point["status"], point["failure"]) == ("wrong", None)
    assert "SIGABRT" in point["location"]["untold"]


def test_the_library_names_the_line_in_a_shard_map_over_a_concrete_mesh():
    mesh = Mesh(np.array(jax.devices()[:4]), ("batch",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("batch"), out_specs=P())
    def positive_mean(x):
        return jax.lax.pmean(jnp.sum(x, where=x > 0) / jnp.sum(x > 0), "batch")

    x = jax.device_put(np.random.default_rng(0).standard_normal(64, np.float32), NamedSharding(mesh, P("batch")))
    result = pipeline.check(positive_mean, x, reference=lambda x: jnp.sum(x, where=x > 0) / jnp.sum(x > 0))
    assert result.record["location"]["faults"][0]["cause"] == "mean_of_means"
    assert finding(result.record)["source_text"].startswith("return jax.lax.pmean(")
    with pytest.raises(AssertionError, match=r'jax.lax.psum\(jnp.sum\(x > 0\), "batch"\)'):
        result.require()


def test_an_error_inside_xla_is_called_that_and_has_a_way_around(tmp_path):
    text = (TESTS / "cases" / "crop_concat_crash.py").read_text()
    workload = {}
    exec(compile(text, str(write(tmp_path / "crash.py", text)), "exec"), workload)
    (ring,) = workload["make_inputs"](64)
    record = pipeline.check(workload["fn"], ring, mesh={"x": 4}, in_specs=workload["IN_SPECS"]).record
    assert record["status"] == "failed"
    assert "an error inside XLA at crash.py:21" in record["reason"]
    remedy = "jax.lax.with_sharding_constraint(..., P())"
    assert remedy in record["reason"]
    around = text.replace("def fn(ring):\n", f"def fn(ring):\n    ring = {remedy.replace('...', 'ring')}\n")
    assert measured(around, tmp_path / "after")["status"] == "ok"
