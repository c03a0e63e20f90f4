"""Verdict, report, MLflow and `compare` on real sweeps, through the command line."""

import csv
import html
import json
from pathlib import Path

import pytest
from tracking.sweeps import client_for

from pipeline.analysis.verdict import sweep_caveats, verdict
from pipeline.tracking import absolute_uri
from support.command import pipeline, sweep, write

PMAPS = ("workload=loss", "strategy=[pmap,pmap_unplaced]", "devices=2", "size=100k", "timing.samples=10")
WORKLOAD = """
    import jax
    import jax.numpy as jnp
    from jax.sharding import PartitionSpec as P

    IN_SPECS = (P("x"),)

    def make_inputs(size):
        return (jax.random.normal(jax.random.key(0), (size, 8)),)

    def fn(rows):
        return {}
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def logged(home):
    ran = sweep(*PMAPS, f"tracking.uri={absolute_uri(None, home)}", cwd=home)
    assert ran.status == 0, ran
    return ran


def test_the_terminal_starts_with_the_verdict_and_the_report_repeats_it(logged):
    sentences = [*verdict(logged.results)["loss"], *sweep_caveats(logged.results)]
    assert sentences[0].startswith("Use pmap")
    assert sentences[-1].endswith("say nothing about scaling.")
    lines = [line.strip() for line in logged.stdout.partition("\n\n")[2].splitlines()]
    assert lines[: len(sentences) + 2] == ["loss", *sentences, ""]
    assert (lines[len(sentences) + 2].split()[0], "Traffic by line:" in lines) == ("workload", False)
    report = html.unescape((logged.folder / "report.html").read_text(encoding="utf-8"))
    assert all(part in report for part in (*sentences, "pmap_unplaced: copies", "inputs not placed"))


def test_a_sweep_is_a_parent_run_with_a_child_for_each_point(logged, home):
    client = client_for(absolute_uri(None, home))
    runs = client.search_runs([client.get_experiment_by_name("shardsweep").experiment_id])
    (parent,) = (run for run in runs if run.data.tags["kind"] == "sweep")
    children = {run.data.params["strategy"]: run for run in runs if run is not parent}

    def artifact(run, name):
        return Path(client.download_artifacts(run.info.run_id, name, str(home))).read_text(encoding="utf-8")

    assert (len(runs), {run.info.status for run in runs}) == (3, {"FINISHED"})
    assert verdict(logged.results)["loss"][0] in parent.data.tags["mlflow.note.content"]
    assert artifact(parent, "report.html") == (logged.folder / "report.html").read_text(encoding="utf-8")
    assert "<svg" in artifact(parent, "plots/loss-time.svg")
    for point in logged.points():
        child = children[point["strategy"]]
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert (child.data.params["devices"], child.data.params["size"]) == ("2", "100000")
        assert child.data.metrics["median_s"] == point["time"]["median_s"]
        assert json.loads(artifact(child, "record.json")) == point
        assert "all-reduce" in artifact(child, "program.txt")


def test_two_runs_of_one_sweep_pass_the_gate(logged, home):
    assert sweep(*PMAPS, cwd=home, out="again").status == 0
    compared = pipeline("compare", logged.folder, "again", cwd=home)
    assert compared.status == 0, compared
    assert compared.stdout.startswith("Compared 2 points")
    assert compared.stdout.endswith("Passed: no regression.\n")


def test_two_plans_show_a_new_gather(tmp_path):
    for out, result in (
        ("old", "jnp.cumsum(rows, axis=1)"),
        ("new", "jax.lax.with_sharding_constraint(rows, P()) * 2"),
    ):
        write(tmp_path / "model.py", WORKLOAD.format(result))
        assert sweep("plan", "workload=model.py", "strategy=jit", "devices=4", cwd=tmp_path, out=out).status == 0
    compared = pipeline("compare", "old", "new", "fail_on=[full_gather]", cwd=tmp_path)
    assert compared.status == 1, compared
    assert "Chattier (1)\n  model jit on 4 devices at size 4,096: sent nothing, now" in compared.stdout
    assert "full_gather: model.py:11" in compared.stdout


def test_sets_of_flags_compete(tmp_path):
    flags = {"plain": "", "fast": "--xla_cpu_enable_fast_min_max=true"}
    axis = f"xla_flags={{plain:'',fast:'{flags['fast']}'}}"
    ran = sweep("workload=loss", "strategy=jit", "devices=1", axis, "timing.samples=10", cwd=tmp_path)
    assert ran.status == 0, ran
    assert [flags["fast"] in ran.point(xla_flags=name)["environment"]["xla_flags"] for name in flags] == [False, True]
    for text in (ran.stdout, (ran.folder / "report.html").read_text(encoding="utf-8")):
        assert all(part in text for part in ("jit [plain]", "jit [fast]", "Sets of XLA flags ran in separate batches"))


def test_weak_scaling_keeps_the_size_per_device(tmp_path):
    ran = sweep("workload=loss", "strategy=jit", "devices=[1,2]", "size=1000", "scaling=weak", cwd=tmp_path)
    assert ran.status == 0, ran
    with (ran.folder / "results.csv").open(encoding="utf-8-sig") as table:
        assert [(row["devices"], row["size"]) for row in csv.DictReader(table)] == [("1", "1000"), ("2", "2000")]
    assert "size/device" in ran.stdout
    assert "on 1 and 2 devices at size 1,000 per device" in ran.stdout
    report = (ran.folder / "report.html").read_text(encoding="utf-8")
    assert all(part in report for part in (">size 1,000 per device<", ">ideal<", "<th>Efficiency</th>"))
