"""For every primitive that holds a body: a function that puts `f` inside one. Each takes an array of 8 by 4."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import compute_on, scheduling_groups, xla_metadata
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

TABLE = np.arange(4, dtype=np.float32)


def mesh():
    return Mesh(np.array(jax.devices()).reshape(4, 2), ("x", "y"))


def _custom_vjp(f, x):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, slope: (slope,))
    return g(x)


def _custom_jvp(f, x):
    g = jax.custom_jvp(f)
    g.defjvps(lambda slope, *_: slope)
    return g(x)


def _custom_vmap(f, x):
    return jax.custom_batching.sequential_vmap(f)(x)


def _rows_until_large(f, x):
    def step(carry):
        return carry[0] + 1, f(carry[1])

    return jax.vmap(lambda n, row: lax.while_loop(lambda c: c[0] < 3, step, (n, row))[1])(jnp.arange(8) % 4, x)


def _partitioned(f, x):
    g = custom_partitioning(f)
    rows = lambda mesh: NamedSharding(mesh, P("x"))  # noqa: E731
    g.def_partition(partition=lambda mesh, *_: (mesh, f, rows(mesh), (rows(mesh),)), sharding_rule="i j -> i j")
    return g(x)


def _pallas(f, x):
    def kernel(given, result):
        result[...] = f(given[...])

    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def _offloaded(f, x):
    return f(jax.device_put(jax.device_put(x * 2, jax.memory.Space.Host), jax.memory.Space.Device))


def _offloaded_by_sharding(f, x):
    host, device = (NamedSharding(mesh(), P("x"), memory_kind=kind) for kind in ("pinned_host", "device"))
    return f(jax.device_put(jax.device_put(x * 2, host), device))


def _with_metadata(f, x):
    with xla_metadata.set_xla_metadata(marked="yes"):
        return f(x)


def _metadata_call(f, x):
    home = xla_metadata if hasattr(xla_metadata, "xla_metadata_call") else scheduling_groups
    return home.xla_metadata_call(f, marked="yes")(x)


def _on_host(f, x):
    call = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return call(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)(x)


def _through_ref(f, x):
    total = jax.new_ref(jnp.zeros_like(x[0]))

    def add(_, row):
        total[...] += f(row)
        return None, None

    lax.scan(add, None, x)
    return jax.freeze(total)


def _run_state(f, x):
    def update(ref):
        ref[...] = f(ref[...])

    return pl.run_state(update)(x)


def _solve(f, x):
    rows = NamedSharding(mesh(), P("x"))
    matvec = lambda u: lax.with_sharding_constraint(2 * u, rows)  # noqa: E731
    return lax.custom_linear_solve(matvec, x, lambda matvec, b: f(matvec(b)) + x[0], symmetric=True)


def _mapped(body, out_specs=P("x"), **options):  # noqa: B008
    return lambda f, x: jax.shard_map(
        lambda x: body(f, x), mesh=mesh(), in_specs=P("x"), out_specs=out_specs, **options
    )(x)


def _scan(f, x):
    return lax.scan(lambda c, row: (f(c) + row * x[0], c), x[1], x, reverse=True)


def _scattered(f, x):
    return f(x).at[jnp.array([1, 1, 0])].add(x[0])


NESTINGS = {
    "jit": lambda f, x: jax.jit(lambda x: f(x) + TABLE.astype(x.dtype))(x),
    "sharded_jit": lambda f, x: jax.jit(lambda x: (f(x), x), out_shardings=(NamedSharding(mesh(), P("x")), None))(x),
    "scan": _scan,
    "while": lambda f, x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, f(c[1]) + x), (0, x)),
    "vmapped_while": _rows_until_large,
    "cond": lambda f, x: lax.cond(x[0, 0] > 0, f, lambda x: -x, x),
    "platform": lambda f, x: lax.platform_dependent(x, cpu=f, default=lambda x: -x),
    "remat": lambda f, x: jax.checkpoint(lambda x: f(x + TABLE.astype(x.dtype)) * x)(x),
    "custom_jvp": _custom_jvp,
    "custom_vjp": _custom_vjp,
    "custom_vmap": _custom_vmap,
    "linear_call": lambda f, x: jax.custom_derivatives.linear_call(lambda r, y: f(r) * y, lambda r, y: f(r) * y, x, x),
    "custom_linear_solve": _solve,
    "composite": lambda f, x: lax.composite(f, name="tests.f")(x),
    "metadata": _with_metadata,
    "xla_metadata_call": _metadata_call,
    "compute_on": _on_host,
    "offload": _offloaded,
    "offload_by_sharding": _offloaded_by_sharding,
    "ref": _through_ref,
    "run_state": _run_state,
    "reduce": lambda f, x: lax.reduce(f(x), np.zeros((), x.dtype), lambda a, b: jnp.maximum(a, b) * 1, (1,)),
    "reduce_window": lambda f, x: lax.reduce_window(
        f(x), np.zeros((), x.dtype), lambda a, b: b + a, (1, 2), (1, 1), "VALID"
    ),
    "scatter": _scattered,
    "shard_map": _mapped(lambda f, x: lax.psum(_scan(f, x)[0], "x"), P()),
    "scatter_in_shard_map": _mapped(_scattered),
    "unchecked_scatter_in_shard_map": _mapped(_scattered, check_vma=False),
    "partly_manual": _mapped(lambda f, x: f(x), axis_names={"x"}),
    "custom_partitioning": _partitioned,
    "pallas": _pallas,
    "pallas_in_shard_map": _mapped(_pallas, check_vma=False),
}
KERNELS = ("custom_partitioning", "pallas", "pallas_in_shard_map")  # no pass changes what these run
