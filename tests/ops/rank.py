"""One of two processes with two devices each: `rank.py ADDRESS RANK`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ops.drawing import assert_same, mesh_of, rows

from pipeline import ops


def updates_and_joins():
    whole = np.arange(32, dtype=np.float32).reshape(8, 4)
    for sharding in (rows(), NamedSharding(mesh_of(2, 2, kind=jax.sharding.AxisType.Explicit), P("y", "x"))):
        x = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        expected = whole.copy()
        expected[3:6] = -whole[:3]
        assert_same(ops.at(x)[3:6].set(-whole[:3]), expected, sharding)
        assert_same(ops.at(whole, sharding)[jnp.arange(3, 6)].set(-whole[:3]), expected, sharding)
        assert_same(ops.update_slice(x, jax.device_put(-whole[:3], jax.local_devices()[1]), 3), expected, sharding)
        assert_same(ops.concatenate([x, whole[:4], x]), np.concatenate([whole, whole[:4], whole]), sharding)


def along_split_axes():
    whole = np.float32([3, 1, 4, 1, 5, 9, 2, 5])
    assert_same(ops.cumsum(whole, sharding=rows()), whole.cumsum(), rows())
    assert_same(ops.top_k(whole, 3, sharding=rows())[1], np.int32([5, 4, 7]))
    assert_same(ops.stencil(jnp.diff, whole, width=(1, 0), sharding=rows()), np.diff(whole, prepend=np.float32(0)))
    written = ops.update_slice(whole.reshape(4, 2), -whole[:4, None], [0, 1, 1, 0], axis=1, sharding=rows())
    assert_same(written, np.float32([[-3, 1], [4, -1], [5, -4], [-1, 5]]), rows())
    assert_same(ops.fftn(whole, sharding=rows()), np.fft.fft(whole), rows(), rtol=1e-5)


def assembly(rank):
    def pieces(devices, length=2):
        return [jax.device_put(np.full(length, 2 * rank + i, np.int32), device) for i, device in enumerate(devices)]

    local, expected = jax.local_devices(), np.repeat(np.arange(4, dtype=np.int32), 2)
    assert_same(ops.assemble(pieces(local), sharding=rows()), expected, rows())
    doubled = ops.assemble(pieces(local[::-1] if rank else local)) * 2
    assert_same(doubled, expected * 2)
    assert_same(ops.assemble(pieces(local[: rank + 1])), expected[expected != 1])
    with pytest.raises(ValueError, match="differ from those here"):
        ops.assemble(pieces(local, 2 + rank), sharding=rows())
    with pytest.raises(ValueError, match="both on" if rank else "refused the pieces of process 1"):
        ops.assemble(pieces(local[:1] * 2 if rank else local))


def padding_and_maps():
    xs = np.arange(1, 8, dtype=np.float32)
    for items in (xs, jnp.asarray(xs)):
        padded = ops.shard(items)
        assert len(padded.data.sharding.device_set) == 4
        assert (padded.mean(), padded.min(), padded.unpad().tolist()) == (4, 1, xs.tolist())
        assert_same(ops.map(jnp.negative, items), -xs)
    assert_same(ops.map(jnp.negative, xs, schedule="queue"), -xs)
    with pytest.raises(ValueError, match="within one process"):
        ops.map(jnp.negative, xs, schedule="queue", devices=jax.devices())


if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    updates_and_joins()
    along_split_axes()
    assembly(rank)
    padding_and_maps()
    print("all checks passed")
