"""Every device holds a piece. Make them one array, sharded as they already are.

Joining them on one device needs memory there for all of them. `jit` takes no arguments from different devices, so the
pieces must first be copied to every device. `ops.assemble` only labels the buffers as one array.

`single`, `jit` and `explicit` start from the finished array and copy it in place: the least that any copy costs.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline import ops

IN_SPECS = (P("x"),)
OUT_SPECS = P("x")


def make_inputs(size):
    return (jax.random.normal(jax.random.key(0), (size, 256)),)


def fn(rows):
    return rows


def own_pieces(inputs, mesh):
    """This process's pieces, as separate one-device arrays."""
    shards = sorted(inputs[0].addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return tuple(shard.data for shard in shards)


def all_pieces(inputs, mesh):
    if jax.process_count() > 1:
        raise NotImplementedError("this strategy needs every piece in one process; set processes=1")
    return own_pieces(inputs, mesh)


def through_one_device(*pieces):
    mesh = jax.sharding.get_mesh()
    with jax.set_mesh(None):
        joined = jnp.concatenate(jax.device_put(pieces, mesh.devices.flat[0]))
    return jax.device_put(joined, NamedSharding(mesh, P("x")))


@functools.cache
def jitted_concatenate(mesh):
    return jax.jit(jnp.concatenate, out_shardings=NamedSharding(mesh, P("x")))


def inside_jit(*pieces):
    mesh = jax.sharding.get_mesh()
    return jitted_concatenate(mesh)(jax.device_put(pieces, NamedSharding(mesh, P())))


def ops_assemble(*pieces):
    return ops.assemble(pieces, sharding=P("x"))


VARIANTS = {
    "through_one_device": {"fn": through_one_device, "place": all_pieces, "jit": False},
    "inside_jit": {"fn": inside_jit, "place": all_pieces, "jit": False},
    "ops_assemble": {"fn": ops_assemble, "place": own_pieces, "jit": False},
}
