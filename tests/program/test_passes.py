"""Every pass against every primitive that holds a body."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline.frontends import functions
from pipeline.layouts import Layout
from pipeline.layouts.anatomy import Anatomy
from pipeline.program import bodies
from pipeline.program.compilation import compile_program
from pipeline.program.equations import Origin
from pipeline.program.graph import flatten
from pipeline.program.program import Leaf, type_of
from pipeline.program.regroup import regroup
from pipeline.program.remesh import meshes_named, remesh
from pipeline.program.replay import Replay
from pipeline.program.roles import roles
from pipeline.program.tap import tap
from pipeline.program.unshard import unshard
from pipeline.program.upcast import Upcast
from support.nestings import KERNELS, NESTINGS, mesh

X = np.random.default_rng(0).uniform(size=(8, 4)).astype(jnp.bfloat16).astype(np.float32)
every_nesting = pytest.mark.parametrize("name", NESTINGS)


def sine(x):
    return jnp.sin(x) + x.sum(-1, keepdims=True) / 4


def program_of(fn, x=X, spec=P("x")):  # noqa: B008
    leaf = Leaf("x", type_of(x), NamedSharding(mesh().abstract_mesh, spec))
    return functions.trace(fn, jax.tree.structure((x,)), [leaf], mesh())


@functools.cache
def nested(name, dtype=np.float32):
    return program_of(lambda x: NESTINGS[name](sine, x), X.astype(dtype))


@functools.cache
def by_jax(name):
    return plainly(lambda x: NESTINGS[name](sine, x))


def plainly(fn, x=X, spec=P("x")):  # noqa: B008
    with jax.set_mesh(mesh()):
        return list(map(np.asarray, jax.tree.leaves(jax.jit(fn)(jax.device_put(x, spec)))))


def run(program, *inputs, on=None):
    on = on or Mesh(np.array(jax.devices()[: program.mesh.size]).reshape(program.mesh.axis_sizes), ("x", "y"))
    placed = [
        jax.device_put(x, leaf.struct(on).sharding) if leaf.sharding else x
        for x, leaf in zip(inputs, program.inputs, strict=True)
    ]
    return list(map(np.asarray, compile_program(program, on)(*placed)))


def assert_close(got, wanted, rtol=2e-6):
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(one, other, rtol=rtol, atol=1e-6, strict=True)


def names(program):
    return {eqn.primitive.name for eqn in bodies.equations(program.jaxpr)}


def marks(program):
    """What tells the compiler where to keep and to compute, and what it is to note."""
    every = list(bodies.equations(program.jaxpr))
    spaces = {getattr(var.aval, "memory_space", None) for eqn in every for var in eqn.outvars}
    scopes = names(program) & {"xla_metadata_call", "compute_on", "composite", "remat2"}
    return jax.memory.Space.Host in spaces, scopes, any(eqn.ctx.xla_metadata for eqn in every)


def test_the_nestings_cover_the_table():
    covered = {bodies.KINDS.get(primitive) for name in NESTINGS for primitive in names(nested(name))}
    assert covered >= set(bodies.Kind)


class SineToTanh(Replay):
    def primitive(self, eqn, inputs):
        return [jnp.tanh(*inputs)] if eqn.primitive.name == "sin" else super().primitive(eqn, inputs)


@every_nesting
def test_a_hook_reaches_inside(name):
    changed = SineToTanh().apply(nested(name))
    assert ("sin" in names(changed)) == (name in KERNELS)
    assert marks(changed) == marks(nested(name))
    tanh = lambda x: jnp.tanh(x) + x.sum(-1, keepdims=True) / 4  # noqa: E731
    assert_close(run(changed, X), by_jax(name) if name in KERNELS else plainly(lambda x: NESTINGS[name](tanh, x)))


@every_nesting
def test_unshard(name):
    alone = unshard(nested(name))
    assert (alone.mesh.size, list(meshes_named(alone.jaxpr)), marks(alone)) == (1, [], marks(nested(name)))
    assert_close(run(alone, X), by_jax(name))


@every_nesting
def test_remesh(name):
    other = Mesh(mesh().devices[::-1], ("x", "y"))
    moved = remesh(nested(name), other.abstract_mesh)
    assert not any(isinstance(named, Mesh) for named in meshes_named(moved.jaxpr))
    assert marks(moved) == marks(nested(name))
    assert_close(run(moved, X, on=other), by_jax(name))


@every_nesting
def test_remesh_to_another_shape(name):
    other = Mesh(np.array(jax.devices()[:2]).reshape(2, 1), ("x", "y"))
    if "shard_map" in names(nested(name)):
        with pytest.raises(ValueError, match="cannot be moved"):
            remesh(nested(name), other.abstract_mesh)
    else:
        assert_close(run(remesh(nested(name), other.abstract_mesh), X), by_jax(name))


@every_nesting
def test_upcast(name):
    upcast, low = Upcast({np.dtype(jnp.bfloat16)}), nested(name, jnp.bfloat16)
    wide = upcast.apply(low, inputs=True)
    computed = {getattr(var.aval, "dtype", None) for eqn in bodies.equations(wide.jaxpr) for var in eqn.outvars}
    assert (bool(upcast.opaque), np.dtype(jnp.bfloat16) in computed) == (name in KERNELS,) * 2
    assert marks(wide) == marks(low)
    assert_close(run(wide, X), by_jax(name), rtol=0.02 if name in KERNELS else 2e-6)


@every_nesting
def test_regroup(name):
    regrouped = regroup(nested(name))
    loops = [sum(eqn.primitive.name == "while" for eqn in bodies.equations(p.jaxpr)) for p in (nested(name), regrouped)]
    assert (loops[1] > loops[0]) == (name not in KERNELS)
    assert_close(run(regrouped, X, np.uint32(3)), by_jax(name))


@every_nesting
def test_tap(name):
    tapped, count = tap(nested(name), 0, 2**20, Origin(), lambda file: False), len(nested(name).outputs)
    values = run(tapped.program, X)
    assert_close(values[:count], by_jax(name))
    positions = {position for each in tapped.taps for position in (*each.operands, *each.results)}
    assert positions == set(range(len(values) - count))


def test_taps_that_lack_room_come_in_turns():
    program, seen, has_more = program_of(sine), {}, True
    while has_more:
        tapped = tap(program, len(seen), 1, Origin(), lambda file: file == __file__)
        (only,), has_more = tapped.taps, tapped.has_more
        seen[only.eqn.primitive.name] = only.origin.stack[0].position[0], run(tapped.program, X)[1 + only.results[0]]
    assert list(seen) == [eqn.primitive.name for eqn in program.jaxpr.eqns]
    assert seen["sin"][0] == sine.__code__.co_firstlineno + 1
    assert_close([seen["sin"][1]], [np.sin(X)])


@every_nesting
def test_constrain(name):
    layout = Layout({"x": 4, "y": 2}, {"x": ["x:0"], "y": ["x:1"]})
    constrained = layout.constrain(Anatomy(nested(name)), mesh().abstract_mesh)
    assert (constrained.inputs[0].spec, marks(constrained)) == (P("x", "y"), marks(nested(name)))
    assert_close(run(constrained, X), by_jax(name))


@every_nesting
def test_the_graph_opens_every_call(name):
    nodes = list(flatten(nested(name).jaxpr).walk())
    assert not any(bodies.kind_of(node.eqn) in bodies.CALLS for node in nodes)
    assert any(node.name == "sin" for node in nodes) == (name not in ("pallas", "pallas_in_shard_map", "run_state"))
    assert roles(nested(name)).parameters == set()


def test_a_body_that_the_table_does_not_know_is_reported(monkeypatch):
    program = nested("remat", jnp.bfloat16)
    monkeypatch.delitem(bodies.KINDS, "remat2")
    for apply in (unshard, regroup, roles, Anatomy, Upcast({np.dtype(jnp.bfloat16)}).apply):
        with pytest.raises(bodies.UnknownBodyError, match="remat2"):
            apply(program)


BOTH = ("x", "y")
COLLECTIVES = {
    "psum": lambda x: lax.psum(x, BOTH),
    "psum_in_groups": lambda x: lax.psum(x, "x", axis_index_groups=[[0, 2], [3, 1]]),
    "psum_of_a_copy": lambda x: x + lax.psum(jnp.ones(8), "y"),
    "pmax": lambda x: lax.pmax(x, "x") - lax.pmin(x, "y"),
    "axis_index": lambda x: x + lax.axis_index(("y", "x")) * 10 + lax.axis_index("x"),
    "all_gather": lambda x: lax.all_gather(x, ("y", "x"), axis=1, tiled=True),
    "stacking_all_gather": lambda x: lax.all_gather(x, "x", axis=1).reshape(2, -1),
    "all_gather_in_groups": lambda x: lax.all_gather(x, "x", tiled=True, axis_index_groups=[[2, 0], [1, 3]]),
    "psum_scatter": lambda x: lax.psum_scatter(x, "x", scatter_dimension=1, tiled=True),
    "dropping_psum_scatter": lambda x: lax.psum_scatter(x, "y")[None],
    "all_to_all": lambda x: lax.all_to_all(x, "x", 1, 0, tiled=True),
    "stacking_all_to_all": lambda x: lax.all_to_all(x, "y", 0, 1),
    "partial_ppermute": lambda x: lax.ppermute(x, "x", [(0, 1), (1, 3)]),
    "ppermute_over_two_axes": lambda x: lax.ppermute(x, BOTH, [(n, (n + 3) % 8) for n in range(8)]),
    "own_rbg_numbers": lambda x: jax.random.normal(
        jax.random.fold_in(jax.random.key(0, impl="unsafe_rbg"), lax.axis_index(BOTH)), x.shape
    ),
    "own_branch": lambda x: lax.cond(lax.axis_index("x") % 2, jnp.sin, jnp.cos, x),
    "gradient": jax.grad(lambda x: lax.psum((lax.all_gather(x, "x") ** 2).sum(), "y")),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_is_played_as_the_devices_do_it(name):
    x, spec = np.random.default_rng(0).uniform(size=(8, 16)).astype(np.float32), P("x", "y")
    fn = jax.shard_map(COLLECTIVES[name], in_specs=spec, out_specs=P(("y", "x")), check_vma=False)
    assert_close(run(unshard(program_of(fn, x, spec)), x), plainly(fn, x, spec))


def test_a_replayed_gradient_keeps_its_values_lines_and_recomputation():
    def loss(x):
        return lax.scan(lambda c, row: (jax.checkpoint(jnp.sin)(jnp.cumsum(c) * row), None), x[0], x)[0].sum()

    plain = program_of(jax.grad(loss))
    replayed = Replay().apply(plain)
    assert_close(run(replayed, X), run(plain, X))
    before, after = (jax.jit(core.jaxpr_as_fun(p.jaxpr)).lower(X).as_text(debug_info=True) for p in (plain, replayed))
    assert re.search(rf'test_passes.py":{loss.__code__.co_firstlineno + 1}\b', after)
    assert before.count("stablehlo.cosine") == after.count("stablehlo.cosine")
    assert ("optimization_barrier" in before) == ("optimization_barrier" in after)
    sums = [eqn for eqn in bodies.equations(replayed.jaxpr) if eqn.primitive.name == "cumsum"]
    assert [any(f.file_name == __file__ for f in eqn.source_info.traceback.frames) for eqn in sums] == [True, True]
