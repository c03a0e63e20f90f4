"""Real errors that a loose or partial check would excuse."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

IN_SPECS = (P("x"),)


def make_inputs(size):
    return (jax.random.normal(jax.random.key(0), (size, 4)),)


def fn(x):
    scales = jnp.array([1e6, 1.0, 1e-6, 1.0])
    return {"scaled": x * scales, "count": (x > 0).sum() + 2**30, "total": x.sum(0), "half": x.astype(jnp.bfloat16)}


def changed(name, change):
    return {"fn": lambda x: (result := fn(x)) | {name: change(result[name])}}


def last_replica_differs(total):
    def differ(total):
        return total + (jax.lax.axis_index("x") == jax.lax.axis_size("x") - 1)

    return jax.shard_map(differ, in_specs=P(), out_specs=P(), check_vma=False)(total)


VARIANTS = {
    "nan": changed("scaled", lambda x: x.at[-1, 1].set(jnp.nan)),
    "small_column": changed("scaled", lambda x: x.at[:, 2].multiply(1.01)),
    "integer": changed("count", lambda count: count + 1),
    "half": changed("half", lambda x: x * 1.1),
    "dtype": changed("half", lambda x: x.astype(jnp.float32)),
    "shape": changed("total", lambda x: x[None]),
    "swapped_shards": changed("scaled", lambda x: jnp.roll(x, len(x) // 2, 0)),
    "last_replica": changed("total", last_replica_differs),
    "missing_leaf": {"fn": lambda x: {"scaled": fn(x)["scaled"]}},
}
