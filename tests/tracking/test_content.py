import json
from pathlib import Path

import pytest
from tracking.sweeps import PROGRAM, artifacts_of, client_for, runs_of, scaling_points, write_sweep

from pipeline.analysis.verdict import verdict
from pipeline.report.colours import strategy_styles
from pipeline.tracking import views
from pipeline.tracking.curves import scaling_curves
from pipeline.tracking.links import sweep_route
from pipeline.tracking.point_runs import point_runs
from support.records import make_finding, make_predicted, make_record, working


def read_artifact(uri, run_id, name, folder):
    (folder / "download").mkdir(exist_ok=True)
    return Path(client_for(uri).download_artifacts(run_id, name, str(folder / "download"))).read_text()


def history(uri, run, name):
    return {metric.step: metric.value for metric in client_for(uri).get_metric_history(run.info.run_id, name)}


def saved_views(uri, logged):
    """Those of the menu."""
    tags = client_for(uri).get_experiment(logged.experiment_id).tags
    return {name for name in tags if "sharedViewState" in name and not name.endswith(f"-{views.ALL_SWEEPS}")}


def test_a_point_has_its_axes_numbers_findings_and_files(uri, log, tmp_path):
    findings = [make_finding(), make_finding(code="output_replicated", expected=True)]
    point = make_record(processes=2, xla_flags="fast", findings=findings)
    results = write_sweep(tmp_path, [point])
    (run,) = runs_of(uri, log(results), "point")

    axes = ("workload", "strategy", "devices", "processes", "size", "xla_flags")
    assert {axis: run.data.params[axis] for axis in axes} == {axis: str(point[axis]) for axis in axes}
    assert run.data.metrics["median_s"] == point["time"]["median_s"]
    assert run.data.metrics["time_ms"] == pytest.approx(point["time"]["median_s"] * 1e3, rel=1e-3)
    assert run.data.metrics["per_device_bytes"] == point["memory"]["per_device_bytes"]
    assert run.data.metrics["sent_bytes"] == 12
    assert "peak_bytes" not in run.data.metrics
    assert (run.data.tags["findings"], run.data.tags["expected_findings"]) == ("full_gather", "output_replicated")
    assert findings[0]["message"] in run.data.tags["mlflow.note.content"]
    assert run.data.tags["mlflow.runColor"] == strategy_styles(results)["jit"].colour
    assert json.loads(read_artifact(uri, run.info.run_id, "record.json", tmp_path)) == point
    assert read_artifact(uri, run.info.run_id, "program.txt", tmp_path) == PROGRAM


def test_every_status_has_a_run_and_problems_can_be_filtered(uri, log, tmp_path):
    statuses = ["ok", "wrong", "unchecked", "failed", "skipped", "pending"]
    points = [make_record(strategy=status, status=status) for status in statuses]
    logged = log(write_sweep(tmp_path, [*points, make_record(strategy="big", memory={"limit_bytes": 1})]))

    runs = {run.data.params["strategy"]: run for run in runs_of(uri, logged, "point")}
    assert {name: run.info.status for name, run in runs.items()} == {
        **dict.fromkeys(["ok", "unchecked", "skipped"], "FINISHED"),
        **dict.fromkeys(["wrong", "failed", "big"], "FAILED"),
        "pending": "SCHEDULED",
    }
    assert runs["pending"].data.metrics == runs["failed"].data.metrics == {}
    assert points[1]["reason"] in runs["wrong"].data.tags["mlflow.note.content"]
    problems = client_for(uri).search_runs([logged.experiment_id], "tags.problem LIKE '%'")
    assert {run.info.run_name.split(" 4d")[0] for run in problems} == {"WRONG wrong", "FAILED failed", "TOO BIG big"}


