"""A reference's answer that another job has kept spares work, and changes no verdict."""

import pytest

from pipeline import provenance
from pipeline.numerics.one_device import OneDevice
from pipeline.numerics.reference_cache import ReferenceCache
from pipeline.runtime import filling
from support.command import sweep, write
from support.in_process import opened

WORKLOAD = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"), P())
scale = jax.jit(lambda x: x * np.full(8, {scale}, np.float32))

def make_inputs(size):
    return jax.random.normal(jax.random.key({key}), (size, 8), "{dtype}"), np.full(8, {host}, np.float32)

def fn(x, w):
    return scale(x).sum(0) * w, (x > 0).sum()

def per_shard(x, w):
    return jax.lax.psum(x.sum(0) * {sharded_scale}, "x") * w, jax.lax.psum((x > 0).sum(), "x")
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Returns its record, what it kept, and how many programs it compiled for one device."""
    compiles, compiled_for_one = [], OneDevice.of
    monkeypatch.setattr(OneDevice, "of", lambda *a, **k: compiles.append(1) or compiled_for_one(*a, **k))

    def run(content=None, devices=4, **changed):
        text = WORKLOAD.format(**{"scale": 2, "sharded_scale": 2, "key": 0, "host": 1, "dtype": "float32"} | changed)
        folder, kept = tmp_path / str(len(list(tmp_path.iterdir()))), []
        compiles.clear()
        with opened(write(folder / "w.py", text), folder / "copies") as measure:
            record = measure(64, "shard_map", devices=devices, cache=ReferenceCache(content, kept.append))["shard_map"]
        return record, kept[-1] if kept else None, len(compiles)

    return run


def test_a_kept_answer_gives_the_same_record_without_a_reference(job):
    _, kept, _ = job(devices=2)
    (alone, _, own_compiles), (helped, _, compiles) = job(), job(kept)
    assert (alone["status"], own_compiles, compiles) == ("ok", 1, 0)
    for field in ("status", "check", "fingerprints", "memory", "findings"):
        assert helped[field] == alone[field]


@pytest.mark.parametrize(("same_machine", "expected"), [(True, 0), (False, 1)])
def test_what_makes_the_inputs_is_compiled_again_only_on_another_machine(job, monkeypatch, same_machine, expected):
    alone, kept, _ = job(devices=2)
    lowerings, lower = [], filling.lowered_with_random
    monkeypatch.setattr(filling, "lowered_with_random", lambda traced: lowerings.append(1) or lower(traced))
    if not same_machine:
        monkeypatch.setattr(provenance, "cpu_model", lambda: "another")
    helped = job(kept)[0]
    assert (helped["status"], len(lowerings)) == ("ok", expected)
    assert helped["fingerprints"]["inputs"] == alone["fingerprints"]["inputs"]


def test_a_wrong_result_is_judged_and_located_by_its_own_reference(job):
    (alone, kept_of_wrong, _), (helped, _, _) = job(sharded_scale=3), job(job()[1], sharded_scale=3)
    assert (alone["status"], kept_of_wrong) == ("wrong", None)
    assert (helped["reason"], helped["findings"]) == (alone["reason"], alone["findings"])


def test_the_answer_of_another_function_excuses_nothing(job):
    """The sharded result equals the kept one, and only a constant inside a `jit` tells the two references apart."""
    assert job(job()[1], scale=3)[0]["status"] == "wrong"


@pytest.mark.parametrize("other_inputs", [{"key": 1}, {"host": 2}])
def test_other_inputs_raise_no_alarm(job, other_inputs):
    record, _, compiles = job(job()[1], **other_inputs)
    assert (record["status"], compiles) == ("ok", 1)


def test_a_damaged_answer_is_ignored(job):
    kept = job()[1]
    for stump in (b"", bytes(len(kept)), kept[: len(kept) // 2]):
        assert job(stump)[0]["status"] == "ok"


def test_nothing_is_kept_in_16_bits(job):
    assert job(dtype="bfloat16")[1] is None


def test_the_jobs_of_a_sweep_share_an_answer_across_processes(tmp_path):
    counting = "\nimport sys\nplain = fn\ndef fn(x, w):\n    print('traced', file=sys.stderr)\n    return plain(x, w)\n"
    write(tmp_path / "w.py", WORKLOAD.format(scale=2, sharded_scale=2, key=0, host=1, dtype="float32") + counting)
    ran = sweep("workload=w.py", "strategy=shard_map", "devices=2", "processes=1,2", "size=64", cwd=tmp_path)
    assert [point["status"] for point in ran.points()] == ["ok", "ok"]
    assert ran.point(processes=1)["check"] == ran.point(processes=2)["check"]
    logs = [next(ran.folder.glob(f"jobs/d2-p{n}/*/*_0_log.out")).read_text() for n in (1, 2)]
    assert [log.count("traced") for log in logs] == [1, 1]  # one trace both names the answer and computes it
    assert len(list(ran.folder.glob("jobs/answers/*"))) == 1
