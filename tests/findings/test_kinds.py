"""Other programs of the same kinds as the reports, which the rules were not written for."""

import textwrap

import pytest

from pipeline.results.records import sent_bytes
from support.command import write
from support.remedies import fixed, measured

TEMPLATE = """\
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, dtype=np.float32) / 8

def descend(loss, weights):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))

def make_inputs(size):
    return ({},)

IN_SPECS = ({},)
{}
"""
TWO_AXES = 'MESH = {"data": -1, "model": 2}\n'

# name: the code, a part of its line, inputs, their specs and the rest of the workload
COSTLY = {
    "method_beside_a_larger_input": (
        "full_gather",
        "small.cumsum(0)",
        "normal(size, 512), normal(size, 2)",
        'P("x"), P("x")',
        "def fn(large, small):\n return jnp.tanh(large), small.cumsum(0)  # no scatter here",
    ),
    "constraint_beside_a_larger_input": (
        "full_gather",
        "with_sharding_constraint",
        "normal(size, 512), normal(512, 4)",
        'P("x"), P()',
        """
        OUT_SPECS = P("x")
        def fn(x, w):
            h = jnp.tanh(x @ w)
            h = lax.with_sharding_constraint(h, P())
            return x + h @ w.T
        """,
    ),
    "call_over_several_lines": (
        "full_gather",
        "jnp.cumsum(",
        "normal(size, 64)",
        'P("data", "model")',
        TWO_AXES + "def fn(x):\n return jnp.cumsum(\n jnp.sin(x),\n axis=1,\n)",
    ),
    "fft_of_leading_axes": (
        "full_gather",
        "fft2",
        "normal(size, 16, 8)",
        'P("x")',
        'def fn(x):\n return jnp.abs(jnp.fft.fft2(x, axes=(0, 1), norm="ortho"))',
    ),
    "maximum_that_ops_lacks": (
        "full_gather",
        "cummax",
        "normal(size, 16)",
        'P("x")',
        "def fn(x):\n return lax.cummax(x, axis=0)  # not .at[",
    ),
    "traced_start": (
        "full_gather",
        "dynamic_update_slice",
        "normal(size, 16), normal(4, 16), np.int32(7)",
        'P("x"), P(), P()',
        "def fn(x, rows, start):\n return lax.dynamic_update_slice(x, rows, (start, 0))",
    ),
    "shuffle": (
        "full_gather",
        "x[order]",
        "normal(size, 16), np.random.default_rng(0).permutation(size)",
        'P("x"), P()',
        "def fn(x, order):\n return x[order]",
    ),
    "sum_at_every_step": (
        "collective_in_loop",
        "lax.map",
        "normal(size, 16)",
        'P("x")',
        "def fn(x):\n return lax.map(lambda k: jnp.sin(k * x).sum(), jnp.arange(8.0))",
    ),
    "donated_and_laid_out_anew": (
        "donation_unused",
        "2 * x",
        "normal(size, 16)",
        'P("x")',
        "DONATE, OUT_SPECS = (0,), P()\ndef fn(x):\n return 2 * x",
    ),
    "momentum_of_weights_of_one_shape": (
        "state_replicated",
        "IN_SPECS",
        '(p := {"a": normal(64, 64), "b": normal(64, 64), "c": normal(64)}), MOMENTUM.init(p), normal(size // 8, 64)',
        '{"a": P("x"), "b": P(None, "x"), "c": P()}, P(), P("x")',
        """
        MOMENTUM = optax.sgd(0.1, momentum=0.9)
        def fn(p, state, x):
            slopes = jax.grad(lambda p: jnp.mean((jnp.tanh(x @ p["a"] + p["c"]) @ p["b"]) ** 2))(p)
            updates, state = MOMENTUM.update(slopes, state)
            return optax.apply_updates(p, updates), state
        """,
    ),
}

