"""The cases, and every example of docs/findings.md with its remedy."""

import json
import re
from pathlib import Path

import jax
import pytest

from pipeline.resources import JOBS
from support.command import sweep, write
from support.in_process import codes, opened

TESTS = Path(__file__).parents[1]
CASES = json.loads((TESTS / "cases" / "expected.json").read_text())


def documented_examples():
    introduction, *sections = (TESTS.parent / "docs" / "findings.md").read_text().split("\n## ")
    code_in = re.compile(r"```python\n(.*?)```", re.S).findall
    return [
        pytest.param(section.split("`")[1], code_in(introduction)[0] + block, id=f"{section.split('`')[1]}-{number}")
        for section in sections
        for number, block in enumerate(code_in(section))
    ]


@pytest.mark.parametrize(("code", "text"), documented_examples())
def test_an_example_has_its_finding_and_the_remedy_removes_it(code, text, tmp_path):
    with opened(write(tmp_path / "example.py", text), tmp_path / "copies") as measure:
        records = measure(1024, "before", "after", limit_bytes=400_000 if code == "wont_fit" else None)
    assert code in codes(records["before"])
    assert (records["after"]["status"], codes(records["after"])) == ("ok", set())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    files = ",".join(str(TESTS / "cases" / f"{name}.py") for name in CASES)
    return sweep(f"workload={files}", "strategy=jit", "devices=4", "size=1024", cwd=tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("name", CASES)
def test_a_case_gets_its_status_and_findings(name, cases):
    expected = CASES[name].get(jax.__version__) or CASES[name]["0.12.1"]
    point = cases.point(workload=name)
    assert point["status"] == expected["status"]
    assert all(c["source"].startswith(f"{name}.py:") for c in point["collectives"] or [])
    assert point["bandwidth"] is None
    if expected["well_behaved"]:
        assert point["findings"] == []
    elif point["status"] != "failed" and name != "concat_split_axis":
        assert point["findings"]
        assert all(finding["source"].startswith(f"{name}.py:") for finding in point["findings"])


def test_wrong_cases_exit_1_and_a_compiler_error_names_the_users_line(cases):
    assert cases.status == 1
    crash = cases.point(workload="crop_concat_crash")
    assert "while compiling" in crash["reason"]
    assert "crop_concat_crash.py:21" in crash["reason"]


def test_a_gather_is_told_with_its_line_size_and_remedy(tmp_path):
    with opened(JOBS / "scatter.py", tmp_path) as measure:
        records = measure(16384, "traced_start", "ops_at", "ops_update_slice")
    (gather,) = [finding for finding in records["traced_start"]["findings"] if finding["code"] == "full_gather"]
    assert "dynamic_update_slice_in_dim" in gather["source_text"]
    assert gather["message"] == (
        f"{gather['source']} gathers all of a 4 MiB array onto each of 4 devices. Use pipeline.ops.update_slice."
    )
    assert records["ops_at"]["findings"] == records["ops_update_slice"]["findings"] == []


@pytest.mark.parametrize("name", ["cumsum_split_axis", "argsort_global", "scan_grad_accum", "uneven_constraint"])
def test_one_device_gets_no_finding(name, tmp_path):
    with opened(TESTS / "cases" / f"{name}.py", tmp_path) as measure:
        assert measure(1024, devices=1)["jit"]["findings"] == []


@pytest.mark.parametrize("size", [8, 64, 4096])
def test_an_ordinary_data_parallel_step_gets_no_finding(size, tmp_path):
    with opened(TESTS / "workloads" / "contract" / "optimizer.py", tmp_path) as measure:
        assert measure(size)["jit"]["findings"] == []


def test_bandwidth_is_given_only_to_a_program_that_is_one_collective(tmp_path):
    with opened(JOBS / "collectives.py", tmp_path / "a") as measure:
        records = measure(1024, "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute")
    assert all(record["status"] == "ok" and record["collectives"][0]["alone"] for record in records.values())
    with opened(TESTS / "cases" / "cumsum_split_axis.py", tmp_path / "b") as measure:
        assert [collective["alone"] for collective in measure(1024)["jit"]["collectives"]] == [False]
