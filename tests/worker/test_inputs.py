import runpy

import jax
import numpy as np
import pytest

from pipeline.hlo.memory import compiled_memory
from pipeline.resources import JOBS
from pipeline.worker.inputs import Inputs
from pipeline.worker.program import Program
from pipeline.worker.source import FrozenSource
from pipeline.worker.workload import read_workload


@pytest.fixture
def generator(tmp_path):
    source = FrozenSource(JOBS / "loss.py", tmp_path)
    workload = read_workload(source.load(), source.is_user_file)
    program = Program(workload.strategies["jit"], Inputs(workload, 4096), jax.devices()[:4])
    yield program.inputs.generator(program.shardings)
    source.unload()


def test_sharded_inputs_are_those_that_make_inputs_gives_on_one_device(generator):
    expected = jax.tree.leaves(runpy.run_path(str(JOBS / "loss.py"))["make_inputs"](4096))
    for made, whole in zip(generator(), expected, strict=True):
        np.testing.assert_array_equal(made, whole)


def test_making_random_inputs_needs_little_besides_a_devices_shard(generator):
    memory = compiled_memory(generator.compiled)
    assert memory.outputs < 4096 * 36 * 4 / 3
    assert memory.temporaries < memory.outputs / 10
