"""Sweep folders of every released format open, whole, in this version.

They are as that release wrote them, less the report and submitit's pickles, and with neutral paths and host names.
"""

import csv
import json
import shlex
import shutil
from pathlib import Path

import jax
import pytest

from pipeline.findings import findings
from pipeline.results.folder import SweepFolder, read_results
from pipeline.results.records import FORMAT
from pipeline.results.validation import DamagedError, valid_record
from pipeline.sweep.results import assemble
from support.command import pipeline
from support.needs import require_gpu_compiler

STORED = sorted((Path(__file__).parent / "stored").glob("format-*"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path / "copy")
    return request.param


def measured(folder):
    """Findings are derived, and may be put better later."""
    points = json.loads((folder / "results.json").read_text())["points"]
    return [point | {"findings": [(f["code"], f["source"]) for f in point["findings"]]} for point in points]


def without_additions(new, old):
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(without_additions, new, old))
    return {key: without_additions(new[key], old[key]) for key in old} if isinstance(old, dict) else new


def exit_status(folder):
    return int(any(point["status"] in ("wrong", "failed") for point in measured(folder)))


def quoted_lines(folder):
    return {f["source_text"] for point in read_results(folder / "results.json")["points"] for f in point["findings"]}


def columns(folder):
    return set(next(csv.reader((folder / "results.csv").read_text("utf-8-sig").splitlines())))


def test_collect_rebuilds_every_point_and_logs_it(stored, tmp_path):
    copy = tmp_path / "copy"
    (copy / "results.json").unlink()
    ran = pipeline("collect", "copy", "tracking.uri=sqlite:///runs.db", cwd=tmp_path)
    assert (ran.status, "MLflow:" in ran.stdout) == (exit_status(stored), True), ran
    assert without_additions(measured(copy), measured(stored)) == measured(stored)
    assert (json.loads((copy / "results.json").read_text())["format"], columns(stored) - columns(copy)) == (
        FORMAT,
        set(),
    )
    assert quoted_lines(copy) == quoted_lines(stored)
    for old, new in ((stored, "copy"), ("copy", stored / "results.json")):
        compared = pipeline("compare", old, new, "fail_on=full_gather", cwd=tmp_path)
        assert (compared.status, f"Compared {len(measured(stored))} points" in compared.stdout) == (0, True), compared


@pytest.mark.parametrize("verb", ["status", "resume"])
def test_a_verb_shows_it_and_runs_nothing_again(verb, stored, tmp_path):
    ran = pipeline(verb, "copy", cwd=tmp_path)
    assert (ran.status, f"{len(measured(stored))} points: " in ran.stdout) == (exit_status(stored), True), ran
    assert len(list((tmp_path / "copy" / "jobs").glob("*/*"))) == len(list((stored / "jobs").glob("*/*")))


@pytest.mark.parametrize("name", ["format-1", "format-1-sweep"])
def test_an_unfinished_one_resumes_and_compares_with_what_it_was(name, tmp_path):
    stored = STORED[0].with_name(name)
    copy, before = shutil.copytree(stored, tmp_path / "copy"), measured(stored)
    again = next(point["id"] for point in before if point["strategy"] == "jit")
    (copy / "points" / f"{again}.json").unlink()
    assert [p["id"] for p in assemble(SweepFolder(copy))["points"] if p["status"] == "pending"] == [again]
    ran = pipeline("resume", "copy", cwd=tmp_path)
    for old, new in zip(before, measured(copy), strict=True):
        assert (new["id"], new["status"]) == (old["id"], old["status"]), ran
        assert (new["time"] == old["time"]) == (old["id"] != again)
        assert {code for code, _ in old["findings"]} <= {code for code, _ in new["findings"]}
    assert f"Compared {len(before)} points" in pipeline("compare", stored, "copy", cwd=tmp_path).stdout


def outcome(point):
    """What does not depend on the clock, on rounding, or on which line of a merged collective is named."""
    sent = sorted((c["kind"], c["mesh_axes"], c["executions"], c["sent_bytes"]) for c in point["collectives"] or [])
    fields = [point[name] for name in ("id", "status", "mesh", "inputs", "outputs")]
    figures = point["memory"]["per_device_bytes"], (point["predicted"] or {}).get("flops")
    return *fields, sent, *figures, sorted(point["findings"]), (point["location"] or {}).get("cause")


@pytest.mark.parametrize("name", ["format-1-sweep", "format-1-plan", "format-1-search"])
def test_its_command_gives_the_same_results_today(name, tmp_path):
    stored = STORED[0].with_name(name)
    sweep = json.loads((stored / "results.json").read_text())["sweep"]
    if sweep["verb"] != "run":
        require_gpu_compiler()
    shutil.copy(*stored.glob("source/*/*.py"), tmp_path)
    flags = {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=false"}  # as those plans were compiled
    ran = pipeline(*shlex.split(sweep["command"])[3:], cwd=tmp_path, env=flags if sweep["verb"] != "run" else None)
    assert ran.status == exit_status(stored), ran
    now, before = measured(tmp_path / name), measured(stored)
    assert [(p["id"], p["status"]) for p in now] == [(p["id"], p["status"]) for p in before]
    if sweep["versions"]["jax"] == jax.__version__:  # the rest is XLA's choice
        for old, new in zip(before, now, strict=True):  # a search may find better layouts
            assert not old["layout"] or new["predicted"]["time_s"] <= 1.001 * old["predicted"]["time_s"]
        now, before = ([point for point in points if not point["layout"]] for points in (now, before))
        assert list(map(outcome, without_additions(now, before))) == list(map(outcome, before))


def earliest_record():
    return json.loads((STORED[0] / "points/rows-jit-d2-p1-n64.json").read_text())


@pytest.mark.parametrize(
    ("changes", "codes"),
    [
        ({}, ["full_gather"]),
        ({"kind": "all-reduce"}, ["full_gather"]),
        ({"kind": "collective-permute", "in_loop": True, "executions": 8}, ["collective_in_loop"]),
        ({"result_bytes": 4}, []),
    ],
)
def test_a_record_without_uses_keeps_its_findings(changes, codes):
    content = earliest_record()
    content["collectives"] = [content["collectives"][0] | {"result_shapes": [content["inputs"][0]["shape"]]} | changes]
    record = valid_record(content)
    assert [f["code"] for f in findings(record, lambda _: None) if f["code"] != "no_memory_saving"] == codes
    assert valid_record(json.loads(json.dumps(record))) == record


@pytest.mark.parametrize("damage", [{"inputs": 3}, {"memory": None}, {"memory": {}}, {"collectives": [{}]}])
def test_damage_is_not_taken_for_age(damage):
    with pytest.raises(DamagedError):
        valid_record(earliest_record() | damage)
