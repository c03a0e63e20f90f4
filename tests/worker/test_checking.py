"""Rounding is never called wrong, and a real error is never excused."""

from pathlib import Path

import jax
import pytest

from pipeline.runtime.executable import Executable
from support.command import write
from support.in_process import codes, opened

NUMERICS = Path(__file__).parents[1] / "workloads" / "numerics"


def statuses(name, size, *strategies, copies):
    with opened(NUMERICS / f"{name}.py", copies) as measure:
        return [record["status"] for record in measure(size, *strategies).values()]


@pytest.mark.parametrize("seed", range(3, 13))
def test_relu_training_is_right(seed, tmp_path):
    text = (NUMERICS / "relu_training.py").read_text().replace("SEED = 0", f"SEED = {seed}")
    with opened(write(tmp_path / "relu.py", text), tmp_path / "copies") as measure:
        assert measure(1024)["jit"]["status"] == "ok"


def test_relu_training_that_drops_one_row_is_wrong(tmp_path):
    assert statuses("relu_training", 1024, "drops_a_row", copies=tmp_path) == ["wrong"]


@pytest.mark.parametrize("size", [1024, 65536])
def test_a_sum_that_cancels_is_right_unless_it_forgets_a_row(size, tmp_path):
    assert statuses("cancelling", size, "jit", "forgets_a_row", copies=tmp_path) == ["ok", "wrong"]


def test_half_precision_is_allowed_its_rounding_and_no_more(tmp_path):
    found = statuses("half_precision", 4096, "jit", "shard_map", "loses_a_shard", copies=tmp_path)
    assert found == ["ok", "ok", "wrong"]


def test_a_mean_of_exponentials_is_caught_at_a_million_rows(tmp_path):
    assert statuses("mean_of_exponentials", 1_000_000, "jit", "shard_map", copies=tmp_path) == ["ok", "wrong"]


def test_a_chaotic_result_is_neither_right_nor_wrong(tmp_path):
    assert statuses("chaotic", 4096, "jit", copies=tmp_path) == ["unchecked"]


MISTAKES = {
    "nan": "output['scaled'] on device 3 is nan at [1023, 1]",
    "small_column": "output['scaled'] on device",
    "integer": "an error of 1, and integers must be exact",
    "half": "output['half'] on device",
    "dtype": "output['half'] has dtype float32, but the reference has bfloat16",
    "shape": "output['total'] has shape (1, 4), but the reference has (4,)",
    "swapped_shards": "output['scaled'] on device",
    "last_replica": "output['total'] on device 3",
    "missing_leaf": "has the leaves",
}


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    with opened(NUMERICS / "mistakes.py", tmp_path_factory.mktemp("copies")) as measure:
        return measure(1024, "jit", *MISTAKES)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_wrong_and_named(name, mistakes):
    assert mistakes["jit"]["status"] == "ok"
    assert mistakes[name]["status"] == "wrong"
    assert MISTAKES[name] in mistakes[name]["reason"]
    assert ("replicas_differ" in codes(mistakes[name])) == (name == "last_replica")


ROWS = """
    import jax, jax.numpy as jnp

    def make_inputs(size):
        return (jax.random.normal(jax.random.key(0), (size, 64)),)
"""


def test_nans_and_infinities_that_the_reference_has_are_not_wrong(tmp_path):
    path = write(tmp_path / "w.py", ROWS + "\n    fn = lambda x: (jnp.log(x), 1 / jnp.round(x))")
    with opened(path, tmp_path / "copies") as measure:
        assert measure(64)["jit"]["status"] == "unchecked"


def test_a_workloads_own_tolerance_and_reference_decide(tmp_path):
    more = """
    TOLERANCE = {"rtol": 1e-2}
    reference = lambda x: x
    fn = lambda x: x * 1.005
    VARIANTS = {"further": {"fn": lambda x: x * 1.02}}
    """
    with opened(write(tmp_path / "w.py", ROWS + more), tmp_path / "copies") as measure:
        assert [record["status"] for record in measure(64, "jit", "further").values()] == ["ok", "wrong"]


def test_a_reference_too_large_for_one_device_is_checked_at_a_smaller_size(tmp_path):
    path = write(tmp_path / "w.py", ROWS + '\n    fn = jnp.sin\n    VARIANTS = {"off": {"fn": jnp.cos}}')
    with opened(path, tmp_path / "copies") as measure:
        right, wrong = measure(8192, "jit", "off", devices=8, limit_bytes=3_000_000).values()
    assert (right["status"], wrong["status"]) == ("ok", "wrong")
    assert 1024 <= right["check"]["size"] < 8192
    assert wrong["reason"].startswith(f"At size {wrong['check']['size']}")


def test_a_reference_that_fits_at_no_size_leaves_the_point_unchecked(tmp_path):
    text = """
        import jax, jax.numpy as jnp
        from jax.sharding import PartitionSpec as P

        IN_SPECS = (P("x"),)
        make_inputs = lambda size: (jax.ShapeDtypeStruct((8192, 64), jnp.float32),)
        fn = jnp.sin
    """
    with opened(write(tmp_path / "w.py", text), tmp_path / "copies") as measure:
        record = measure(64, devices=8, limit_bytes=3_000_000)["jit"]
    assert (record["status"], record["check"]) == ("unchecked", None)


def test_a_variant_that_donates_unasked_fails_alone(tmp_path):
    more = """
    fn = jnp.sin
    donating = {"fn": jax.jit(jnp.sin, donate_argnums=0), "jit": False}
    VARIANTS = {"undeclared": donating, "declared": donating | {"donate": 0}}
    """
    with opened(write(tmp_path / "w.py", ROWS + more), tmp_path / "copies") as measure:
        for devices in (1, 2):
            records = measure(64, "undeclared", "declared", "jit", devices=devices)
            assert [record["status"] for record in records.values()] == ["failed", "ok", "ok"]
            assert "`donate`" in records["undeclared"]["reason"]


@pytest.mark.parametrize("step", ["compile", "run"])
def test_a_reference_that_exhausts_its_device_is_checked_at_a_smaller_size(step, tmp_path, monkeypatch):
    original = getattr(Executable, step)

    def exhausting(executable, *arguments):
        if executable.mesh.size == 1 and executable.inputs.size > 600:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")
        return original(executable, *arguments)

    monkeypatch.setattr(Executable, step, exhausting)
    path = write(tmp_path / "w.py", ROWS + '\n    fn = jnp.sin\n    VARIANTS = {"off": {"fn": jnp.cos}}')
    with opened(path, tmp_path / "copies") as measure:
        right, wrong = measure(1024, "jit", "off").values()
    assert (right["status"], wrong["status"]) == ("ok", "wrong")
    assert 256 <= right["check"]["size"] <= 600
