"""Large arrays take no memory in a plan, and no value of theirs can be read."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.failures import PointError
from pipeline.frontends.script import guarding


@pytest.fixture(scope="module")
def report():
    program = Path(__file__).parent / "programs/stand_in_routes.py"
    ran = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_what_is_large_or_comes_from_a_stand_in_is_one(report):
    assert report["made"] == {name: [True, "stopped"] for name in report["made"]}
    assert report["sharding"]


def test_no_way_of_reading_gets_past(report):
    assert report["read"] == dict.fromkeys(report["read"], "stopped") | {"memoryview": "refused"}
    assert report["called"] == 0


def test_small_arrays_and_the_counters_of_a_large_program_are_real(report):
    assert report["real"] == [[0, 2, 4], 7, False, True]


def test_many_arrays_of_middling_size_do_not_add_up(report):
    assert 0 < report["middling"] <= 256 * 2**20


def test_a_program_that_never_runs_still_has_its_flops(report):
    assert report["flops"] == pytest.approx(2 * 2**51 / 4, rel=0.01)


def test_a_script_that_fills_memory_is_stopped_at_its_line(monkeypatch):
    guarding.MemoryWatch().check()
    monkeypatch.setattr(guarding.host_memory, "available_bytes", lambda: 1 << 20)
    with pytest.raises(PointError, match=r"at test_stand_ins\.py:\d+,"):
        guarding.MemoryWatch().check()
