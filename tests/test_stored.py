"""Sweep folders of every released format open, whole, in this version.

They are as that release wrote them, less the report and submitit's pickles, and with neutral paths and host names.
"""

import json
import shutil
from pathlib import Path

import pytest

from support.command import pipeline

STORED = sorted((Path(__file__).parent / "stored").glob("format-?"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.copytree(request.param, tmp_path / "copy")
    return request.param


def measured(folder):
    """Findings are derived, and may be put better later."""
    points = json.loads((folder / "results.json").read_text())["points"]
    return [point | {"findings": [(f["code"], f["source"]) for f in point["findings"]]} for point in points]


def without_additions(new, old):
    return {key: without_additions(new[key], old[key]) for key in old} if isinstance(old, dict) else new


def test_collect_rebuilds_every_point_and_logs_it(stored, tmp_path):
    (tmp_path / "copy" / "results.json").unlink()
    ran = pipeline("collect", "copy", "tracking.uri=sqlite:///runs.db", cwd=tmp_path)
    assert (ran.status, "MLflow:" in ran.stdout) == (1, True), ran  # it holds a wrong point and a failed one
    for old, new in zip(measured(stored), measured(tmp_path / "copy"), strict=True):
        assert without_additions(new, old) == old
    assert "return jnp.cumsum(rows, axis=0)" in (tmp_path / "copy" / "report.html").read_text()


@pytest.mark.parametrize("verb", ["status", "resume"])
def test_a_verb_shows_it_and_runs_nothing_again(verb, stored, tmp_path):
    ran = pipeline(verb, "copy", cwd=tmp_path)
    assert ran.status == 1
    assert "6 points: 3 ok, 1 wrong, 1 skipped and 1 failed" in ran.stdout
    assert len(list((tmp_path / "copy" / "jobs").glob("*/*"))) == len(list((stored / "jobs").glob("*/*")))


def test_it_compares_with_itself(stored, tmp_path):
    ran = pipeline("compare", stored, "copy", cwd=tmp_path)
    assert (ran.status, "Compared 6 points" in ran.stdout) == (0, True), ran
