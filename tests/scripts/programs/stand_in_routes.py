"""Tries each way to make and to read a stand-in, and prints what came of them. It runs apart: a dry run is for good."""

import io
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline.private_jax import dry_run
from pipeline.private_jax.stand_ins import is_stand_in


class ReadError(BaseException):
    pass


class Refusing:
    def is_script(self):
        return True

    def before_reading(self, array):
        raise ReadError

    def after_making(self, shard_bytes, held_bytes):
        pass


jax.config.update("jax_num_cpu_devices", 4)
dry_run.start(Refusing(), for_gpu=True)
mesh = Mesh(np.array(jax.devices()), ("x",))
rows, whole, first = NamedSharding(mesh, P("x")), NamedSharding(mesh, P()), jax.devices()[1]
SHAPE = (1 << 17, 1 << 17)  # 64 GiB
large, called = jnp.ones(SHAPE, device=rows), []
small = jax.device_put(large[:4, :4], first)


def written_ref():
    ref = jax.new_ref(jax.device_put(jnp.ones((4, 4)), first))
    ref[...] = small
    return ref[...]


def from_shards():
    shards = [jnp.ones((SHAPE[0] // 4, SHAPE[1]), device=device) for device in jax.devices()]
    return jax.make_array_from_single_device_arrays(SHAPE, rows, shards)


def from_callback():
    return jax.make_array_from_callback(SHAPE, rows, lambda _: np.broadcast_to(np.float32(1), rows.shard_shape(SHAPE)))


MAKERS = {
    "zeros_like": lambda: jnp.zeros_like(large),
    "on one device": lambda: jax.random.normal(jax.random.key(0), SHAPE),
    "from NumPy": lambda: jnp.asarray(np.broadcast_to(np.float32(1), (1 << 13, 1 << 10))),
    "put from NumPy": lambda: jax.device_put(np.broadcast_to(np.float32(1), SHAPE), rows),
    "resharded": lambda: jax.device_put(large, whole),
    "copied": lambda: jax.device_put(small, may_alias=False),
    "offloaded": lambda: jax.device_put(large, rows.with_memory_kind("pinned_host")),
    "int4": lambda: large.astype(jnp.int4),
    "complex": lambda: jnp.zeros(SHAPE, "complex64"),
    "float8": lambda: jnp.zeros(SHAPE, jnp.float8_e4m3fn, device=rows),
    "bool": lambda: large > 0,
    "bfloat16": lambda: large.astype(jnp.bfloat16),
    "keys": lambda: jax.random.key_data(jax.random.split(jax.random.key(0), 1 << 30)),
    "a sum": lambda: large.sum(),
    "a sum of temporaries": lambda: jax.jit(lambda: jnp.sort(jax.random.normal(jax.random.key(0), 1 << 28))[0])(),
    "closed over": lambda: jax.jit(lambda x: x + large[0, :4])(jnp.ones(4)),
    "compiled ahead": lambda: jax.jit(jnp.sin).lower(large).compile()(large),
    "pmap": lambda: jax.pmap(jnp.sin)(large.reshape(4, -1)),
    "eager shard_map": lambda: jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(large),
    "a shard": lambda: large.addressable_shards[2].data,
    "from shards": from_shards,
    "from a callback": from_callback,
    "a reference": written_ref,
    "beside a callback": lambda: jax.jit(lambda x: (jax.debug.callback(called.append, x), x + 1)[1])(small),
}
READERS = {
    "asarray": np.asarray,
    "array": np.array,
    "ufunc": np.sin,
    "device_get": jax.device_get,
    "pickle": pickle.dumps,
    "save": lambda x: np.save(io.BytesIO(), x),
    "tobytes": lambda x: x.tobytes(),
    "tolist": lambda x: x.tolist(),
    "dlpack": np.from_dlpack,
    "item": lambda x: x[0, 0].item(),
    "callback": lambda x: jax.debug.callback(np.asarray, x),
    "memoryview": memoryview,
}


def outcome(read, array):
    try:
        read(array)
    except ReadError:
        return "stopped"
    except TypeError:
        return "refused"
    return "read"


made = {name: make() for name, make in MAKERS.items()}
weights, step, key = jax.jit(lambda key: (jnp.ones(SHAPE), jnp.int32(7), jax.random.fold_in(key, 1)))(jax.random.key(0))
report = {
    "made": {name: [is_stand_in(array), outcome(np.asarray, array)] for name, array in made.items()},
    "read": {name: outcome(read, small) for name, read in READERS.items()},
    "called": len(called),
    "real": [np.asarray(jnp.arange(3) * 2).tolist(), int(step), is_stand_in(key), is_stand_in(weights)],
    "sharding": made["zeros_like"].sharding.is_equivalent_to(rows, 2),
}
middling = [jax.jit(jnp.add)(jnp.ones((2048, 1024), device=rows), np.ones((2048, 1024), "f")) for _ in range(64)]
report["middling"] = sum(array.nbytes for array in middling if not is_stand_in(array))
report["flops"] = jax.jit(jnp.dot, out_shardings=rows).lower(large, large).compile().cost_analysis()["flops"]
print(json.dumps(report))
