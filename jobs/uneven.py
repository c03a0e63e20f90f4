"""Map a function over a number of items that the devices do not divide, such as 100 on 8. All items cost the same.

JAX shards an axis only evenly, so the inputs arrive replicated and plain `jit` repeats all the work on every device.
The variants share it out. With equal costs a static split is enough and the queue only adds the host's work;
`uneven_skewed` is where it pays.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from pipeline import ops

IN_SPECS = (P(), P())
STEPS = 200_000  # shared among the items: `size` changes how the work divides, not how much there is


def make_inputs(size):
    return jax.random.normal(jax.random.key(0), (size, 256)), jnp.full(size, max(1, STEPS // size))


def relax(item):
    """One item's work, which takes time in proportion to its number of steps."""
    state, steps = item
    return jax.lax.fori_loop(0, steps, lambda _, state: state + 0.002 * jnp.cos(state), state)


def fn(states, steps):
    return jax.lax.map(relax, (states, steps), batch_size=chunk_size(states))


def chunk_size(states):
    """The same for every strategy, so that they differ only in which device takes which item."""
    return max(1, len(states) // 64)


def on_host(inputs, mesh):
    if jax.process_count() > 1:
        raise NotImplementedError("this strategy hands out items from one process; set processes=1")
    return jax.device_get(inputs)


@functools.cache
def pmapped(devices, chunk):
    return jax.pmap(lambda share: jax.lax.map(relax, share, batch_size=chunk), devices=devices)


def padded_pmap(states, steps):
    """By hand: pad with items that take no steps, give each device a share, and cut the padding off again."""
    devices = tuple(jax.sharding.get_mesh().devices.flat)

    def shares(array):
        padding = np.zeros((-len(array) % len(devices), *array.shape[1:]), array.dtype)
        return np.concatenate([array, padding]).reshape(len(devices), -1, *array.shape[1:])

    with jax.set_mesh(None):  # pmap brings a mesh of its own
        results = pmapped(devices, chunk_size(states))((shares(states), shares(steps)))
    return jnp.asarray(np.asarray(results).reshape(-1, states.shape[1])[: len(states)])


def ops_map_static(states, steps):
    return ops.map(relax, (states, steps), chunk_size=chunk_size(states))


def ops_map_queue(states, steps):
    return ops.map(relax, (states, steps), chunk_size=chunk_size(states), schedule="queue")


FROM_HOST = {"place": on_host, "jit": False, "expected": ["transfer_per_call"]}
VARIANTS = {
    "padded_pmap": {"fn": padded_pmap, **FROM_HOST},
    # A result whose length does not divide cannot stay sharded, so it is gathered.
    "ops_map_static": {"fn": ops_map_static, "expected": ["full_gather"]},
    "ops_map_queue": {"fn": ops_map_queue, **FROM_HOST},
}
