"""Short ways to write and check a function of shards, on four devices."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pipeline

MESH = Mesh(np.array(jax.devices()[:4]), ("x",))
ROWS, COLUMNS, WHOLE = P("x"), P(None, "x"), P()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def placed(array, spec):
    return jax.device_put(array, NamedSharding(MESH, spec))


def checked(body, out_specs, *pairs, mesh=None, **keywords):
    """The record of `body` in a `shard_map`. Each pair is an array and its spec."""
    arrays, specs = zip(*pairs, strict=True)
    fn = jax.shard_map(body, in_specs=specs, out_specs=out_specs, check_vma=False, **({"mesh": mesh} if mesh else {}))
    return pipeline.check(fn, *arrays, mesh=MESH, in_specs=specs, **keywords).record


def from_above(row, devices=None):
    n = devices or jax.lax.axis_size("x")
    return jax.lax.ppermute(row, "x", [(i, (i + 1) % n) for i in range(n)])
