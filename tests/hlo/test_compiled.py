"""The reader on programs that XLA compiled, for virtual CPU devices and for H100s."""

import collections
import inspect
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from pipeline.hlo.collectives import read_collectives
from pipeline.hlo.memory import compiled_memory
from support.h100 import h100_devices
from support.programs import collectives_of, compile_on, mesh_of

MACHINES = {
    "cpu": lambda: jax.devices()[::-1],  # groups count places in the mesh, not device ids
    "h100 node": lambda: h100_devices(8),
    "h100 nodes": lambda: h100_devices(32),
}
MATRIX = jax.ShapeDtypeStruct((256, 256), jnp.float32)


@pytest.fixture(params=MACHINES)
def mesh(request):
    return mesh_of(MACHINES[request.param](), x=-1, y=2)


def compile_local(mesh, local, *inputs):
    spec = P(*mesh.axis_names)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return compile_on(mesh, mapped, inputs, spec)


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    [offset] = [offset for offset, line in enumerate(lines) if words in line]
    return f"test_compiled.py:{first + offset}"


def test_hand_written_collectives_on_two_axes(mesh):
    def local(block):
        block = jnp.sin(lax.psum(block, ("x", "y")))
        block = jnp.sin(lax.all_gather(block, "x", tiled=True))
        block = jnp.sin(lax.psum_scatter(block, "y", tiled=True))
        block = jnp.sin(lax.all_to_all(block, "x", 0, 1, tiled=True))
        return lax.ppermute(block, "y", [(0, 1), (1, 0)])

    found, rows = collectives_of(compile_local(mesh, local, MATRIX), mesh), mesh.shape["x"]
    column = 256 * 128 * 4
    assert [(c["kind"], c["result_bytes"], c["group_size"], c["mesh_axes"], c["source"]) for c in found] == [
        ("all-reduce", column // rows, mesh.size, ["x", "y"], line_of(local, "psum(")),
        ("all-gather", column, rows, ["x"], line_of(local, "all_gather")),
        ("reduce-scatter", column // 2, 2, ["y"], line_of(local, "psum_scatter")),
        ("all-to-all", column // 2, rows, ["x"], line_of(local, "all_to_all")),
        ("collective-permute", column // 2, 2, ["y"], line_of(local, "ppermute")),
    ]
    assert {(c["executions"], c["in_loop"]) for c in found} == {(1, False)}


def test_collectives_that_the_partitioner_adds(mesh):
    def fn(rows, weights):
        hidden = jnp.tanh(rows @ weights)
        return jnp.cumsum(hidden, axis=0)

    found = collectives_of(compile_on(mesh, fn, (MATRIX, MATRIX), (P("x", "y"), P("y")), P("x")), mesh)
    assert [(c["kind"], c["mesh_axes"], c["source"]) for c in found] == [
        ("all-reduce", ["y"], line_of(fn, "rows @")),
        ("all-gather", ["x"], line_of(fn, "cumsum")),
    ]


def test_a_gather_is_put_down_to_the_line_that_needs_it_not_to_its_neighbours():
    def fn(table):
        table = jnp.tanh(table)
        table = table.at[3:9].set(1.0)
        return jnp.sin(table)

    mesh = mesh_of(jax.devices(), x=-1)
    [found] = collectives_of(compile_on(mesh, fn, (MATRIX,), P("x"), P("x")), mesh)
    assert (found["kind"], found["source"]) == ("all-gather", line_of(fn, ".set("))


def loops(block):
    def inner(block, _):
        return jnp.sin(lax.psum(block, "x")), None

    def outer(block, _):
        return lax.ppermute(lax.scan(inner, block, length=3)[0], "y", [(0, 1), (1, 0)]), None

    def unfinished(state):
        return lax.pmax(state.max(), "x") > 0.1

    block = lax.scan(outer, block, length=5)[0]
    block = lax.while_loop(unfinished, lambda state: state / 2, block)
    return lax.cond(block.sum() > 1e9, lambda b: lax.pmin(b, "y"), lambda b: b, block)


def test_loops_multiply_and_data_makes_a_count_unknown(mesh):
    found = collectives_of(compile_local(mesh, loops, MATRIX), mesh)
    assert len(found) == 4
    assert {c["source"]: (c["executions"], c["in_loop"]) for c in found} == {
        line_of(loops, "psum"): (15, True),
        line_of(loops, "ppermute"): (5, True),
        line_of(loops, "pmax"): (None, True),
        line_of(loops, "pmin"): (None, False),
    }


def test_the_profiler_sees_as_many_executions(tmp_path):
    mesh = mesh_of(jax.devices()[:4], x=2, y=2)
    compiled = compile_local(mesh, loops, jax.ShapeDtypeStruct((4, 4), jnp.float32))
    with jax.profiler.trace(tmp_path):
        compiled(np.ones((4, 4), np.float32)).block_until_ready()
    [trace] = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    seen = collections.Counter(
        e.name.partition(".")[0] for plane in planes for line in plane.lines for e in line.events
    )
    counted = {c["source"]: c["executions"] for c in collectives_of(compiled, mesh)}
    for primitive in ("psum", "ppermute"):  # an event is named after its instruction, and that after the primitive
        assert seen[primitive] == counted[line_of(loops, primitive)] * mesh.size


def test_a_gather_hoisted_out_of_a_loop_is_not_in_it():
    def fn(layers):
        return lax.scan(lambda h, layer: (jnp.tanh(h + layer), None), jnp.zeros(256), layers)[0]

    mesh = mesh_of(jax.devices(), x=-1)
    [found] = collectives_of(compile_on(mesh, fn, (MATRIX,), P("x")), mesh)
    assert (found["kind"], found["executions"], found["in_loop"]) == ("all-gather", 1, False)


@pytest.mark.parametrize(("dtype", "bits"), [("int4", 4), ("float8_e4m3fn", 8), ("bfloat16", 16), ("complex64", 64)])
def test_an_h100_sends_each_type_at_its_own_width(dtype, bits):
    mesh = mesh_of(h100_devices(4), x=-1)
    array = jax.ShapeDtypeStruct((64, 64), jnp.dtype(dtype))
    [found] = collectives_of(compile_local(mesh, lambda b: lax.all_gather(b, "x", tiled=True), array), mesh)
    assert found["result_bytes"] == 64 * 64 * bits // 8


def test_the_collectives_that_only_gpus_have():
    def local(block, sizes):
        block = lax.pbroadcast(block, "x", 0)
        return lax.ragged_all_to_all(block, jnp.zeros_like(block), sizes, sizes, sizes, sizes, axis_name="x")

    mesh = mesh_of(h100_devices(4), x=-1)
    found = collectives_of(compile_local(mesh, local, MATRIX, jax.ShapeDtypeStruct((16,), jnp.int32)), mesh)
    assert [(c["kind"], c["result_bytes"], c["group_size"], c["sent_bytes"]) for c in found] == [
        ("collective-broadcast", 65536, 4, 65536),
        ("ragged-all-to-all", 65536, 4, 49152),
    ]


@pytest.mark.parametrize("axis", ["data, b={c", 'say "x"'])
def test_awkward_names_of_files_scopes_and_axes(tmp_path, axis):
    path = tmp_path / 'é "all-reduce(x)", {it\'s}.py'
    scope = 'x" all-gather(%y), replica_groups={{0}} stack_frame_id=1'
    path.write_text(f"import jax\ndef fn(x):\n    with jax.named_scope({scope!r}):\n        return (x * x).sum()\n")
    mesh = mesh_of(jax.devices()[:4], **{axis: -1})
    compiled = compile_on(mesh, runpy.run_path(str(path))["fn"], (MATRIX,), P(axis))
    [found] = read_collectives(compiled.as_text(), mesh.shape, lambda file: file == str(path))
    assert (found["kind"], found["mesh_axes"], found["source"]) == ("all-reduce", [axis], f"{path.name}:4")


def test_a_donated_buffer_is_counted_once(mesh):
    shard = 256 * 256 * 4 // mesh.size
    kept, donated = (
        compiled_memory(compile_on(mesh, jnp.sin, (MATRIX,), P("x", "y"), P("x", "y"), donate)) for donate in [(), (0,)]
    )
    assert (kept.arguments, kept.outputs, kept.aliased, kept.total) == (shard, shard, 0, 2 * shard)
    assert (donated.aliased, donated.total) == (shard, shard)
