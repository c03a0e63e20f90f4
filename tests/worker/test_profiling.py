import gzip
import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from pipeline.engine import traces
from pipeline.engine.profiling import line_times
from pipeline.hlo.module import parse_module
from pipeline.runtime.process_group import ProcessGroup
from support.command import sweep, write
from support.h100 import h100_devices
from support.programs import collectives_of, compile_on, mesh_of

WORKLOAD = """
    import jax, jax.numpy as jnp
    IN_SPECS, DONATE = (jax.P("x"), jax.P()), (0,)
    def make_inputs(size):
        return jax.random.normal(jax.random.key(0), (size, 512)), jax.random.normal(jax.random.key(1), (512, 512)) / 32
    def step(x, w):
        x = x @ w
        return x - x.mean(axis=0)
    def fn(x, w):
        return jax.lax.fori_loop(0, 4, lambda _, x: step(x, w), x)
    VARIANTS = {"from_host": {"jit": False, "fn": lambda x, w: step(step(step(step(x, w), w), w), w), "donate": ()}}
"""


def is_this_file(path):
    return path == __file__


def by_kind(lines):
    return {kind: sum(line["time_s"] for line in lines if line["kind"] == kind) for kind in {x["kind"] for x in lines}}


def test_a_sweep_records_each_line_and_keeps_every_ranks_trace(tmp_path):
    write(tmp_path / "loop.py", WORKLOAD)
    grid = "workload=loop.py", "strategy=jit,from_host", "devices=2", "processes=1,2", "size=512"
    ran = sweep(*grid, "profile=true", cwd=tmp_path)
    assert [point["status"] for point in ran.points()] == ["ok"] * 4, ran
    for point in ran.points():
        events = json.loads(gzip.decompress((ran.folder / point["trace"]).read_bytes()))["traceEvents"]
        assert len({event["pid"] for event in events if "hlo_op" in event.get("args", {})}) == point["processes"]
    for point in ran.points(strategy="jit"):
        lines = {(line["source"], line["kind"]): line["time_s"] for line in point["profile"]}
        assert [key for key in lines if key[1] != "compute"] == [("loop.py:7", "all-reduce")]
        assert next(key for key in lines if key[1] == "compute") == ("loop.py:6", "compute")
        assert list(lines.values()) == sorted(lines.values(), reverse=True)
        assert len(point["time"]["samples_s"]) == 2
    assert [point["profile"] for point in ran.points(strategy="from_host")] == [None, None]


@pytest.mark.parametrize(
    "body",
    [lambda x: x @ x / 768, lambda x: jnp.sort(x, axis=0), lambda x: jnp.sin(jnp.exp(jnp.cos(x)))],
    ids=["matmul", "sort", "fusion"],
)
def test_a_loop_counts_once_with_the_work_that_it_hands_to_other_threads(body):
    x = jax.random.normal(jax.random.key(0), (768, 768))
    compiled = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: body(x), x)).lower(x).compile()
    events = traces.trace(lambda: compiled(x).block_until_ready(), ProcessGroup().barrier)
    lines = line_times(traces.seconds_by_operation(events), compiled.as_text(), is_this_file)
    starts = [event["ts"] for event in events if "hlo_op" in event.get("args", {})]
    (call,) = (event for event in events if event["name"] == "profiled call")
    assert 0.7 * (max(starts) - min(starts)) < 1e6 * sum(line["time_s"] for line in lines) < 1.3 * call["dur"]


def test_a_trace_that_the_profiler_cut_short_gives_no_times():
    assert traces.seconds_by_operation([{"ph": "X"}] * 1_000_000) is None


def test_a_gpus_events_are_joined_to_an_h100_program():
    """The events are written here, in the form that public GPU traces have."""

    def fn(x):
        return jnp.sin(x).sum(axis=0)

    mesh = mesh_of(h100_devices(2), x=2)
    compiled = compile_on(mesh, fn, (jax.ShapeDtypeStruct((64, 64), "float32"),), (P("x"),), P("x"))
    program, (collective,) = parse_module(compiled.as_text()), collectives_of(compiled, mesh)
    entry = program.computations[program.entry].instructions.values()
    fusion = next(each.name for each in entry if each.opcode == "fusion")
    start = next(each.name for each in entry if each.opcode.endswith("-start") or each.opcode == collective["kind"])

    def row(pid, tid, process, thread, *spans):
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process}}
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": thread}}
        for name, op, microseconds in spans:
            args = {"hlo_op": op, "hlo_module": "jit_fn"} if op else {}
            yield {"ph": "X", "pid": pid, "tid": tid, "ts": 0, "dur": microseconds, "name": name, "args": args}

    kernel = fusion.replace(".", "_")
    events = [
        *row(1, 13, "/device:GPU:0", "Stream #13(Compute)", (kernel, fusion, 1), (kernel, "command_buffer_1", 2)),
        *row(1, 14, "/device:GPU:0", "Stream #14(Compute)", ("ncclDevKernel", start, 10), ("MemcpyH2D", None, 100)),
        *row(1, 99, "/device:GPU:0", "XLA Ops", (fusion, fusion, 1000)),
        *row(701, 5, "/host:CPU", "python", ("Thunk", fusion, 10000)),
    ]
    lines = line_times(traces.seconds_by_operation(events), compiled.as_text(), is_this_file)
    assert by_kind(lines) == pytest.approx({"compute": 3e-6, collective["kind"]: 10e-6, "other": 100e-6})
    assert [line["source"] for line in lines] == [None, collective["source"], collective["source"]]
