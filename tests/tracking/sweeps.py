"""Small sweeps to log, and what MLflow then holds."""

import json

from pipeline.tracking.library import load_mlflow
from support.records import make_record, make_results

PROGRAM = "HloModule jit_fn\n"
BOOKKEEPING = ("mlflow.shardsweep.content", "mlflow.shardsweep.former_id")


def scaling_points():
    return [
        make_record(strategy="jit", devices=1, seconds=4e-3, noise=0),
        make_record(strategy="jit", devices=4, seconds=2e-3, noise=0),
        make_record(strategy="pmap", devices=4, seconds=1e-3, status="wrong"),
    ]


def write_sweep(folder, points, **sweep):
    results = make_results(points, **sweep)
    (folder / "programs").mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results))
    for point in results["points"]:
        program = folder / "programs" / f"{point['id']}.txt"
        program.unlink(missing_ok=True)
        if point["collectives"] is not None:
            program.write_text(PROGRAM)
    return results


def client_for(uri):
    load_mlflow()
    from mlflow import MlflowClient

    return MlflowClient(uri)


def runs_of(uri, logged, kind=None, view_type=1):
    return client_for(uri).search_runs([logged.experiment_id], f"tags.kind = '{kind}'" if kind else "", view_type)


def artifacts_of(uri, run_id):
    return sorted(file.path for file in client_for(uri).list_artifacts(run_id))


def contents(uri, logged):
    """Everything about an experiment's runs but their ids, which are checked here."""
    summary = []
    for run in runs_of(uri, logged):
        tags = {name: value for name, value in run.data.tags.items() if name not in BOOKKEEPING}
        if tags["kind"] == "sweep":
            assert run.info.run_id == logged.parent_run_id
            tags["mlflow.note.content"] = tags["mlflow.note.content"].replace(f"/{logged.experiment_id}/", "/")
        else:
            assert tags.pop("mlflow.parentRunId") == logged.parent_run_id
        files = artifacts_of(uri, run.info.run_id)
        summary.append((run.info.run_name, run.info.status, run.data.params, run.data.metrics, tags, files))
    return sorted(summary, key=lambda entry: entry[0])


def assert_one_run_per_point(uri, logged, results):
    runs = [run for run in runs_of(uri, logged) if run.data.tags["sweep_id"] == results["sweep"]["id"]]
    points = [run.data.tags for run in runs if run.data.tags["kind"] == "point"]
    assert sorted((tags["point_id"], tags["status"]) for tags in points) == sorted(
        (point["id"], point["status"]) for point in results["points"]
    )
    assert {tags["mlflow.parentRunId"] for tags in points} == {logged.parent_run_id}
    assert [run.info.run_id for run in runs if run.data.tags["kind"] == "sweep"] == [logged.parent_run_id]
    assert "RUNNING" not in {run.info.status for run in runs}
