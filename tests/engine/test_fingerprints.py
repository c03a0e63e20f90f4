"""`compare` notices changed outputs, but not their rounding or their layout."""

import json

import numpy as np
import pytest

from pipeline.analysis.comparison.values import compare_values
from pipeline.numerics import fingerprints
from support.command import write
from support.in_process import opened

WORKLOAD = """
    import jax.numpy as jnp, numpy as np
    from jax.sharding import PartitionSpec as P

    EDITS = {
        None: lambda x, w: x @ w * 0.1,
        "regrouped": lambda x, w: (x[:, :32] @ w[:32] + x[:, 32:] @ w[32:]) * 0.1,
        "divided": lambda x, w: x @ w / 10,
        "scaled": lambda x, w: x @ w * 0.102,
        "rolled": lambda x, w: jnp.roll(x @ w * 0.1, 1, 0),
        "two_swapped": lambda x, w: (y := x @ w * 0.1).at[0, :2].set(y[0, 1::-1]),
        "nan": lambda x, w: (x @ w * 0.1).at[0, 0].set(jnp.nan),
    }

    def build(mesh, dtype, edit=None, seed=0, columns=False, count=0):
        def make_inputs(size):
            rng = np.random.default_rng(seed)
            return rng.normal(size=(size, 64)).astype(dtype), rng.normal(size=(64, 32)).astype(dtype)

        def fn(x, w):
            centred = (x + 3 - (x + 3).mean(0)).mean(0)
            return {"y": EDITS[edit](x, w), "count": (x > 0).sum(0).at[5].add(count), "cancelled": centred}

        return {"make_inputs": make_inputs, "fn": fn, "in_specs": (P(None, "x") if columns else P("x"), P())}
"""


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def against_the_original(request, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("w") / "w.py", WORKLOAD)

    def record(devices=4, **params):
        with opened(path, tmp_path_factory.mktemp("copies"), dtype=request.param, **params) as measure:
            return json.loads(json.dumps(measure(64, devices=devices)["jit"], allow_nan=False))

    original = record()
    return lambda **params: compare_values(original, record(**params))


@pytest.mark.parametrize("params", [{"edit": "regrouped", "columns": True}, {"edit": "divided", "devices": 1}])
def test_rounding_and_layout_change_nothing(params, against_the_original):
    values = against_the_original(**params)
    assert (values.changed, values.unknown) == (None, None)


@pytest.mark.parametrize("edit", ["scaled", "rolled", "two_swapped"])
def test_a_changed_output_is_named(edit, against_the_original):
    changed = against_the_original(edit=edit).changed
    assert [name for name in ("y", "count", "cancelled") if f"output['{name}']" in changed] == ["y"]


def test_one_integer_and_one_nan_show(against_the_original):
    changed = against_the_original(edit="nan", count=1).changed
    assert ("output['y']" in changed, "output['count']" in changed) == (True, True)


def test_other_inputs_are_not_taken_for_a_change(against_the_original):
    values = against_the_original(seed=1)
    assert (values.changed, "other inputs (x and w)" in values.unknown) == (None, True)


def test_arrays_taken_in_chunks_and_samples_have_one_fingerprint_in_every_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_CHUNK", 50)
    monkeypatch.setattr(fingerprints, "_MOST_OF_AN_INPUT", 200)
    sums = []
    for devices, columns in ((1, False), (8, False), (4, True)):
        with opened(
            write(tmp_path / "w.py", WORKLOAD), tmp_path / "copies", dtype="float32", columns=columns
        ) as measure:
            prints = measure(64, devices=devices)["jit"]["fingerprints"]
        sums.append([leaf["sums"] for leaf in (*prints["inputs"], prints["outputs"][-1])])
    np.testing.assert_allclose(sums[1:], [sums[0]] * 2, atol=1e-3)
