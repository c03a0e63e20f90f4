"""What a plan for H100s says of programs whose cost is not all in their shapes."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline
from pipeline.program.offline import compiled_for_target
from pipeline.targets import builtin_target
from support.h100 import h100_devices
from support.needs import require_gpu_compiler
from support.programs import mesh_of

MIB = 2**20
ROWS = jax.ShapeDtypeStruct((1024, 1024), "float32")


def planned(fn, *inputs, **options):
    require_gpu_compiler()
    return pipeline.plan(fn, *inputs, **{"devices": 8, "target": "h100", "in_specs": (P("x"),)} | options)


def line_of(fn, offset):
    return f"test_planned.py:{fn.__code__.co_firstlineno + offset}"


def halving(x):
    return lax.while_loop(lambda y: y.max() > 1, lambda y: (y + y.mean(0)) / 4, x)


@pytest.mark.parametrize("rows", [(128, 1024), (1024, 128)])
def test_a_ragged_all_to_all_costs_as_much_as_an_even_one_of_its_smaller_buffer(rows):
    def ragged(shard):
        sizes = jnp.full(8, 16)
        return lax.ragged_all_to_all(shard, jnp.zeros((rows[1], 1024)), sizes, sizes, sizes, sizes, axis_name="x")

    def mapped(fn):
        return jax.shard_map(fn, in_specs=P("x"), out_specs=P("x"), check_vma=False)

    results = (
        planned(mapped(ragged), jax.ShapeDtypeStruct((8 * rows[0], 1024), "float32")),
        planned(mapped(lambda shard: lax.all_to_all(shard, "x", 0, 0, tiled=True)), ROWS),
    )
    assert [result.sent_bytes for result in results] == [7 * 16 * 4096] * 2
    ours, even = (result.record["predicted"] for result in results)
    assert (ours["communication_s"], ours["lower_bound"]) == (even["communication_s"], False)


def test_a_loop_of_unknown_length_has_the_bytes_and_time_of_an_iteration():
    record = planned(halving, ROWS).record
    (loop,) = record["loops"]
    assert (loop["source"], loop["sent_bytes"], loop["iterations"]) == (line_of(halving, 1), 2 * 7 * 4100 // 8, None)
    assert record["predicted"]["communication_s"] < loop["time_s"] < record["predicted"]["time_s"]
    assert sum(row["iteration_bytes"] for row in record["traffic"]) == loop["sent_bytes"]


@pytest.mark.parametrize("iterations", [0, 9])
def test_a_run_counts_the_iterations(iterations):
    mesh = mesh_of(jax.devices()[:4], x=4)
    result = pipeline.check(halving, np.full((8, 256), 2.0**iterations, "float32"), mesh=mesh, in_specs=(P("x"),))
    assert [loop["iterations"] for loop in result.record["loops"]] == [iterations]
    assert result.sent_bytes == 1536 * iterations + 6 * (iterations + 1)  # the condition runs once more


def test_callbacks_are_named_at_their_lines():
    def step(x):
        jax.debug.print("{}", x.sum())
        scale = jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), "float32"), x.max())
        io_callback(print, None, scale, ordered=True)
        return x * scale

    result = planned(step, ROWS)
    named = {each["source"] for each in result.record["predicted"]["unmodelled"] if "callback" in each["what"]}
    assert (result.status, named) == ("planned", {line_of(step, offset) for offset in (1, 2, 3)})
    assert all(line in repr(result) for line in named)


def needed_mib(result):
    memory = result.record["memory"]
    assert sum(part["bytes"] for part in memory["at_peak"]) == pytest.approx(memory["per_device_bytes"], abs=16)
    return memory["per_device_bytes"] / MIB


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_closed_over_arrays_and_unread_inputs_take_memory(target):
    table = np.random.default_rng(0).standard_normal((1024, 1024), "float32")
    closed = planned(lambda x: x.sum() * table, ROWS, target=target)
    given = planned(lambda x, table: x.sum() * table, ROWS, table, target=target, in_specs=(P("x"), P()))
    assert needed_mib(closed) == pytest.approx(needed_mib(given), abs=0.1)
    assert {part["name"]: part["bytes"] for part in closed.record["memory"]["at_peak"]}["closed-over arrays"] == 4 * MIB
    unread = planned(lambda x, old: 2 * x, ROWS, ROWS, target=target, in_specs=(P("x"), P("x")))
    assert needed_mib(unread) == pytest.approx(1.5, abs=0.01)
    assert unread.record["memory"]["unsharded_bytes"] == pytest.approx(12 * MIB, rel=0.01)


def test_a_donated_input_that_is_never_read_keeps_its_memory():
    result = planned(lambda old, x: 2 * x, ROWS, ROWS, in_specs=(P("x"), P("x")), donate=0)
    assert needed_mib(result) == pytest.approx(1.5, abs=0.01)
    assert ["never read" in finding["message"] for finding in result.findings] == [True]


def test_the_parts_of_the_peak_add_up_for_packed_types():
    needed_mib(planned(lambda x: x.astype("bfloat16").sum(0), jax.ShapeDtypeStruct((8192, 1024), "int4")))


def test_arrays_in_pinned_host_take_time_and_no_device_memory():
    def forward(x, layers):
        return lax.scan(lambda x, w: (x * jax.device_put(w, jax.memory.Space.Device), None), x, layers)[0]

    host = NamedSharding(mesh_of(jax.devices(), x=-1), P(), memory_kind="pinned_host")
    inputs = (
        jax.ShapeDtypeStruct((8, 2**24), "float32"),
        jax.ShapeDtypeStruct((2048, 1, 2**24), "float32", sharding=host),
    )
    result = planned(forward, *inputs, in_specs=(P("x"), P())).require()
    predicted = result.record["predicted"]
    assert (needed_mib(result) < 300, result.record["memory"]["host_bytes"]) == (True, 2**37)
    assert predicted["communication_s"] == pytest.approx(2**37 / builtin_target("h100").host_bandwidth, rel=0.01)
    assert (predicted["time_s"] > predicted["limits_s"]["host"] > 1, predicted["lower_bound"]) == (True, False)
    unrated = planned(forward, *inputs, in_specs=(P("x"), P()), target=builtin_target("h100", host_bandwidth=None))
    assert unrated.record["predicted"]["lower_bound"]


def test_int8_weights_decode_faster_than_bfloat16_ones():
    def seconds(dtype):
        shapes = jax.ShapeDtypeStruct((8, 8192), "bfloat16"), jax.ShapeDtypeStruct((8192, 28672), dtype)
        result = planned(lambda x, w: x @ w.astype(x.dtype), *shapes, devices=1, in_specs=None)
        return result.record["predicted"]["time_s"]

    assert seconds("int8") < 0.65 * seconds("bfloat16")


def test_a_plan_needs_no_jax_platforms():
    require_gpu_compiler()
    code = "import jax, pipeline; pipeline.plan(abs, jax.numpy.ones(8), devices=8, target='h100').require()"
    variables = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True, timeout=120)


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later XLA has no option that sets the tiles")
def test_a_matmul_whose_tiles_do_not_compile_goes_to_cublas():
    tiles = "block_m: 128 block_n: 128 block_k: 256 num_stages: 8 num_warps: 8 num_ctas: 1"  # beyond shared memory
    mesh = mesh_of(h100_devices(1), x=1)
    matrix = jax.ShapeDtypeStruct((4096, 4096), "bfloat16", sharding=NamedSharding(mesh, P()))
    compiled = compiled_for_target(jax.jit(jnp.dot).lower(matrix, matrix), {"xla_gpu_override_gemm_autotuner": tiles})
    assert "__cublas" in compiled.as_text()
