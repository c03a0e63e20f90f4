import runpy

import jax
import numpy as np
import pytest

from pipeline.frontends.workload.building import read_workload
from pipeline.frontends.workload.making import make
from pipeline.frontends.workload.source import FrozenSource
from pipeline.frontends.workload.strategies import Jitted
from pipeline.resources import JOBS
from pipeline.runtime.generating import Generator
from pipeline.runtime.outputs import to_host
from support.command import write


@pytest.fixture
def generator(tmp_path):
    source = FrozenSource(JOBS / "loss.py", tmp_path)
    workload = read_workload(source.load())
    program = Jitted(workload.strategies["jit"], make(workload, 4096), jax.devices()[:4])
    yield Generator(program.inputs, program.shardings)
    source.unload()


def test_sharded_inputs_are_those_that_make_inputs_gives_on_one_device(generator):
    expected = jax.tree.leaves(runpy.run_path(str(JOBS / "loss.py"))["make_inputs"](4096))
    for made, whole in zip(generator(), expected, strict=True):
        np.testing.assert_array_equal(made, whole)


def test_making_random_inputs_needs_little_besides_a_devices_shard(generator):
    assert generator.temporary_bytes < 4096 * 36 * 4 / 4 / 10


MIXED = """
import jax, jax.numpy as jnp
from jax.sharding import PartitionSpec as P

MESH = {"x": -1, "y": 2}
IN_SPECS = (P(("x", "y")), P(None, "y"), P(), P("x"), P("x"), P())

def make_inputs(size):
    key = jax.random.key(0)
    rows, narrow = jax.random.normal(key, (size, 16)), jax.random.normal(key, (3, size), "bfloat16")
    spread = jnp.sort(jax.random.normal(key, (size, 4096)), axis=1)[:, 7]
    return rows, narrow, spread, jax.random.split(key, size), jnp.full(size, 2.0), 0.5

def fn(*inputs):
    return inputs[0]
"""


@pytest.mark.parametrize(
    ("spare_bytes", "cuts"),
    [(2**30, True), (2**16, False)],
    ids=["with room", "with room for the inputs but not for making them"],
)
def test_inputs_that_are_cut_up_equal_those_made_in_place(tmp_path, spare_bytes, cuts):
    source = FrozenSource(write(tmp_path / "mixed.py", MIXED), tmp_path / "copies")
    workload = read_workload(source.load())
    program = Jitted(workload.strategies["jit"], make(workload, 64), jax.devices()[:4])
    generator = Generator(program.inputs, program.shardings, spare_bytes)
    for made, in_place in zip(generator(), Generator(program.inputs, program.shardings)(), strict=True):
        assert jax.typeof(made) == jax.typeof(in_place)
        assert made.sharding.is_equivalent_to(in_place.sharding, made.ndim)
        np.testing.assert_array_equal(to_host(made), to_host(in_place))
    assert generator.cuts == cuts
    source.unload()