def test_the_parent_waits_for_the_report_and_holds_the_verdict(uri, log, tmp_path):
    results = write_sweep(tmp_path, scaling_points(), commit="abc", command="sweep tracking.uri=http://me:secret@host")

    def views_ready():
        (tmp_path / "plots").mkdir()
        (tmp_path / "plots" / "time.svg").write_text("<svg/>")
        (tmp_path / "report.html").write_text("<p>report")

    (parent,) = runs_of(uri, log(results, views_ready=views_ready), "sweep")
    assert artifacts_of(uri, parent.info.run_id) == ["plots", "report.html", "results.json"]
    assert verdict(results)["loss"][0] in parent.data.tags["mlflow.note.content"]
    assert (parent.data.params["commit"], parent.data.params["version.jax"]) == ("abc", "0.10.2")
    assert "secret" not in str(parent.data) + read_artifact(uri, parent.info.run_id, "results.json", tmp_path)


def test_curves_have_device_counts_as_steps_and_leave_out_wrong_points(uri, log, tmp_path):
    weak = make_record(devices=2, size=2048, scaling="weak", seconds=5e-3, noise=0)
    (curve,) = runs_of(uri, log(write_sweep(tmp_path, [*scaling_points(), weak])), "curve")

    assert curve.data.params["strategy"] == "jit"
    assert history(uri, curve, "time_ms/loss 1Ki") == pytest.approx({1: 4, 4: 2})
    assert history(uri, curve, "speedup/loss 1Ki") == pytest.approx({1: 1, 4: 2})
    assert history(uri, curve, "efficiency/loss 1Ki per device") == pytest.approx({1: 1, 2: 0.8})


def test_a_chart_finds_exactly_its_runs_and_mixes_neither_processes_nor_parameters(uri, log, tmp_path):
    points = [
        make_record(strategy=name, devices=d, processes=p, params={"seq": seq}, seconds=p * seq * 1e-3, noise=0)
        for name, p, seq in [("a", 1, 1), ("b", 1, 1), ("a", 2, 1), ("a", 1, 3)]
        for d in (2, 4)
    ]
    points += [
        make_record(strategy="small", devices=d, size=8, params={"seq": 1}, seconds=5e-3, noise=0) for d in (2, 4)
    ]
    results = write_sweep(tmp_path, points)
    search, experiments = client_for(uri).search_runs, [log(results).experiment_id]
    drawn = [
        sorted((run.data.params["strategy"], *history(uri, run, charts.metrics[0]).values()) for run in found)
        for charts in scaling_curves(results).charts
        if (found := search(experiments, charts.condition))
    ]
    assert sorted(drawn) == [[("a", 1, 1), ("b", 1, 1)], [("a", 2, 2)], [("a", 3, 3)], [("small", 5, 5)]]


