"""A replayed program computes what the original does, from the same lines, and hooks reach every depth."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline.program.replay import Replay, equations

TABLE = np.arange(4, dtype=np.float32)


def under_custom_vjp(f, x):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, slope: (slope,))
    return g(x)


def under_custom_jvp(f, x):
    g = jax.custom_jvp(f)
    g.defjvps(lambda slope, *_: slope)
    return g(x)


def rows_until_large(f, x):
    return jax.vmap(lambda row: jax.lax.while_loop(lambda r: r.sum() < 20, lambda r: r + 2 + f(r), row))(x)


def mesh():
    return Mesh(np.array(jax.devices()).reshape(4, 2), ("x", "y"))


NESTINGS = {
    "jit": lambda f, x: jax.jit(lambda x: f(x) + TABLE)(x),
    "sharded_jit": lambda f, x: jax.jit(lambda x: (f(x), x), out_shardings=(NamedSharding(mesh(), P("x")), None))(x),
    "scan": lambda f, x: jax.lax.scan(lambda c, row: (f(c) + row * x[0], c), x[1], x, reverse=True),
    "while": lambda f, x: jax.lax.while_loop(lambda c: c[0] < x[2, 0], lambda c: (c[0] + 1, f(c[1]) + x), (-3.0, x)),
    "vmapped_while": rows_until_large,
    "cond": lambda f, x: jax.lax.cond(x.sum() > 0, f, lambda x: -x, x),
    "platform": lambda f, x: jax.lax.platform_dependent(x, cpu=f, default=lambda x: -x),
    "remat": lambda f, x: jax.grad(lambda x: jax.checkpoint(lambda x: (f(x + TABLE) * x).sum())(x))(x),
    "custom_jvp": under_custom_jvp,
    "custom_vjp": under_custom_vjp,
    "shard_map": lambda f, x: jax.shard_map(
        lambda x: jax.lax.psum(jax.lax.scan(lambda c, row: (c + f(row), None), x[0], x)[0], "x"),
        in_specs=P("x"),
        out_specs=P(),
    )(x),
    "partly_manual": lambda f, x: jax.shard_map(f, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})(x),
}


class SineToTanh(Replay):
    def primitive(self, eqn, inputs):
        return [jnp.tanh(*inputs)] if eqn.primitive.name == "sin" else super().primitive(eqn, inputs)


@pytest.mark.parametrize("name", NESTINGS)
def test_a_hook_reaches_inside(name):
    x = np.random.default_rng(0).uniform(size=(8, 4)).astype(np.float32)
    with jax.set_mesh(mesh()):
        replayed = jax.jit(SineToTanh().function(lambda x: NESTINGS[name](jnp.sin, x)))
        assert "sin" not in {eqn.primitive.name for eqn in equations(replayed.trace(x).jaxpr)}
        if name != "remat":  # whose derivative was taken before the replay
            jax.tree.map(np.testing.assert_allclose, replayed(x), jax.jit(lambda x: NESTINGS[name](jnp.tanh, x))(x))


def test_a_replayed_gradient_keeps_its_values_lines_and_recomputation():
    def loss(x):
        return jax.lax.scan(lambda c, row: (jax.checkpoint(jnp.sin)(c * row), None), x[0], x)[0].sum()

    x, plain = np.ones((8, 4), np.float32), jax.grad(loss)
    programs = [jax.jit(fn).lower(x) for fn in (plain, Replay().function(plain))]
    np.testing.assert_array_equal(*(program.compile()(x) for program in programs))
    before, after = (program.as_text(debug_info=True) for program in programs)
    assert re.search(rf'test_replay.py":{loss.__code__.co_firstlineno + 1}\b', after)
    assert before.count("stablehlo.cosine") == after.count("stablehlo.cosine")
    assert ("optimization_barrier" in before) == ("optimization_barrier" in after)