# name: the patterns, inputs, their specs and the rest of the workload
MEANT = {
    "tensor_parallel": (
        {"tensor_parallel"},
        "normal(size, 32), normal(32, 128), normal(128, 48)",
        'P(), P(None, "x"), P("x")',
        "def fn(x, up, down):\n return jax.nn.gelu(x @ up) @ down",
    ),
    "fsdp_inference_on_few_rows": (
        {"weights_gathered"},
        "normal(16, 64), [normal(64, 64)] * 3",
        'P("x"), P("x")',
        """
        def fn(x, layers):
            for w in layers:
                x = lax.with_sharding_constraint(x + jnp.tanh(x @ lax.with_sharding_constraint(w, P())), P("x"))
            return x
        """,
    ),
    "fsdp_in_a_scan": (
        {"weights_gathered", "gradient_sum"},
        '{"w": normal(4, 64, 64), "b": normal(4, 64)}, normal(size // 16, 64)',
        'P(None, "x"), P("x")',
        """
        @jax.checkpoint
        def layer(h, p):
            w = lax.with_sharding_constraint(p["w"], P())
            return lax.with_sharding_constraint(jnp.tanh(h @ w + p["b"]), P("x")), None
        def fn(p, x):
            return descend(lambda p: jnp.mean(lax.scan(layer, x, p)[0] ** 2), p)
        """,
    ),
    "fsdp_by_hand": (
        {"by_hand"},
        "normal(64, 64), normal(size // 16, 64)",
        'P("x"), P("x")',
        """
        @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
        def fn(w, x):
            return descend(lambda w: jnp.sum(jnp.tanh(x @ lax.all_gather(w, "x", tiled=True))), w)
        """,
    ),
    "sharded_optimizer": (
        {"weights_gathered", "gradient_sum"},
        '(p := {"w": normal(64, 64), "b": normal(64)}), p, normal(size, 64)',
        'P(), P("x"), P("x")',
        """
        OUT_SPECS = (P(), P("x"))
        def fn(p, m, x):
            slopes = jax.grad(lambda p: jnp.mean(jnp.tanh(x @ p["w"] + p["b"]) ** 2))(p)
            m = jax.tree.map(lambda m, slope: 0.9 * m + slope, m, slopes)
            return jax.tree.map(lambda p, m: p - 0.1 * m, p, m), m
        """,
    ),
    "training_loop": (
        {"gradient_sum"},
        "normal(16, 4), normal(size, 16), normal(size, 4)",
        'P(), P("x"), P("x")',
        """
        def fn(w, x, y):
            loss = lambda w: jnp.mean((x @ w - y) ** 2)
            return lax.scan(lambda w, _: (descend(loss, w), loss(w)), w, length=10)
        """,
    ),
    "stencil_that_logs_its_energy": (
        {"neighbours", "reduction"},
        "normal(size, 16)",
        'P("x")',
        "def fn(x):\n return lax.scan(lambda x, _: (jnp.roll(x, 1, 0) / 2 + x, (x**2).sum()), x, length=8)",
    ),
    "contrastive_loss": (
        {"all_pairs"},
        "normal(size, 16), normal(size, 16)",
        'P("x"), P("x")',
        "def fn(a, b):\n return jax.nn.logsumexp(a @ b.T, axis=1)",
    ),
    "batch_donated_in_passing": (
        {"gradient_sum"},
        "normal(256, 256), normal(16, 256)",
        'P(), P("x")',
        "DONATE = (0, 1)\ndef fn(w, x):\n return descend(lambda w: jnp.tanh(x @ w).mean(), w)",
    ),
}


def workload(folder, inputs, specs, rest):
    return write(folder / "my.py", TEMPLATE.format(inputs, specs, textwrap.dedent(rest)))


@pytest.mark.parametrize("name", COSTLY)
def test_a_cost_is_found_at_its_line_and_its_fix_removes_it(name, tmp_path):
    code, line, *parts = COSTLY[name]
    path = workload(tmp_path / "before", *parts)
    (finding,) = [
        found for found in measured(path, tmp_path / "copies", plan=True)["findings"] if found["code"] == code
    ]
    assert line in finding["source_text"]
    after = fixed(path, [finding], tmp_path)
    assert (after["status"], after["findings"]) == ("ok", [])


