"""`size=max` and `devices=min`, from the shell and in the library."""

import json
import shlex
import sys

import jax
import pytest
from jax.sharding import PartitionSpec as P

import pipeline
from pipeline.results.records import fits
from support import command
from support.command import sweep, write
from support.needs import require_gpu_compiler

ROWS = """
    import jax
    IN_SPECS = (jax.P("x"),)
    make_inputs = lambda size: (jax.ShapeDtypeStruct((size, 256), "float32"),)
    fn = lambda rows: 2 * rows
"""
SCRIPT = """
    import sys, jax
    rows = int(sys.argv[1])
    if rows % (32 * jax.device_count()):
        sys.exit("the rows do not divide")
    sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
    x = jax.numpy.ones((rows, 256), device=sharding)
    step = jax.jit(lambda x: 2 * x)
    for _ in range(3):
        x = step(x)
"""
LIMIT = "device_memory=2049000"  # 1,000 rows on each device, and their result


def printed_command(ran):
    return shlex.split(ran.stdout.rpartition("Its command: ")[2].splitlines()[0])


def fitting(ran, axis):
    return {point[axis]: fits(point) for point in ran.points(status="planned")}


def test_the_largest_size_is_planned_and_an_unfinished_sweep_goes_on(tmp_path):
    write(tmp_path / "rows.py", ROWS)
    ran = sweep("plan", "workload=rows.py", "strategy=jit", "devices=4", "size=max", LIMIT, cwd=tmp_path)
    sizes = fitting(ran, "size")
    assert (ran.status, len(ran.points()), sizes[4000], sizes[4004]) == (0, 4, True, False), ran
    assert "size=4000" in printed_command(ran)
    assert not any(point["findings"] for point in ran.points())

    manifest = json.loads((ran.folder / "sweep.json").read_text())
    (ran.folder / "sweep.json").write_text(json.dumps(manifest | {"points": manifest["points"][:3]}))
    for point in ran.points()[2:]:
        (ran.folder / "points" / f"{point['id']}.json").unlink()
    assert command.pipeline("resume", "out", cwd=tmp_path).status == 0
    assert fitting(ran, "size") == sizes


def test_a_script_runs_afresh_for_each_size_and_may_refuse_some(tmp_path):
    write(tmp_path / "rows.py", SCRIPT)
    script = [sys.executable, "rows.py", "${size}", "--token", "s3cr3t-value"]
    ran = sweep("plan", "devices=2", "size=max", LIMIT, "--", *script, cwd=tmp_path)
    sizes = fitting(ran, "size")
    assert (ran.status, len(sizes) <= 4, sizes[1984], sizes[2048]) == (0, True, True, False), ran
    assert printed_command(ran) == [sys.executable, "rows.py", "1984", "--token", "***"]
    assert "s3cr3t" not in ran.stdout + (ran.folder / "results.json").read_text()


@pytest.mark.parametrize(("verb", "strategy"), [("plan", "jit"), ("search", "found_1")])
def test_the_fewest_devices_are_planned(verb, strategy, tmp_path):
    require_gpu_compiler()
    write(tmp_path / "rows.py", ROWS)
    asked = "workload=rows.py", "strategy=jit", "devices=min", "size=16Ki", "target=h100", "search.keep=1"
    ran = sweep(verb, *asked, "device_memory=3MB", cwd=tmp_path)
    counts = {point["devices"]: fits(point) for point in ran.points(strategy=strategy)}
    assert (ran.status, counts) == (0, {8: False, 16: True}), ran


@pytest.mark.parametrize(
    "arguments",
    [
        "workload=loss size=max",
        "plan workload=loss size=max",
        "plan workload=loss size=max,8 target=h100",
        "plan workload=loss size=min target=h100",
        "plan workload=loss size=max devices=min target=h100",
    ],
)
def test_what_cannot_be_sought_is_refused(arguments, tmp_path):
    ran = sweep(*arguments.split(), cwd=tmp_path)
    assert (ran.status, "size=m" in ran.stderr, ran.folder.exists()) == (2, True, False), ran


def test_the_library_finds_the_fewest_devices():
    require_gpu_compiler()
    rows = jax.ShapeDtypeStruct((2**20, 2**17), "float32")  # 512 GiB, and as much for the result
    result = pipeline.plan(abs, rows, devices="min", target="h100", in_specs=(P("x"),)).require()
    assert (result.record["devices"], "on 16 devices" in repr(result)) == (32, True)
