import runpy

import jax
import numpy as np
import pytest

from pipeline.cost import predict
from pipeline.hlo.traffic import message_bytes
from pipeline.resources import JOBS
from pipeline.targets import builtin_target
from support.h100 import h100_devices
from support.programs import collectives_of, compile_on, mesh_of, shardings

WORKLOAD = runpy.run_path(str(JOBS / "collectives.py"))
IN_SPECS, VARIANTS = WORKLOAD["IN_SPECS"], WORKLOAD["VARIANTS"]
KINDS = {
    "all_reduce": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "permute": "collective-permute",
}
SIZE = 96


def test_every_variant_is_tested():
    assert list(VARIANTS) == list(KINDS)


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("name", KINDS)
def test_every_device_ends_with_its_part_of_the_message(name, count):
    variant, mesh, inputs = VARIANTS[name], mesh_of(jax.devices()[:count], x=-1), WORKLOAD["make_inputs"](SIZE)
    buffers = variant["place"](jax.device_put(inputs, shardings(mesh, IN_SPECS)), mesh)
    result = compile_on(mesh, variant["fn"], buffers, IN_SPECS, variant["out_specs"])(*buffers)
    message = np.asarray(WORKLOAD["fn"](*inputs))
    assert result.shape == message.shape
    for shard in result.addressable_shards:
        np.testing.assert_array_equal(shard.data, message[shard.index])


@pytest.mark.parametrize("devices", [lambda: jax.devices()[:4], lambda: h100_devices(16)], ids=["cpu", "h100"])
@pytest.mark.parametrize("name", KINDS)
def test_a_variant_is_one_collective_whose_message_is_the_size(name, devices):
    variant, mesh = VARIANTS[name], mesh_of(devices(), x=-1)
    buffers = jax.eval_shape(lambda: variant["place"](WORKLOAD["make_inputs"](SIZE), mesh))
    compiled = compile_on(mesh, variant["fn"], buffers, IN_SPECS, variant["out_specs"], variant.get("donate", ()))
    [found] = collectives_of(compiled, mesh)
    if predicted := mesh.size == 16 and predict(compiled.as_text(), builtin_target("h100")):
        assert [line["kind"] for line in predicted["lines"]] == [KINDS[name]]  # and no copy
    assert (found["kind"], found["group_size"], found["executions"]) == (KINDS[name], mesh.size, 1)
    assert message_bytes(found["kind"], found["result_bytes"], found["group_size"]) == 4 * SIZE
