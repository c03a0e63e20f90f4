"""Meshes, shardings and arrays for property tests, and the ways to call an operation."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DTYPES = [np.float32, np.int32, np.bool_, jnp.bfloat16, np.complex64, np.uint8]
MESH_SHAPES = [(4,), (2, 2), (3,), (2, 4), (8,), (2,), (3, 2), (1,), (1, 4)]


def mesh_of(*shape, kind=AxisType.Auto, devices=None):
    devices = (devices or jax.devices())[: math.prod(shape)]
    return Mesh(np.array(devices).reshape(shape), ("x", "y")[: len(shape)], axis_types=(kind,) * len(shape))


def rows(count=4, **options):
    return NamedSharding(mesh_of(count, **options), P("x"))


def generators():
    """One seed decides a whole case. Hypothesis favours small values, which would spend few examples on dull ones."""
    return st.integers(0, 2**32).map(np.random.default_rng)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def any_mesh(rng):
    devices = [jax.devices()[i] for i in rng.permutation(8)]
    return mesh_of(*pick(rng, MESH_SHAPES), kind=pick(rng, [AxisType.Auto, AxisType.Explicit]), devices=devices)


def any_sharding(rng, ndim):
    """Each mesh axis splits some axis of the array, perhaps with the other one, or none."""
    mesh = any_mesh(rng)
    splits = [[] for _ in range(ndim)]
    for name in rng.permutation(mesh.axis_names).tolist():
        if rng.random() < 0.9:
            pick(rng, splits).append(name)
    return NamedSharding(mesh, P(*(tuple(names) or None for names in splits)))


def blocks(sharding):
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in sharding.spec]
    return [math.prod(sharding.mesh.shape[name] for name in names if name) for names in entries]


def even_shape(rng, sharding):
    return tuple(count * int(rng.integers(1, 5)) for count in blocks(sharding))


def values(rng, shape, dtype=np.float32):
    """Small whole numbers, so that sums are exact in every type and order."""
    real, imaginary = rng.integers(-6, 7, (2, *shape))
    if dtype is np.bool_:
        return np.asarray(real > 0)
    return np.asarray(real + 1j * imaginary if dtype is np.complex64 else real).astype(dtype)


def any_context(rng, mesh):
    return jax.set_mesh(mesh) if rng.random() < 0.5 else contextlib.nullcontext()


def call_somehow(rng, operation, sharding, *arguments):
    """`operation(sharding, *arguments)`, eagerly or under jit, with the sharding left out where that is allowed."""
    traced = rng.random() < 0.5
    knowable = not traced or AxisType.Auto not in sharding.mesh.axis_types
    given = None if knowable and rng.random() < 0.7 else sharding

    def bound(*arguments):
        return operation(given, *arguments)

    with any_context(rng, sharding.mesh):
        return (jax.jit(bound) if traced else bound)(*arguments)


def assert_same(actual, expected, sharding=None, rtol=0):
    """Every copy is compared, since a replica can be wrong on its own."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    for shard in actual.addressable_shards:
        got, wanted = np.asarray(shard.data).astype(complex), expected[shard.index].astype(complex)
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=rtol)
    if sharding is not None and actual.size:
        assert actual.sharding.is_equivalent_to(sharding, actual.ndim)


@contextlib.contextmanager
def compilations():
    """A list that grows by one whenever XLA compiles."""
    seen = []

    def listen(event, _duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
