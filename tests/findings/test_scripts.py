"""A script has no settings of ours, so its fixes are spelt with its own `jax.jit` and `jax.device_put`."""

import json
import re
import sys

import pytest

from pipeline.findings import diagnose
from support.command import BRIEF, pipeline, write
from support.records import make_collective, make_leaf, make_record

SETTINGS = re.compile(r"IN_SPECS|OUT_SPECS|in_specs=|out_specs=|DONATE|TOLERANCE|EXPECTED|make_inputs")
SCRIPT = """
import jax
import jax.numpy as jnp
import numpy as np

mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
rows, replicated = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())
rng = np.random.default_rng(0)
weights = jax.device_put(rng.standard_normal((64, 64), np.float32) / 8, rows)
state = {"weights": weights, "momentum": jax.device_put(jnp.ones((64, 64)), replicated), "nothing": None}
batch = jax.device_put(rng.standard_normal((128, 64), np.float32), rows)

def step(rate, state, batch):
    slope = jax.grad(lambda w: jnp.mean(jnp.tanh(batch @ w) ** 2))(state["weights"])
    momentum = 0.9 * state["momentum"] + slope
    return {"weights": state["weights"] - rate * momentum, "momentum": momentum, "nothing": None}

options = dict(out_shardings={"weights": rows, "momentum": replicated, "nothing": None})
# the fix
step = jax.jit(step, static_argnums=0, **options)
for _ in range(3):
    state = step(0.1, state, batch=batch)
"""
DOUBLING = """
import jax
import numpy as np

mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
field = jax.device_put(np.arange(2**19, dtype=np.float32).reshape(1024, 512), jax.NamedSharding(mesh, jax.P("x")))
step = jax.jit(lambda factor, field: factor * field, static_argnums=0, KEYWORD)
for _ in range(3):
    field = step(2, field)
"""


def point(text, folder, *settings):
    write(folder / "train.py", text)
    ran = pipeline("devices=4", *BRIEF, *settings, "out=out", "--", sys.executable, "train.py", cwd=folder)
    assert (folder / "out" / "results.json").exists(), ran
    return json.loads((folder / "out" / "results.json").read_text())["points"][0]


def fix_of(code, record):
    assert not SETTINGS.search(json.dumps(record["findings"]))
    (finding,) = [found for found in record["findings"] if found["code"] == code]
    return finding["remedy"]


def test_shardings_can_be_pasted_into_a_script(tmp_path):
    placement, keyword = fix_of("state_replicated", point(SCRIPT, tmp_path / "before")).splitlines()
    after = point(SCRIPT.replace("# the fix", f"{placement}\noptions = dict({keyword})"), tmp_path / "after")
    assert (after["status"], after["findings"]) == ("ok", [])


def test_a_donation_can_be_pasted_beside_a_static_argument(tmp_path):
    keyword = fix_of("wont_fit", point(DOUBLING.replace("KEYWORD", ""), tmp_path / "before", "device_memory=800000"))
    after = point(DOUBLING.replace("KEYWORD", keyword), tmp_path / "after", "device_memory=800000")
    assert ([leaf["donation"] for leaf in after["inputs"]], after["findings"]) == (["reused"], [])


@pytest.mark.parametrize("is_script", [False, True])
def test_general_advice_names_a_workloads_settings_only_to_a_workload(is_script):
    record = make_record(outputs=[make_leaf("output", (1024, 64), ())])
    gather = {"kind": "all-gather", "result_shapes": [[1024, 64]], "result_bytes": 2**18, "part_of_input": 1.0}
    not_finite = dict.fromkeys(("source", "operation", "infinity_source"))
    not_finite |= {"outputs": ["output"], "count": 1, "elements": 8, "value": "inf", "backward": False, "input": "x"}
    record |= {
        "collectives": [make_collective(**gather, use="output")],
        "not_finite": not_finite,
        "step": {"name": "step", "source": "loss.py:20", "call": 3, "others": [], "note": None} if is_script else None,
    }
    findings = diagnose(record, lambda _: None)["findings"]
    naming = {finding["code"]: bool(SETTINGS.search(finding["message"])) for finding in findings}
    assert naming == dict.fromkeys(("not_finite", "full_gather", "output_replicated"), not is_script)
