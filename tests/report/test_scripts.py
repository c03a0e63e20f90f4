import re

import pytest

from pipeline.analysis.scaling import scaling_series
from pipeline.cli import summary
from pipeline.cli.terminal import console
from pipeline.report.page import write_report
from pipeline.results.points import SCRIPT_STAGE
from support.records import make_record, make_results, working

STEP = {
    "name": "update",
    "source": "train.py:40",
    "call": 3,
    "others": [{"name": "score", "source": None, "calls": 2}],
    "note": None,
}


def of_a_script(make=make_record, **fields):
    record = make(workload="train", strategy="script", step=STEP, **fields) | {"size": None}
    return record | {"check": record["check"] and record["check"] | {"size": None}}


@pytest.mark.parametrize("scaling", ["strong", "weak"])
def test_a_script_has_its_step_and_its_output_shown_and_no_size(scaling, tmp_path):
    failure = {"stage": SCRIPT_STAGE, "rank": 0, "log": None, "traceback": "<no data>\n" + "more\n" * 20}
    points = [of_a_script(devices=devices, seconds=1 / devices, scaling=scaling) for devices in (1, 2, 4)]
    points.append(of_a_script(devices=8, status="wrong", scaling=scaling, env={"A": "b"}))
    points.append(of_a_script(devices=16, status="failed", failure=failure, scaling=scaling))
    results = make_results(points)
    with console.capture() as captured:
        summary.show_points(results, tmp_path)
        summary.show_verdict(results)
    write_report(results, tmp_path)
    page = re.sub(r"<style.*?</style>|<[^>]*>", " ", (tmp_path / "report.html").read_text(), flags=re.S)
    for text in (captured.get(), page):
        assert re.findall(r".{20}(?:\bsizes?\b|None).{20}", text, re.S) == []
        assert all(word in text for word in ("update (train.py:40)", "call 3", "score (2 calls)", "no data"))


def test_a_scripts_speed_up_counts_work_that_grows_with_its_devices():
    points = [of_a_script(working, per_call=100 * devices, devices=devices, noise=0) for devices in (1, 4)]
    assert scaling_series(points)[0].steps[-1].speedup.value == pytest.approx(4)
