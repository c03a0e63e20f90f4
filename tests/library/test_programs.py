"""What plain `jit` takes, the library takes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline
from support.needs import require_gpu_compiler

MESH = Mesh(np.array(jax.devices()[:4]), "x")
ROWS = NamedSharding(MESH, P("x"))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def rows():
    return jax.device_put(normal(64, 8), ROWS)


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial(jax.jit, static_argnames="how")], ids=["plain", "jit"])
def test_keyword_arguments_come_through_a_partial(wrap):
    def scaled(x, *, by, how):
        return getattr(jnp, how)(x * by)

    step = functools.partial(wrap(scaled), by=jnp.arange(8.0), how="tanh")
    expected = np.tanh(normal(64, 8) * np.arange(8, dtype=np.float32))
    statuses = [
        pipeline.check(step, rows(), reference=lambda _, scale=scale: expected * scale, tolerance={"atol": 1e-5}).status
        for scale in (1, 2)
    ]
    assert (statuses, pipeline.check(step, rows()).status) == (["ok", "wrong"], "ok")


def test_a_jits_compiler_options_reach_the_compiler():
    assert (
        pipeline.check(jax.jit(jnp.tanh, compiler_options={"xla_cpu_enable_fast_math": False}), rows()).status == "ok"
    )
    with pytest.raises(Exception, match="no_such_option"):
        pipeline.check(jax.jit(jnp.tanh, compiler_options={"no_such_option": True}), rows()).require()


def test_a_refs_last_value_is_an_output_and_the_callers_stays():
    def step(x, total):
        total[...] += x.sum(0)
        return x * 2

    total = jax.new_ref(jax.device_put(np.zeros(8, np.float32), NamedSharding(MESH, P())))
    result = pipeline.check(step, rows(), total)
    assert (result.status, [leaf["shape"] for leaf in result.record["outputs"]]) == ("ok", [[64, 8], [8]])
    assert not total[...].any()


def test_a_constraint_inside_a_solver():
    def matvec(u):
        return jax.lax.with_sharding_constraint(3 * u - jnp.roll(u, 1, 0) - jnp.roll(u, -1, 0), ROWS)

    assert pipeline.check(jax.jit(lambda b: jax.scipy.sparse.linalg.cg(matvec, b)[0]), rows()).status == "ok"


def test_the_gradient_of_a_recurrence_in_bfloat16():
    def loss(params, xs):
        w, b, xs = (a.astype(jnp.bfloat16) for a in (*params, xs))
        last, _ = jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x + b), None), jnp.zeros_like(xs[0]), xs)
        return (last.astype(jnp.float32) ** 2).mean()

    arguments = (normal(32, 32) * 0.2, normal(32)), normal(6, 16, 32)
    result = pipeline.check(jax.grad(loss), *arguments, mesh=MESH, in_specs=(P(), P(None, "x")))
    assert (result.status, result.record["check"]["precision"]) == ("ok", "float32")


def counts(ids):
    each = functools.partial(jnp.bincount, length=8)
    return jax.shard_map(each, mesh=MESH, in_specs=P("x"), out_specs=P("x"), check_vma=False)(ids)


def shifts(ids):
    def shift(a):
        return jnp.where(jax.lax.axis_index("x") == 0, jnp.zeros_like(a), jax.lax.ppermute(a, "x", [(0, 1), (1, 2)]))

    mapped = jax.shard_map(shift, mesh=MESH, in_specs=P("x"), out_specs=P("x"))
    return jax.lax.scan(lambda carry, _: (mapped(carry), None), ids, length=3)[0]


@pytest.mark.parametrize(("function", "sent"), [(counts, 0), (shifts, 3 * 1024)])
def test_a_shard_map_over_a_concrete_mesh_moves_to_the_targets(function, sent):
    require_gpu_compiler()
    with jax.set_mesh(MESH):
        result = pipeline.plan(jax.jit(function), jax.ShapeDtypeStruct((1024,), "int32", sharding=ROWS), target="h100")
    assert (result.status, result.sent_bytes) == ("planned", sent)


def test_a_local_sort_that_is_undone_is_not_blamed_for_a_later_fault():
    def layer(x, positions):
        order = positions[jnp.argsort(x[:, 0])]
        x = jnp.tanh(x[order])[jnp.argsort(order)]
        return x - jnp.median(x, axis=0)

    def layers(x):
        positions = jnp.arange(len(x))
        return jax.lax.scan(lambda x, _: (layer(x, positions), None), x, length=2)[0]

    step = jax.shard_map(layers, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    result = pipeline.check(step, normal(64, 8), mesh={"x": 4}, in_specs=P("x"))
    at_fault = f"test_programs.py:{layer.__code__.co_firstlineno + 3}"
    assert (result.status, result.record["location"]["parting"]["source"]) == ("wrong", at_fault)