def test_a_plan_has_curves_of_memory_and_marks_what_it_predicts(uri, log, tmp_path):
    points = [
        working(900, devices=n, status="planned", memory={"per_device_bytes": 2**30 // n}, predicted=predicted)
        for n, predicted in {8: make_predicted(0.8), 64: make_predicted(0.2, unmodelled=["sort"])}.items()
    ]
    logged = log(write_sweep(tmp_path, points))
    (curve,) = runs_of(uri, logged, "curve")
    assert history(uri, curve, "memory_MiB/loss 1Ki") == {8: 128, 64: 16}
    assert history(uri, curve, "predicted_time_ms/loss 1Ki") == pytest.approx({8: 900, 64: 300})
    assert history(uri, curve, "predicted_gpu_hours/loss 1Ki") == pytest.approx({8: 2.222, 64: 5.926}, rel=1e-3)
    (bound,) = (run.data for run in runs_of(uri, logged, "point") if run.data.params["devices"] == "64")
    assert (bound.tags["predicted"], bound.metrics["predicted_tokens_per_s"]) == ("≥ 300 ms", 3000)
    assert not {"time_ms", "median_s", "tokens_per_s"} & bound.metrics.keys()


def test_a_point_has_its_further_axes_its_tables_and_its_trace(uri, log, tmp_path):
    axes = {"params": {"seq": 64, "remat": False}, "asked_mesh": {"x": 4}, "env": {"A B": "Ring"}}
    profile = [{"source": "a|b.py:3", "kind": "compute", "time_s": 1e-3}]
    (tmp_path / "t.json.gz").write_text("trace")
    (run,) = runs_of(
        uri, log(write_sweep(tmp_path, [working(8, **axes, profile=profile, trace="t.json.gz", noise=0)])), "point"
    )
    assert {"params.seq": "64", "params.remat": "false", "mesh.x": "4"}.items() < run.data.params.items()
    assert ("Ring" in run.data.params.values(), run.data.metrics["tokens_per_s"]) == (True, 8000)
    assert "\n    a|b.py:3  1 ms   100%  compute" in run.data.tags["mlflow.note.content"]
    assert read_artifact(uri, run.info.run_id, "trace.json.gz", tmp_path) == "trace"


def test_a_scripts_point_has_its_step_and_no_size(tmp_path):
    step = {"name": "train_step", "source": "train.py:12", "call": 3, "others": [], "note": None}
    results = write_sweep(tmp_path, [make_record(strategy="script")])
    results["points"][0] |= {"size": None, "step": step, "check": None}
    (run,) = point_runs(results, tmp_path)
    assert (run.name, run.params["step"], run.tags["step_source"]) == ("script 4d", "train_step", "train.py:12")
    assert "size" not in run.params


def test_a_sweep_that_the_first_release_logged_gets_its_views_again(uri, experiment, log, tmp_path):
    logged = log(write_sweep(tmp_path, scaling_points()))
    client, before = client_for(uri), saved_views(uri, logged)
    released = {"sweep_id": "20260101-120000-abcd", "name": "example", "created_ms": 0, "points": 3, "problems": True}
    released |= {
        "axes": ["size"],
        "metrics": ["time_ms"],
        "curves": {"loss 1Ki": ["time_ms"]},
        "virtual_devices": False,
    }
    client.set_tag(logged.parent_run_id, "mlflow.shardsweep.layout", json.dumps(released))
    for name in before:
        client.delete_experiment_tag(logged.experiment_id, name)
    sweep_route(uri, experiment, None)
    assert saved_views(uri, logged) == before


def test_odd_and_long_text_is_logged_once(uri, log, tmp_path):
    odd = "é'\"%[x](y)=,\x00\x1b\udc80" + "長" * 9000
    findings = [make_finding(message=odd, source_text=odd)] * 9
    points = [
        make_record(devices=n, findings=findings, reason=odd) | {"id": f"{n}.{size}", "workload": odd, "size": size}
        for n in (1, 2)
        for size in range(10**12, 10**12 + 9)
    ]
    points[0]["check"]["max_abs_error"] = float("inf")
    results = write_sweep(tmp_path, [point | {"strategy": odd} for point in points], name=odd, command=odd)

    runs = runs_of(uri, log(results), "point")
    assert len(runs) == len(points)
    assert max(run.data.metrics.get("max_abs_error", 0) for run in runs) == 0
    assert max(map(len, client_for(uri).get_experiment(runs[0].info.experiment_id).tags.values())) < 5000  # MLflow 3.10
    assert log(results).runs_written == 0


def test_old_views_are_pruned_and_come_back_when_asked_for(uri, experiment, log, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "MOST_VIEWS", 3)
    sweeps = [
        write_sweep(tmp_path, [make_record()], id=f"s{day}", created=f"2026-01-0{day}T00:00:00+00:00")
        for day in range(1, 5)
    ]
    logged = log(sweeps[0])
    (first,) = saved_views(uri, logged)
    client_for(uri).set_experiment_tag(logged.experiment_id, "mlflow.sharedViewState.mine", "{}")
    for results in sweeps[1:]:
        log(results)
    assert len(saved_views(uri, logged)) == 3
    assert first not in saved_views(uri, logged)

    assert sweep_route(uri, experiment, None) == views.route(logged.experiment_id, "s4")
    assert first.removeprefix("mlflow.sharedViewState.") in sweep_route(uri, experiment, "s1")
    assert len(saved_views(uri, logged)) == 3
    assert {first, "mlflow.sharedViewState.mine"} < saved_views(uri, logged)
