"""A fault that the given inputs hide is found, and what a right program relies on is kept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pipeline
from pipeline.numerics.traits import traits_of
from pipeline.numerics.varying import variations
from pipeline.program.uses import Uses
from support.command import sweep, write
from support.sharded import COLUMNS, ROWS, WHOLE, checked, from_above, normal, placed

W, G = (normal(16, 8), ROWS), (normal(16, 8, seed=1), ROWS)
ONE_SOURCE = np.zeros((32, 8), np.float32)
ONE_SOURCE[3, 3] = 1


def total(x, right):
    return lax.psum(x, "x") if right else x


def biased(right):
    return lambda x, w, b: lax.psum(x @ w, "x") + b if right else lax.psum(x @ w + b, "x")


def adapted(right):
    return lambda x, w, adapter: lax.psum(x @ w, "x") + total(x @ adapter, right)


def warmed_up(right):
    return lambda w, g, step: w - jnp.minimum(step / 100, 1) * g / jnp.sqrt(total(jnp.sum(g**2), right))


def clipped(right):
    return lambda w, g: w - g / jnp.maximum(1, jnp.sqrt(total(jnp.sum(g**2), right)))


def always_clipped(right):
    def step(x):
        mean = (lax.pmean if right else lax.psum)(x.mean(0), "x")
        return mean / jnp.maximum(1, jnp.linalg.norm(mean))

    return step


def skipping(right):
    return lambda w, g: jnp.where(total(jnp.sum(~jnp.isfinite(g)), right) == 0, w - g, w)


def advected(right):
    return lambda u: u - jnp.concatenate([from_above(u[-1:]) if right else u[-1:], u[:-1]])


SPLIT_PRODUCT = (normal(8, 16), COLUMNS), W
DORMANT = {
    "zero bias": (biased, WHOLE, *SPLIT_PRODUCT, (np.zeros(8, "f"), WHOLE)),
    "zero adapter": (adapted, WHOLE, *SPLIT_PRODUCT, (np.zeros((16, 8), "f"), ROWS)),
    "warm-up": (warmed_up, ROWS, W, G, (np.int32(0), WHOLE)),
    "clip that does not trigger": (clipped, ROWS, W, (G[0] / 100, ROWS)),
    "clip that always triggers": (always_clipped, WHOLE, (normal(16, 8) + 9, ROWS)),
    "no overflow": (skipping, ROWS, W, G),
    "uniform field": (advected, ROWS, (np.ones((16, 8), "f"), ROWS)),
    "field at rest": (advected, ROWS, (np.tile(normal(8), (16, 1)), ROWS)),
    "one source": (advected, ROWS, (ONE_SOURCE, ROWS)),
    "bfloat16": (advected, ROWS, (np.zeros((16, 8), jnp.bfloat16), ROWS)),
}


@pytest.mark.parametrize("name", DORMANT)
def test_a_dormant_fault_is_wrong_and_its_twin_is_ok(name):
    make, *rest = DORMANT[name]
    right, wrong = checked(make(True), *rest), checked(make(False), *rest)
    assert (right["status"], wrong["status"]) == ("ok", "wrong")
    assert right["check"]["varied"]
    assert wrong["check"]["varied"][-1] in wrong["reason"]
    assert wrong["findings"][0]["code"] in ("wrong_result", "replicas_differ")


def test_it_can_be_turned_off():
    record = checked(advected(False), *DORMANT["uniform field"][1:], vary_inputs=False)
    assert (record["status"], record["check"]["varied"]) == ("ok", [])
    with pytest.raises(ValueError, match="vary_inputs"):
        checked(advected(False), *DORMANT["uniform field"][1:], vary_inputs="no")


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("zero bias", lambda x, w, b: np.asarray(x) @ w + b),
        ("uniform field", lambda u: u - jnp.roll(u, 1, 0)),
        ("clip that does not trigger", lambda w, g: w - g / jnp.maximum(1, jnp.linalg.norm(g))),
    ],
)
def test_a_users_reference_gets_them_too(name, reference):
    make, *rest = DORMANT[name]
    assert [checked(make(right), *rest, reference=reference)["status"] for right in (True, False)] == ["ok", "wrong"]


def rank_among_sorted(edges, x):
    return lax.psum(jnp.sum(edges[None] < x[:, None], 1), "x")


def looked_up(table, ids):
    own = ids.astype(int) - lax.axis_index("x") * len(table)
    return lax.psum(jnp.where(((own >= 0) & (own < len(table)))[:, None], table[own], 0), "x")


def written_at(cache, row, position):
    places = jnp.arange(len(cache)) + lax.axis_index("x") * len(cache)
    return jnp.where((places == position)[:, None], row, cache), position + 1


def exp_normalised(x):
    return jnp.exp(x) / lax.psum(jnp.exp(x).sum(), "x")


RELIED_ON = {
    "order": (rank_among_sorted, jnp.searchsorted, WHOLE, (np.sort(normal(64)), ROWS), (normal(32), WHOLE)),
    "zeros": (jnp.matmul, lambda a, x: jnp.tril(a) @ x, ROWS, (np.tril(normal(8, 8)), ROWS), (normal(8, 4), WHOLE)),
    "symmetry": (jnp.matmul, lambda a, x: a.T @ x, ROWS, (normal(8, 8) + normal(8, 8).T, ROWS), (normal(8, 4), WHOLE)),
    "a mask": (jnp.multiply, lambda x, m: jnp.where(m > 0, x, 0), ROWS, W, ((G[0] > 0).astype("f"), ROWS)),
    "a full mask": (jnp.multiply, lambda x, m: jnp.where(m > 0, x, 0), ROWS, W, (np.ones((16, 8), "f"), ROWS)),
    "ids in floats": (looked_up, lambda table, ids: table[ids.astype(int)], WHOLE, W, (np.full(5, 15, "f"), WHOLE)),
    "a position": (
        written_at,
        lambda cache, row, position: (lax.dynamic_update_slice(cache, row[None], (position, 0)), position + 1),
        (ROWS, WHOLE),
        *(W, (normal(8), WHOLE), (np.int32(0), WHOLE)),
    ),
    "a range": (exp_normalised, jax.nn.softmax, ROWS, (normal(16), ROWS)),
    "copies": (lambda w, x: x @ w[0], lambda w, x: x @ w[0], ROWS, (np.stack([normal(8, 8)] * 4), ROWS), W),
}


@pytest.mark.parametrize("name", RELIED_ON)
def test_what_a_reference_relies_on_raises_no_alarm(name):
    body, reference, *rest = RELIED_ON[name]
    assert checked(body, *rest, reference=reference)["status"] == "ok"


def test_a_reference_that_refuses_them_leaves_the_verdict():
    def reference(u):
        assert (np.asarray(u) == 1).all()
        return np.zeros_like(u)

    record = checked(advected(True), *DORMANT["uniform field"][1:], reference=reference)
    assert (record["status"], record["check"]["varied"]) == ("ok", [])
    assert record["check"]["note"]


def test_a_loop_that_would_not_end_is_not_run():
    def halved_until_one(x):
        return lax.while_loop(lambda x: lax.pmax(x.max(), "x") != 1, lambda x: x / 2, x)

    record = checked(halved_until_one, ROWS, (np.full(16, 8, "f"), ROWS))
    assert (record["status"], record["check"]["varied"]) == ("ok", [])


@pytest.mark.parametrize(("right", "status"), [(True, "ok"), (False, "wrong")])
def test_a_solver_that_ends_is_varied(right, status):
    def smoothed(u):
        def step(u):
            return u - advected(right)(u) / 2

        return lax.while_loop(lambda u: lax.pmax(jnp.abs(advected(right)(u)).max(), "x") > 1e-2, step, u)

    assert checked(smoothed, ROWS, (np.ones((16, 8), "f"), ROWS))["status"] == status


def test_the_callers_arrays_stay_as_they_are():
    x = placed(np.ones((16, 8), "f"), ROWS)
    record = pipeline.check(jax.jit(lambda x: x * 2, donate_argnums=0), x).record
    assert (record["status"], len(record["check"]["varied"])) == ("ok", 1)
    assert (np.asarray(x) == 1).all()


@pytest.mark.parametrize("keep_order", [False, True])
def test_every_layout_gets_the_same_values_with_their_signs(keep_order):
    leaves = [normal(8, 12), np.zeros((8, 12), jnp.bfloat16), -ONE_SOURCE, normal(8, 8) * 1j, np.ones((8, 4, 3), "f")]
    uses = Uses(jax.make_jaxpr(lambda *x: [jnp.isfinite(abs(each).clip(1)).all() for each in x])(*leaves))
    traits = [traits_of(jnp.asarray(leaf), 4, is_state=True) for leaf in leaves]
    found = variations(traits, list("abcde"), [uses], keep_order=keep_order)
    assert len(found) == 9
    for variation in found:
        for position, (given, whole) in enumerate(zip(leaves, variation.on_host(leaves), strict=True)):
            assert whole.dtype == given.dtype
            assert (
                variation.overflows
                or (np.sign(whole.real)[given.real != 0] == np.sign(given.real[given.real != 0])).all()
            )
            for spec in (ROWS, COLUMNS, WHOLE):
                np.testing.assert_array_equal(variation.on_devices(position, placed(given, spec)), whole)


WORKLOAD = """
import jax, jax.numpy as jnp

def make_inputs(size):
    return (jnp.ones((size, 4)),)

def fn(u):
    return jnp.roll(u, 1, 0)

def per_shard(u):
    return jnp.roll(u, 1, 0)

IN_SPECS = OUT_SPECS = jax.P("x")
"""


def test_a_sweep_varies_inputs_in_every_process_unless_it_is_told_not_to(tmp_path):
    write(tmp_path / "w.py", WORKLOAD)
    write(tmp_path / "told.py", f"{WORKLOAD}VARY_INPUTS = False")
    grid = "strategy=jit,shard_map", "devices=4", "size=16"
    ran = sweep("workload=w.py,told.py", *grid, "processes=2", cwd=tmp_path)
    statuses = [ran.point(workload=w, strategy=s)["status"] for w in ("w", "told") for s in ("jit", "shard_map")]
    assert statuses == ["ok", "wrong", "ok", "ok"]
    off = sweep("workload=w.py", *grid, "vary_inputs=false", cwd=tmp_path, out="off")
    assert off.point(strategy="shard_map")["status"] == "ok"
