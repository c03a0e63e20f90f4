"""Costs beyond a floor, each beside the program that does not pay it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

import pipeline
from pipeline import ops
from pipeline.results.records import sent_bytes
from support.needs import require_gpu_compiler

X = P("x")


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def planned(fn, shapes, specs, **options):
    options = {"devices": 8, "mesh": {"x": -1}, **options}
    if options.get("target"):
        require_gpu_compiler()
    record = pipeline.plan(fn, *shapes, in_specs=specs, **options).record
    assert record["status"] == "planned", record["reason"]
    return record


def codes(record):
    return [finding["code"] for finding in record["findings"] if finding["cost"]]


def patterns(record):
    return {row["pattern"] for row in record["traffic"]}


def descend(loss, weights):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))


def laplacian(p):
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * p[1:-1, 1:-1]


def stepped(step):
    return lambda u: lax.scan(lambda u, _: (u + 0.1 * step(u), None), u, length=5)[0]


def fused(x, w):
    gate, up = jnp.split(x @ w, 2, axis=-1)
    return (jax.nn.silu(gate) * up).sum(-1)


def there_and_back(x, between=jnp.tanh):
    y = lax.with_sharding_constraint(jnp.sin(x), P(None, "x"))
    return lax.with_sharding_constraint(between(y), X)


def accumulated(mean_inside):
    def local(w, micro):
        def add(total, x):
            slope = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
            return total + (lax.pmean(slope, "x") if mean_inside else slope), None

        total = lax.scan(add, jnp.zeros_like(w), micro)[0]
        return total if mean_inside else lax.pmean(total, "x")

    return jax.shard_map(local, in_specs=(P(), P(None, "x")), out_specs=P(), check_vma=False)


def layered(layers, micro):
    def loss(layers, batch):
        return jnp.sum(lax.scan(lambda h, w: (jnp.tanh(h @ w), None), batch, layers)[0] ** 2)

    return lax.scan(lambda total, x: (total + jax.grad(loss)(layers, x), None), jnp.zeros_like(layers), micro)[0]


def per_shard(fn, out=P()):  # noqa: B008
    return jax.shard_map(fn, in_specs=X, out_specs=out, check_vma=False)


def own_rows(x):
    return lax.dynamic_slice_in_dim(lax.psum(x.T @ x, "x"), 16 * lax.axis_index("x"), 16)


def mlp_step(w, x):
    def loss(w):
        h = lax.with_sharding_constraint(x @ lax.with_sharding_constraint(w["in"], P()), X)
        h = lax.with_sharding_constraint(jnp.tanh(h @ lax.with_sharding_constraint(w["up"], P())), X)
        return jnp.mean(h**2)

    return descend(loss, w)


def doubled(x):
    def kernel(given, out):
        out[...] = 2 * given[...]

    block = pl.BlockSpec((16, 128), lambda i: (i, 0))
    options = {"grid": (len(x) // 16,), "in_specs": [block], "out_specs": block, "interpret": True}
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


def scattered(cache, new, start):
    rows, steps, width = jnp.ogrid[tuple(slice(n) for n in new.shape)]
    return cache.at[rows, steps + start[:, None, None], width].set(new)


TABLE = np.random.default_rng(0).standard_normal((4096, 128), np.float32)
WEIGHTS = {"in": f32(64, 64), "up": f32(64, 1024)}
CACHE = f32(8, 256, 16), f32(8, 64, 16), i32(8)
# name: the code, a part of its line, the shapes, then the costly and the cheap function, each with its specs
PAIRS = {
    "pad_and_slices": (
        ("halo_exceeded", "p[", [f32(128, 512)]),
        (stepped(lambda u: laplacian(jnp.pad(u, 1))), (X,)),
        (stepped(lambda u: ops.stencil(laplacian, u, width=1, sharding=X)), (X,)),
    ),
    "periodic_pad": (
        ("halo_exceeded", "", [f32(128, 512)]),
        (lambda u: laplacian(jnp.pad(u, 1, "wrap")), (X,)),
        (lambda u: jnp.roll(u, 1, 0) + jnp.roll(u, -3, 0) - 2 * u, (X,)),
    ),
    "gradient_with_its_edges": (
        ("halo_exceeded", "jnp.gradient", [f32(1024, 256)]),
        (lambda u: jnp.gradient(u, axis=0), (X,)),
        (lambda u: (jnp.diff(u, axis=0) ** 2).sum(), (X,)),
    ),
    "gate_and_up_in_one_matrix": (
        ("needless_reshard", "jnp.split", [f32(256, 64), f32(64, 512)]),
        (fused, (P(), P(None, "x"))),
        (fused, (X, P())),
    ),
    "there_and_back": (
        ("needless_reshard", "with_sharding_constraint", [f32(256, 64)]),
        (there_and_back, (X,)),
        (functools.partial(there_and_back, between=functools.partial(jnp.sort, axis=0)), (X,)),
    ),
    "inputs_sharded_differently": (
        ("needless_reshard", "a * b", [f32(256, 256)] * 2),
        (lambda a, b: a * b, (X, P(None, "x"))),
        (lambda a, b: a + a.T + b, (X, X)),
    ),
    "mean_for_each_micro_batch": (
        ("collective_in_loop", "pmean", [f32(64, 64), f32(4, 64, 64)]),
        (accumulated(True), (P(), P(None, "x"))),
        (accumulated(False), (P(), P(None, "x"))),
    ),
    "micro_batches_around_layers": (
        ("collective_in_loop", "h @ w", [f32(3, 64, 64), f32(4, 64, 64)]),
        (layered, (P(), P(None, "x"))),
        (lambda layers, micro: layered(layers, micro.swapaxes(0, 1).reshape(1, -1, 64)), (P(), P(None, "x"))),
    ),
    "a_part_of_a_sum_is_kept": (
        ("needless_sum", "psum", [f32(256, 128)]),
        (per_shard(lambda x: lax.psum(x.T @ x, "x")[jnp.arange(128), jnp.arange(128)]), (X,)),
        (per_shard(lambda x: lax.psum(jnp.diag(x.T @ x), "x")), (X,)),
    ),
    "a_shard_of_a_sum_is_kept": (
        ("needless_sum", "psum", [f32(256, 128)]),
        (per_shard(own_rows, X), (X,)),
        (per_shard(lambda x: lax.psum_scatter(x.T @ x, "x", tiled=True), X), (X,)),
    ),
    "nothing_is_sharded": (
        ("work_replicated", "x @ w", [f32(1024, 256), f32(256, 256)]),
        (lambda x, w: jnp.tanh(x @ w), (P(), P())),
        (lambda x, w: jnp.tanh(x @ w), (X, P())),
    ),
    "a_rule_matches_nothing": (
        ("parameters_replicated", "", [WEIGHTS, f32(256, 64)]),
        (mlp_step, ({"in": X, "up": P()}, X)),
        (mlp_step, (P(), X)),
    ),
    "kernel": (("full_gather", "pallas_call", [f32(256, 128)]), (doubled, (X,)), (per_shard(doubled, X), (X,))),
    "a_start_for_each_row": (
        ("full_gather", "cache.at", CACHE),
        (scattered, (X, X, X)),
        (functools.partial(ops.update_slice, axis=1, sharding=X), (X, X, X)),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_cost_beyond_the_floor_is_found_and_its_cheap_twin_is_quiet(name):
    (code, line, shapes), (costly, specs), (cheap, cheap_specs) = PAIRS[name]
    record = planned(costly, shapes, specs)
    assert set(codes(record)) == {code}
    assert line in record["findings"][0]["source_text"]
    assert 0.2 < record["findings"][0]["cost"]["share"] <= 1
    assert planned(cheap, shapes, cheap_specs)["findings"] == []


def test_a_closed_over_array_is_a_finding_where_every_device_holds_all_of_it():
    """A newer JAX passes it as an argument, which the compiler shards."""
    closed, passed = (planned(fn, [f32(4096, 128)] * 2, (X, X)) for fn in (lambda x, _: x * TABLE, jnp.multiply))
    is_whole = closed["memory"]["per_device_bytes"] > TABLE.nbytes
    assert is_whole or jax.__version_info__ >= (0, 11)
    assert [(each["code"], "TABLE" in each["source_text"]) for each in closed["findings"]] == [
        ("constant_replicated", True)
    ] * is_whole
    assert passed["findings"] == []


def test_a_stencil_on_h100s_costs_all_but_its_halo_and_most_of_the_step():
    record = planned(lambda u: laplacian(jnp.pad(u, 1)), [f32(1024, 2**18)], (X,), devices=64, target="h100")
    (finding,) = record["findings"]
    assert sent_bytes(record) - finding["cost"]["sent_bytes"] == 2 * 4 * 2**18
    assert 0.5 < finding["cost"]["share"] == finding["cost"]["time_s"] / record["predicted"]["time_s"]


def test_attentions_scores_are_found_and_the_fused_kernel_has_none():
    def step(qkv, implementation):
        def loss(qkv):
            return jax.nn.dot_product_attention(*qkv, implementation=implementation).astype("float32").sum()

        return jax.grad(loss)(qkv)

    qkv = (jax.ShapeDtypeStruct((8, 2048, 8, 64), jnp.bfloat16),) * 3
    plain, fast = (
        planned(functools.partial(step, implementation=i), [qkv], (X,), target="h100") for i in ("xla", "cudnn")
    )
    assert (codes(plain), fast["findings"]) == (["attention_scores"], [])
    saved = plain["memory"]["per_device_bytes"] - fast["memory"]["per_device_bytes"]
    assert plain["findings"][0]["cost"]["memory_bytes"] == pytest.approx(saved, rel=0.15)


def test_the_dearest_finding_comes_first():
    def step(small, large):
        return jnp.cumsum(small, 0), laplacian(jnp.pad(large, 1))

    for rows, first in ((8, "halo_exceeded"), (2**14, "full_gather")):
        record = planned(step, [f32(rows, 32), f32(128, 512)], (X, X))
        shares = [finding["cost"]["share"] for finding in record["findings"] if finding["cost"]]
        assert (codes(record)[0], shares) == (first, sorted(shares, reverse=True))


def test_the_fix_of_a_replicated_product_is_to_drop_its_constraint():
    def log_probabilities(hidden, head):
        logits = hidden @ head
        logits = lax.with_sharding_constraint(logits, P())
        return jax.nn.logsumexp(logits, axis=1)

    record = planned(log_probabilities, [f32(256, 64), f32(64, 4096)], (P(), P(None, "x")))
    (fix,) = record["remedies"]
    assert (codes(record), fix["change"]) == (["full_gather"], "no_constraint")
    assert fix["sent_bytes"] < sent_bytes(record) / 100


@pytest.mark.parametrize("name", ["there_and_back", "inputs_sharded_differently", "a_rule_matches_nothing"])
def test_a_fix_is_compiled_and_lowers_the_cost(name):
    (code, _, shapes), (costly, specs), _ = PAIRS[name]
    record = planned(costly, shapes, specs)
    (fix,) = [each for each in record["remedies"] if each["code"] == code]
    if code == "needless_reshard":
        assert fix["sent_bytes"] == 0
    else:
        assert fix["per_device_bytes"] < record["memory"]["per_device_bytes"]


def test_an_update_of_the_interior_is_not_sent_to_an_op_that_would_gather_its_values():
    record = planned(lambda u: u.at[1:-1].add(u[2:] - u[:-2]), [f32(1024, 256)], (X,))
    assert [(f["code"], f["remedy"], "ops.stencil" in f["advice"]) for f in record["findings"][:1]] == [
        ("full_gather", None, True)
    ]


def test_a_donated_input_that_no_output_is_left_for_costs_nothing():
    with pytest.warns(UserWarning, match="donated buffers"):
        record = planned(lambda w, update: w + update, [f32(256, 64)] * 2, (X, X), donate=(0, 1))
    assert ([leaf["donation"] for leaf in record["inputs"]], record["findings"]) == (["reused", "unused"], [])


def test_tokens_that_are_put_in_a_global_order_are_no_lookup():
    def routed(x, router, w):
        return x[jnp.argsort(jnp.argmax(x @ router, axis=1))] @ w

    record = planned(routed, [f32(1024, 64), f32(64, 8), f32(64, 64)], (X, P(), P()))
    assert "full_gather" in codes(record)
    assert "embedding" not in patterns(record)


def test_a_field_is_not_weights():
    shifts = np.array([[0, 1], [1, 0], [-1, 0]])

    def stream(f, wall):
        moved = jnp.where(wall > 0, f, jax.vmap(lambda g, c: jnp.roll(g, (c[0], c[1]), (0, 1)))(f, jnp.array(shifts)))
        return moved + jnp.tensordot(np.float32(shifts), jnp.tensordot(np.float32(shifts.T), moved, 1), 1)

    record = planned(stream, [f32(3, 64, 64)] * 2, (P(None, "x"),) * 2)
    assert codes(record)[0] == "full_gather"
    assert "weights_gathered" not in patterns(record)


@pytest.mark.parametrize(
    "step",
    [lambda w, x: descend(lambda w: jnp.tanh(x @ w).sum(), w), lambda w, x: w - 0.1 * x.T @ jnp.tanh(x @ w)],
    ids=["grad", "by_hand"],
)
def test_a_gradient_sum_is_not_tensor_parallel_when_the_batch_has_the_weights_shape(step):
    record = planned(step, [f32(64, 64)] * 2, (P(), X))
    assert (record["findings"], patterns(record) - {"gradient_sum", "reduction"}) == ([], set())
