"""`assemble`: one global array from per-device pieces, on the same buffers."""

import functools
import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.ops.spmd import CACHED_PROGRAMS, program
from pipeline.ops.tiling import ShardingLike, Tiling, as_named, checked_axis, is_eager, line_of, sharded_over

_UNUSED, _REFUSED = -1, -2  # what a device reports in place of its piece's position


def assemble(pieces: Iterable[jax.Array], *, axis: int = 0, sharding: ShardingLike | None = None) -> jax.Array:
    """Pieces of one shape, each on a device of its own, joined along `axis` in the order given. Nothing is copied.

    Every process passes its own pieces, which follow those of the processes before it. With `sharding`, the pieces
    are its shards: one for each of its devices in this process, in row-major order, replicas included. Replicas must
    be equal; they are not compared, since that would read them. Without `sharding`, the mesh is the pieces' devices in
    order: the one in context if it is that, else a new one with the axis "x".
    """
    if not is_eager():
        raise TypeError("ops.assemble joins buffers, so call it outside jit and grad; inside, use ops.concatenate.")
    pieces = list(pieces)
    named = None if sharding is None else as_named(sharding)
    everyone = jax.devices() if named is None else sorted(named.device_set, key=operator.attrgetter("id"))
    shared = len({device.process_index for device in everyone}) > 1
    try:
        devices = _devices_of(pieces)
        axis = checked_axis(axis, pieces[0].ndim)
        if named is not None:
            _check_fit(Tiling.of(named, pieces[0].ndim), devices, axis)
    except (TypeError, ValueError):
        if shared:
            _exchange(everyone, lambda device: (_REFUSED, 0))  # or the other processes would wait for ever
        raise

    if shared:
        devices = _agree(everyone, devices, f"shape {pieces[0].shape}, type {pieces[0].dtype} and axis {axis}")
    tiling = Tiling.of(sharded_over(line_of(devices), axis) if named is None else named, pieces[0].ndim)
    shape = tuple(length * tiling.shards(other) for other, length in enumerate(pieces[0].shape))
    return jax.make_array_from_single_device_arrays(shape, tiling.sharding, pieces)


def _devices_of(pieces: Sequence[Any]) -> list[jax.Device]:
    if not pieces:
        raise ValueError("ops.assemble needs at least one piece from every process.")
    holders: dict[jax.Device, int] = {}
    for number, piece in enumerate(pieces):
        if not isinstance(piece, jax.Array):
            raise TypeError(f"piece {number} is a {type(piece).__name__}; place it with jax.device_put(piece, device).")
        device, *others = piece.sharding.device_set
        if others:
            raise ValueError(
                f"piece {number} is on {len(others) + 1} devices; pass one-device arrays, or use ops.concatenate."
            )
        if piece.shape != pieces[0].shape:
            raise ValueError(
                f"piece {number} has shape {piece.shape} but piece 0 has {pieces[0].shape}; pad them to one shape."
            )
        if piece.dtype != pieces[0].dtype:
            raise ValueError(
                f"piece {number} has dtype {piece.dtype} but piece 0 has {pieces[0].dtype}; convert it with astype."
            )
        if device in holders:
            raise ValueError(
                f"pieces {holders[device]} and {number} are both on {device}; give each device one piece, "
                "by joining them with jnp.concatenate or moving one with jax.device_put."
            )
        holders[device] = number
    return list(holders)


def _check_fit(tiling: Tiling, devices: list[jax.Device], axis: int) -> None:
    """The pieces must already be where the sharding wants them."""
    shards = tuple(tiling.shards(other) for other in range(len(tiling.partitions)))
    indices = tiling.sharding.addressable_devices_indices_map(shards)
    shard_of = {device: tuple(part.start or 0 for part in index or ()) for device, index in indices.items()}
    in_order = sorted(shard_of, key=shard_of.__getitem__)
    if set(devices) != set(shard_of):
        raise ValueError(f"the sharding needs one piece on each of {in_order}, but the pieces are on {devices}.")

    sharded_axes = sum(count > 1 for count in shards)
    if not tiling.partitions[axis] and len(tiling.sharding.device_set) > 1 and (axis or not any(tiling.partitions)):
        raise ValueError(f"{tiling.spec} does not shard axis {axis}, along which the pieces are joined; shard it.")
    given = list(dict.fromkeys(shard_of[device] for device in devices))
    tiles_in_mesh_order = sharded_axes > 1 and devices == list(shard_of)
    if given != sorted(given) and not tiles_in_mesh_order:
        raise ValueError(
            f"the pieces are on {devices}, but the sharding orders its shards as {in_order}; "
            "pass them in that order, build the mesh in theirs, or leave sharding= out."
        )


def _agree(everyone: list[jax.Device], mine: list[jax.Device], description: str) -> list[jax.Device]:
    """The devices of every process's pieces, in order, once it is known that all pieces are alike."""
    digest = zlib.crc32(description.encode()) >> 1
    reports = _exchange(everyone, lambda device: (mine.index(device) if device in mine else _UNUSED, digest))
    for device, (position, _) in reports.items():
        if position == _REFUSED:
            raise ValueError(f"ops.assemble refused the pieces of process {device.process_index}; see its error.")
    for device, (_, theirs) in reports.items():
        if theirs != digest:
            raise ValueError(
                f"the pieces of process {device.process_index} differ from those here, which have {description}; "
                "pad and convert them to one shape and type."
            )
    used = [device for device in everyone if reports[device][0] != _UNUSED]
    return sorted(used, key=lambda device: (device.process_index, reports[device][0]))


def _exchange(
    everyone: list[jax.Device], report: Callable[[jax.Device], tuple[int, int]]
) -> dict[jax.Device, list[int]]:
    """Two integers from every device, in every process."""
    mesh = Mesh(np.array(everyone), ("x",))
    rows = [jax.device_put(np.array([report(device)], np.int32), device) for device in mesh.local_devices]
    table = jax.make_array_from_single_device_arrays((mesh.size, 2), sharded_over(mesh), rows)
    return dict(zip(everyone, np.asarray(_replicator(mesh)(table)).tolist(), strict=True))


@functools.lru_cache(CACHED_PROGRAMS)
def _replicator(mesh: Mesh) -> Callable[..., Any]:
    return program(lambda table: table, NamedSharding(mesh, PartitionSpec()), mesh)