@pytest.mark.parametrize("name", MEANT)
def test_what_people_mean_is_a_pattern_and_no_finding(name, tmp_path):
    patterns, *parts = MEANT[name]
    record = measured(workload(tmp_path, *parts), tmp_path / "copies", plan=True)
    assert (record["status"], record["findings"]) == ("planned", [])
    assert {row["pattern"] for row in record["traffic"]} - {"reduction"} == patterns - {"reduction"}


@pytest.mark.parametrize(
    ("entry", "intended"),
    [("my.py:20", [True, False]), ("full_gather@my.py:21", [False, True]), ("needless_sum@my.py:21", [False, False])],
)
def test_expected_can_name_a_line(entry, intended, tmp_path):
    rest = f"EXPECTED = [{entry!r}]\ndef fn(a, b):\n a = jnp.cumsum(a, 0)\n return a, jnp.cumsum(b, 0)"
    path = workload(tmp_path, "normal(size, 8), normal(size, 4)", 'P("x"), P("x")', rest)
    record = measured(path, tmp_path / "copies", plan=True)
    gathers = sorted((f["source"], f["expected"]) for f in record["findings"] if f["code"] == "full_gather")
    assert gathers == list(zip(["my.py:20", "my.py:21"], intended, strict=True))


def test_a_line_that_expected_cannot_mean_is_refused(tmp_path):
    with pytest.raises(Exception, match=r"model\.py:21"):
        measured(workload(tmp_path, "normal(size)", 'P("x")', "EXPECTED, fn = ['my.py'], jnp.sin"), tmp_path / "c")


UNCONSTRAINED = """
def fn(p, ids):
    def loss(p):
        h = p["table"][ids]
        h += CONSTRAIN(jnp.tanh(CONSTRAIN(h @ p["up"])) @ p["down"])
        return jnp.mean(jax.nn.logsumexp(CONSTRAIN(h @ p["table"].T), axis=1))
    return descend(loss, p)
"""


def test_a_batch_that_xla_replicates_is_found_and_constraining_the_matmuls_shards_it(tmp_path):
    inputs = '{"table": normal(64, 32), "up": normal(32, 64), "down": normal(64, 32)}, np.arange(size) % 64'
    specs = '{"table": P(None, "x"), "up": P("x"), "down": P(None, "x")}, P("x")'
    path = workload(tmp_path, inputs, specs, UNCONSTRAINED.replace("CONSTRAIN", ""))
    before = measured(path, tmp_path / "before", plan=True)
    (finding,) = [found for found in before["findings"] if found["code"] == "full_gather"]
    constraint = f"def CONSTRAIN(x):\n    {finding['remedy']}\n    return x\n"
    after = measured(workload(tmp_path, inputs, specs, UNCONSTRAINED + constraint), tmp_path / "after")
    assert (after["status"], after["findings"]) == ("ok", [])
    assert sent_bytes(after) < sent_bytes(before) / 4


LAYERS = """
def fn(w, x):
    def layer(h, w):
        return jnp.tanh(jnp.sin(h @ w) * h), None
    return jax.grad(lambda w: lax.scan(layer, x, w)[0].mean())(w)
"""


@pytest.mark.parametrize(
    ("limit", "largest", "change", "parts"),
    [
        (1_500_000, "input", "split_inputs", ("normal(size, 512)", "P()", "def fn(x):\n return 2 * x")),
        (800_000, "input", "donate", ("normal(size, 512)", 'P("x")', "def fn(x):\n return 2 * x")),
        (1_200_000, "temporary", "recompute", ("normal(16, 32, 32), normal(size, 32)", 'P(), P("x")', LAYERS)),
    ],
    ids=["replicated", "not_donated", "kept"],
)
def test_what_does_not_fit_is_told_its_largest_part_and_a_fix_for_that(limit, largest, change, parts, tmp_path):
    path = workload(tmp_path / "before", *parts)
    record = measured(path, tmp_path / "copies", limit_bytes=limit, plan=True)
    assert (record["memory"]["at_peak"][0]["what"], record["remedies"][-1]["change"]) == (largest, change)
    after = fixed(path, record["findings"][:1], tmp_path, limit_bytes=limit, plan=True)
    assert (after["status"], after["findings"]) == ("planned", [])
