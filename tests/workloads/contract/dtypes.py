"""Every kind of input and of dtype, under all six strategies."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"), P(), P())
OUT_SPECS = {"rows": P("x"), "totals": P()}


def make_inputs(size):
    rows = {
        "half": jax.random.normal(jax.random.key(0), (size, 4), jnp.bfloat16),
        "complex": jax.ShapeDtypeStruct((size, 2), jnp.complex64),
        "counts": np.arange(size, dtype=np.int32),
        "mask": np.arange(size) % 3 == 0,
        "keys": jax.random.split(jax.random.key(1), size),
    }
    return rows, jax.random.key(2), 0.5


def compute(rows, key, scale, total):
    return {
        "rows": {
            "half": rows["half"] * scale,
            "keys": jax.vmap(jax.random.fold_in)(rows["keys"], rows["counts"]),
            "odd": rows["mask"] & (rows["counts"] % 2 == 1),
        },
        "totals": (total(rows["complex"].sum(0)), total(rows["counts"].sum()), jax.random.split(key)),
    }


def fn(rows, key, scale):
    return compute(rows, key, scale, lambda value: value)


def per_shard(rows, key, scale):
    return compute(rows, key, scale, lambda value: jax.lax.psum(value, "x"))
