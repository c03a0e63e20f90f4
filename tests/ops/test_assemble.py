import jax
import numpy as np
import pytest
from hypothesis import given, settings
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ops.drawing import (
    DTYPES,
    any_context,
    any_mesh,
    any_sharding,
    assert_same,
    even_shape,
    generators,
    mesh_of,
    pick,
    rows,
    values,
)

from pipeline import ops


def buffers(array):
    return {shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards}


def on(*ids, shape=(2, 3), dtype=np.float32):
    return [jax.device_put(np.full(shape, i, dtype), jax.devices()[i]) for i in ids]


@settings(max_examples=30)
@given(generators())
def test_pieces_are_joined_in_the_order_given_on_the_same_buffers(rng):
    shape, dtype = rng.integers(1, 4, rng.integers(1, 4)), pick(rng, DTYPES)
    axis = int(rng.integers(-len(shape), len(shape)))
    devices = [jax.devices()[i] for i in rng.permutation(8)[: rng.integers(1, 9)]]
    parts = [values(rng, shape, dtype) for _ in devices]
    pieces = jax.device_put(parts, devices)
    with any_context(rng, any_mesh(rng)):
        joined = ops.assemble(pieces, axis=axis)
    assert_same(joined, np.concatenate(parts, axis))
    assert buffers(joined) == {piece.unsafe_buffer_pointer() for piece in pieces}


@settings(max_examples=30)
@given(generators())
def test_the_blocks_of_any_sharding_give_the_array_back(rng):
    sharding = any_sharding(rng, 2)
    if not any(sharding.spec):
        sharding = sharding.update(spec=P("x", None))
    whole = jax.device_put(values(rng, even_shape(rng, sharding)), sharding)
    shards = sorted(whole.addressable_shards, key=lambda shard: [part.start or 0 for part in shard.index])
    joined = ops.assemble([shard.data for shard in shards], axis=0 if sharding.spec[0] else 1, sharding=sharding)
    assert_same(joined, whole, sharding)
    assert buffers(joined) == buffers(whole)


def test_the_result_joins_the_mesh_in_context():
    mesh = mesh_of(2, 2)
    with jax.set_mesh(mesh):
        assert ops.assemble(on(0, 1, 2, 3)).sharding.mesh == mesh


@pytest.mark.parametrize(
    ("misuse", "error", "advice"),
    [
        (lambda: ops.assemble([]), ValueError, "at least one"),
        (lambda: ops.assemble(on(0) + on(1, shape=(3, 3))), ValueError, "pad them"),
        (lambda: ops.assemble(on(0) + on(1, dtype=np.int32)), ValueError, "astype"),
        (lambda: ops.assemble(on(0, 1, 0)), ValueError, "pieces 0 and 2 are both on"),
        (lambda: ops.assemble([np.ones(2)]), TypeError, "device_put"),
        (lambda: ops.assemble([jax.device_put(np.ones(4), rows())]), ValueError, "ops.concatenate"),
        (lambda: ops.assemble(on(0, 1), axis=2), ValueError, "out of range"),
        (lambda: ops.assemble(on(0, 1), sharding=rows()), ValueError, "one piece on each"),
        (lambda: ops.assemble(on(1, 0), sharding=rows(2)), ValueError, "pass them in that order"),
        (lambda: ops.assemble(on(0, 1), axis=1, sharding=rows(2)), ValueError, "does not shard axis 1"),
        (lambda: ops.assemble(on(0, 1), sharding=NamedSharding(mesh_of(2), P())), ValueError, "does not shard"),
        (lambda: jax.jit(ops.assemble)(on(0)), TypeError, "outside jit"),
    ],
)
def test_misuse_says_what_to_do(misuse, error, advice):
    with pytest.raises(error, match=advice):
        misuse()
