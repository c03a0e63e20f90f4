"""The workload contract through the command line, in one process and across two."""

import csv
import statistics
from pathlib import Path

import pytest

from support.command import sweep, write

WORKLOADS = Path(__file__).parents[1] / "workloads"
STANDARD = ["jit", "explicit", "shard_map", "pmap", "pmap_unplaced"]
BOTH = pytest.mark.parametrize("processes", [1, 2])


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return sweep(
        f"+sweep={WORKLOADS / 'contract' / 'sweep.yaml'}", "timing.samples=6", cwd=tmp_path_factory.mktemp("c")
    )


def statuses(ran, workload, processes):
    return {p["strategy"]: p["status"] for p in ran.points(workload=workload, devices=4, processes=processes)}


@BOTH
def test_every_kind_of_input_and_dtype_works_under_every_strategy(ran, processes):
    assert statuses(ran, "dtypes", processes) == dict.fromkeys(STANDARD, "ok")
    inputs = {
        leaf["path"]: leaf for leaf in ran.point(workload="dtypes", strategy="jit", processes=processes)["inputs"]
    }
    half = inputs["rows['half']"]
    assert (half["shape"], half["dtype"], half["spec"]) == ([64, 4], "bfloat16", ["x", None])


@BOTH
def test_an_optax_state_is_donated_with_the_default_specs(ran, processes):
    assert statuses(ran, "optimizer", processes) == {"jit": "ok", "explicit": "ok"}
    assert "optimizer has no IN_SPECS: splitting batch on axis 0" in ran.stdout


@BOTH
def test_a_mesh_of_two_axes_runs_in_64_bits_and_skips_what_cannot_apply(ran, processes):
    expected = dict.fromkeys(STANDARD, "skipped") | {"jit": "ok", "shard_map": "ok"}
    assert statuses(ran, "two_axes", processes) == expected
    point = ran.point(workload="two_axes", strategy="jit", processes=processes)
    assert point["mesh"] == {"data": 2, "model": 2}
    assert point["outputs"][0]["dtype"] == "float64"
    assert [(c["kind"], c["mesh_axes"], c["group_size"]) for c in point["collectives"]] == [
        ("all-reduce", ["model"], 2)
    ]


@BOTH
def test_variants_replace_the_modules_settings(ran, processes):
    found = statuses(ran, "variants", processes)
    assert found.pop("off_by_a_little") == "wrong"
    assert found == dict.fromkeys(["jit", "explicit", "by_column", "whole", "placed", "from_host"], "ok")
    points = {p["strategy"]: p for p in ran.points(workload="variants", processes=processes)}
    assert points["by_column"]["outputs"][0]["spec"] == [None, "c"]
    assert points["by_column"]["memory"]["per_device_bytes"] == points["jit"]["memory"]["per_device_bytes"] / 2
    assert points["from_host"]["collectives"] is points["from_host"]["memory"]["per_device_bytes"] is None
    assert {(f["code"], f["expected"]) for f in points["whole"]["findings"]} >= {("full_gather", True)}
    assert points["whole"]["collectives"][0]["source"].startswith("variants")


@BOTH
def test_inputs_that_cannot_be_traced_are_made_eagerly(ran, processes):
    assert statuses(ran, "untraceable", processes) == {"jit": "ok", "explicit": "ok"}


@BOTH
def test_unplaced_inputs_are_seen_being_copied_and_placed_ones_are_not(ran, processes):
    points = {p["strategy"]: p for p in ran.points(workload="loss", processes=processes)}
    assert {name: [f["code"] for f in p["findings"]] for name, p in points.items()} == {
        name: ["transfer_per_call"] * (name == "pmap_unplaced") for name in STANDARD
    }
    assert points["jit"]["transfers"] == points["pmap"]["transfers"] == []
    assert [(c["kind"], c["result_bytes"], c["sent_bytes"]) for c in points["jit"]["collectives"]] == [
        ("all-reduce", 8, 12)
    ]


def test_data_parallel_training_equals_one_devices_across_processes(ran):
    points = ran.points(workload="data_parallel")
    assert [(p["strategy"], p["status"], p["findings"]) for p in points] == [
        (strategy, "ok", []) for strategy in ("jit", "update_outside", "shard_map")
    ]


def test_a_replica_on_another_process_is_checked(ran):
    point = ran.point(workload="mistakes")
    assert point["status"] == "wrong"
    assert "on device 3 (rank 1)" in point["reason"]


def test_a_time_is_the_median_of_the_samples_that_are_kept(ran):
    points = ran.points(workload="loss", processes=2)
    assert len({point["time"]["turn_group"] for point in points}) == 1
    for point in points:
        time = point["time"]
        assert len(time["samples_s"]) == 6
        assert time["ci_low_s"] <= time["median_s"] == statistics.median(time["samples_s"]) <= time["ci_high_s"]
        assert time["compile_s"] > 0 < time["placement_s"]
        assert point["memory"]["per_device_bytes"] < point["memory"]["unsharded_bytes"] / 3
        assert point["memory"]["peak_bytes"] is None


def test_the_sweep_has_its_provenance_a_line_for_each_point_and_exits_1(ran):
    assert ran.status == 1
    info = ran.results["sweep"]
    assert {"jax", "python", "submitit"} <= set(info["versions"])
    assert "timing.samples=6" in info["command"]
    with (ran.folder / "results.csv").open(encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == len(ran.points())
    assert "say nothing about scaling" in ran.stdout


def test_a_sample_is_the_slowest_ranks_and_an_error_has_the_users_traceback(tmp_path):
    write(
        tmp_path / "slow.py",
        """
        import time
        import jax, jax.numpy as jnp
        import numpy as np

        def make_inputs(size):
            return (np.random.default_rng(None if size == 8 else 0).normal(size=size),)

        def fn(x):
            return x + 1

        def dawdle(x):
            time.sleep(0.05 * jax.process_index())
            return fn(x)

        def broken(x):
            raise KeyError("no such weight")

        VARIANTS = {"broken": {"fn": broken}, "dawdle": {"fn": dawdle, "jit": False}}
        """,
    )
    ran = sweep("workload=slow.py", "strategy=broken,dawdle", "devices=2", "processes=2", "size=4,5,8", cwd=tmp_path)
    assert min(ran.point(strategy="dawdle", size=4)["time"]["samples_s"]) >= 0.05
    broken = ran.point(strategy="broken", size=4)
    assert "KeyError at slow.py:16" in broken["reason"]
    assert 'raise KeyError("no such weight")' in broken["failure"]["traceback"]
    assert "pipeline/worker" not in broken["failure"]["traceback"]
    assert ran.point(strategy="dawdle", size=5)["status"] == "skipped"
    assert "gives the processes different data" in ran.point(strategy="dawdle", size=8)["reason"]
