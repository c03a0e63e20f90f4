"""One collective at a time, to measure the network: the first sweep to run on a new cluster.

The message is `size` float32 values for all five, counted as nccl-tests counts it. Each variant's `place`, which is
not timed, takes the message apart so that the collective puts it together again. So all five return what `fn` does,
and data that is lost or damaged on the way makes the point wrong.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"),)


def make_inputs(size):
    return (jax.random.normal(jax.random.key(0), (size,)),)


def fn(message):
    return message


def all_reduce(buffer):
    return jax.lax.psum(buffer, "x")


def all_gather(shard):
    return jax.lax.all_gather(shard, "x", tiled=True)


def reduce_scatter(buffer):
    return jax.lax.psum_scatter(buffer, "x", tiled=True)


def all_to_all(buffer):
    return jax.lax.all_to_all(buffer, "x", split_axis=0, concat_axis=0, tiled=True)


def permute(buffer):
    count = jax.lax.axis_size("x")
    return jax.lax.ppermute(buffer, "x", [(i, (i + 1) % count) for i in range(count)])


def summand(shard):
    """Every n-th value of the message and zeros between, so that the sum is exact and each shard needs every device."""
    message = all_gather(shard)
    mine = jnp.arange(message.size) % jax.lax.axis_size("x") == jax.lax.axis_index("x")
    return jnp.where(mine, message, 0)


def copy_for_each_device(shard):
    return jnp.tile(shard, jax.lax.axis_size("x"))


def variant(collective, prepare, out_specs):
    """`prepare` turns a device's shard of the message into the buffer that it hands to `collective`."""

    def place(inputs, mesh):
        return (jax.jit(jax.shard_map(prepare, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(*inputs),)

    def run(buffers):
        # JAX cannot tell that every device ends with the same values. The sweep compares the copies.
        return jax.shard_map(collective, in_specs=P("x"), out_specs=out_specs, check_vma=False)(buffers)

    # A replicated message is the purpose here.
    expected = ["full_gather", "output_replicated", "no_memory_saving"]
    return {"fn": run, "place": place, "out_specs": out_specs, "expected": expected}


VARIANTS = {
    # A GPU sums in place, so it would first copy a buffer that it must keep.
    "all_reduce": variant(all_reduce, prepare=summand, out_specs=P()) | {"donate": (0,)},
    "all_gather": variant(all_gather, prepare=lambda shard: shard, out_specs=P()),
    "reduce_scatter": variant(reduce_scatter, prepare=summand, out_specs=P("x")),
    "all_to_all": variant(all_to_all, prepare=copy_for_each_device, out_specs=P()),
    "permute": variant(permute, prepare=all_gather, out_specs=P()),
}
