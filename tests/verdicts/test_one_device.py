"""What a function means on one device: for a concrete mesh, a fixed count of devices, and a `pmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding

import pipeline
from pipeline.numerics.problem import Problem
from support.sharded import MESH, ROWS, WHOLE, checked, from_above, normal, placed

N, X = 4, (normal(16, 8) + 1, ROWS)


def unrolled_ring(x):
    total = x = x.sum(0)
    for _ in range(N - 1):
        x = from_above(x, N)
        total += x
    return total


def scanned_ring(x):
    return lax.scan(lambda held, _: (from_above(held), held), x.sum(0), length=N)[1].sum(0)


def own_rows(x):
    return lax.psum(lax.dynamic_slice_in_dim(x, lax.axis_index("x") * (16 // N), 16 // N).sum(0), "x")


def pipelined(stages, x):
    for _ in range(lax.axis_size("x")):
        x = from_above(jnp.tanh(x @ stages[0]))
    return lax.psum(jnp.where(lax.axis_index("x") == 0, x, 0), "x")


def with_a_wall(u, wall=lambda index: index == N - 1):
    below = lax.ppermute(u[:1], "x", [((i + 1) % N, i) for i in range(N)])
    return u - jnp.concatenate([u[1:], jnp.where(wall(lax.axis_index("x")), 0, below)])


FIXED = {
    "a mean": (lambda x: lax.psum(x.mean(), "x") / N, "unchecked", WHOLE, X),
    "a reciprocal": (lambda x: lax.psum(x.mean(0) * (1 / N), "x") / 4.5, "unchecked", WHOLE, X),
    "a global count": (lambda x: lax.psum(x.sum(0), "x") / (len(x) * N), "unchecked", WHOLE, X),
    "a gradient": (
        lambda x: lax.psum(jax.grad(lambda w: jnp.sum(x @ w) / (len(x) * N))(x[0]), "x"),
        "unchecked",
        WHOLE,
        X,
    ),
    "a count that is asked for": (lambda x: 0.1 / len(jax.devices()[:4]) * lax.psum(x.mean(), "x"), "ok", WHOLE, X),
    "an unrolled ring": (unrolled_ring, "unchecked", WHOLE, X),
    "a scanned ring": (scanned_ring, "unchecked", WHOLE, X),
    "an offset": (own_rows, "unchecked", WHOLE, (X[0], WHOLE)),
    "a stage for each device": (pipelined, "unchecked", WHOLE, (normal(4, 8, 8) / 3, ROWS), (X[0], WHOLE)),
    "an entry for each device": (lambda x: x.sum()[None], "unchecked", ROWS, X),
    "a halo": (lambda u: u - jnp.concatenate([from_above(u[-1:], N), u[:-1]]), "ok", ROWS, X),
    "a wall": (with_a_wall, "ok", ROWS, X),
}


@pytest.mark.parametrize("mesh", [None, MESH])
@pytest.mark.parametrize("name", FIXED)
def test_a_right_program_for_a_fixed_mesh_is_not_wrong(name, mesh):
    body, status, *rest = FIXED[name]
    record = checked(body, *rest, mesh=mesh)
    assert (record["status"], record["findings"]) == (status, [])


def halo_from_below(u):
    def step(u, _):
        halo = lax.ppermute(u[-1:], "x", [(i, (i - 1) % N) for i in range(N)])
        return (u + jnp.concatenate([halo, u[:-1]])) / 4, None

    return lax.scan(step, u, length=N)[0]


@pytest.mark.parametrize(
    ("body", "out_specs"),
    [
        (lambda x: lax.psum(x.mean(), "x"), WHOLE),
        (lambda x: lax.psum(x.mean(0) ** 2, "x") / N, WHOLE),
        (lambda x: x.mean() / N, WHOLE),
        (lambda x: lax.psum(x.sum(0), "x") / len(x), WHOLE),
        (lambda x: lax.psum(x.sum(0) * (1 / len(x)), "x"), WHOLE),
        (lambda x: lax.psum(jax.grad(lambda w: jnp.mean((x @ w) ** 2))(jnp.ones(8)), "x"), WHOLE),
        (lambda x: lax.psum(jax.grad(lambda w: jnp.sum((x @ w) ** 2) / len(x))(jnp.ones(8)), "x"), WHOLE),
        (lambda x: lax.psum(x.reshape(-1, 2, 4).mean(2).mean(0), "x"), WHOLE),
        (halo_from_below, ROWS),
        (lambda u: with_a_wall(u, lambda index: index == 1), ROWS),
    ],
)
def test_a_fault_beside_a_fixed_count_is_still_wrong(body, out_specs):
    assert checked(body, out_specs, X, mesh=MESH)["status"] == "wrong"


@pytest.mark.parametrize(("combine", "status"), [(lax.pmean, "ok"), (lax.psum, "wrong")])
@pytest.mark.parametrize("explicit", [False, True])
def test_a_step_over_a_concrete_mesh_is_traced_for_one_device(combine, status, explicit):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices()[:4]) if explicit else MESH
    loss = jax.shard_map(
        lambda w, x: combine(jnp.tanh(x @ w).mean(), "x"), mesh=mesh, in_specs=(WHOLE, ROWS), out_specs=WHOLE
    )

    @jax.jit
    def step(w, x):
        x = x if explicit else lax.with_sharding_constraint(x, NamedSharding(mesh, ROWS))
        return w - jax.jit(jax.grad(loss))(w, x)

    w, x = jax.device_put((normal(8, 4), X[0]), (NamedSharding(mesh, WHOLE), NamedSharding(mesh, ROWS)))
    with jax.set_mesh(mesh):
        before = loss(w, x)
    result = pipeline.check(step, w, x)
    assert (result.status, result.record["check"]["compared"]) == (status, ["copies", "another_mesh"])
    assert loss(w, x) == before  # it has its own mesh again


def test_copies_that_differ_need_no_reference(monkeypatch):
    monkeypatch.setattr(Problem, "reference_load", lambda self: 2.0)
    right, wrong = (checked(body, WHOLE, X) for body in (lambda x: lax.psum(x.sum(0), "x"), lambda x: x.sum(0)))
    assert (right["status"], wrong["status"], wrong["check"]["compared"]) == ("unchecked", "wrong", ["copies"])


def chain(key):
    return lax.scan(lambda x, k: (x / 2 + jax.random.normal(k, (3,)),) * 2, jnp.zeros(3), jax.random.split(key, 5))[1]


def trained(mean, rate=lambda step: 0.1):
    def step(w, x, count):
        return w - rate(count) * mean(jax.grad(lambda w: jnp.mean((x @ w) ** 2))(w)), count + 1

    return jax.pmap(step, axis_name="i")


def test_a_pmap_means_vmap():
    ensemble = normal(4, 8, 4), normal(4, 16, 8), np.zeros(4, "i")
    assert pipeline.check(trained(lambda g: g), *ensemble).status == "ok"
    result = pipeline.check(jax.pmap(chain), jax.random.split(jax.random.key(0), 4))
    assert (result.status, result.record["inputs"][0]["shard_shape"]) == ("ok", [1])


@pytest.mark.parametrize("rate", [lambda step: 0.1, lambda step: step / 1000])
@pytest.mark.parametrize("origin", [lambda *a: a, jax.pmap(lambda *a: a), lambda *a: placed(a, ROWS)])
def test_parameters_that_enter_a_pmap_equal_must_leave_it_so(rate, origin):
    arguments = origin(np.stack([normal(8, 4)] * 4), normal(4, 16, 8), np.zeros(4, "i"))
    assert pipeline.check(trained(lambda g: lax.pmean(g, "i"), rate), *arguments).status == "ok"
    wrong = pipeline.check(trained(lambda g: g, rate), *arguments).record
    assert (wrong["status"], wrong["check"]["replicas_differ"]) == ("wrong", True)
