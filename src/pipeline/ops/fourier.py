"""`fftn` and `ifftn`: Fourier transforms along sharded axes, by all-to-alls."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pipeline.ops.spmd import CACHED_PROGRAMS, per_shard, placed, program, with_tiling
from pipeline.ops.tiling import MeshAxes, ShardingLike, Tiling, checked_axis

Lengths = Sequence[int] | None


def fftn(
    a: ArrayLike,
    s: Lengths = None,
    axes: Lengths = None,
    norm: str | None = None,
    *,
    sharding: ShardingLike | None = None,
) -> jax.Array:
    """`jnp.fft.fftn`, with the result sharded as `a` is. Under `jit` or `grad`, pass `sharding`.

    For a sharded axis, the devices share out the lines along it and hand them back: two all-to-alls. Too few lines to
    share out, as in one long signal, take three, and `s` cannot change their length.
    """
    return _transform(*with_tiling(a, sharding, "fftn"), s, axes, _Direction(False, norm))


def ifftn(
    a: ArrayLike,
    s: Lengths = None,
    axes: Lengths = None,
    norm: str | None = None,
    *,
    sharding: ShardingLike | None = None,
) -> jax.Array:
    """`jnp.fft.ifftn`, with the result sharded as `a` is. Under `jit` or `grad`, pass `sharding`."""
    return _transform(*with_tiling(a, sharding, "ifftn"), s, axes, _Direction(True, norm))


@dataclass(frozen=True)
class _Direction:
    inverse: bool
    norm: str | None  # each kind is a product over the axes, so it holds for a transform done in parts

    def along(self, x: jax.Array, lengths: dict[int, int]) -> jax.Array:
        transform = jnp.fft.ifftn if self.inverse else jnp.fft.fftn
        return transform(x, tuple(lengths.values()), tuple(lengths), self.norm)


def _transform(array: Any, tiling: Tiling, s: Lengths, axes: Lengths, direction: _Direction) -> jax.Array:
    if axes is None:
        axes = range(array.ndim) if s is None else range(-len(s), 0)
    axes = [checked_axis(axis, array.ndim) for axis in axes]
    lengths = [array.shape[axis] for axis in axes] if s is None else [operator.index(length) for length in s]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axes={axes} names an axis twice.")
    if len(lengths) != len(axes) or min(lengths, default=1) < 1 or not array.size:
        raise ValueError(f"cannot transform axes {axes} of {array.shape} to lengths {lengths}; each needs 1 or more.")
    wanted = dict(zip(axes, lengths, strict=True))
    tiling.require_even([wanted.get(axis, length) for axis, length in enumerate(array.shape)], "the result")
    result: jax.Array = _transformer(tiling, tuple(wanted.items()), direction)(placed(array, tiling.sharding))
    return result


@functools.lru_cache(CACHED_PROGRAMS)
def _transformer(tiling: Tiling, lengths: tuple[tuple[int, int], ...], direction: _Direction) -> Callable[..., Any]:
    unsharded = {axis: length for axis, length in lengths if tiling.shards(axis) == 1}

    def local(shard: jax.Array) -> jax.Array:
        if unsharded:
            shard = direction.along(shard, unsharded)
        for axis, length in lengths:
            if axis not in unsharded:
                shard = jnp.moveaxis(shard, axis, -1)
                lines = _sharded_lines(shard.reshape(-1, shard.shape[-1]), length, tiling, axis, direction)
                shard = jnp.moveaxis(lines.reshape(*shard.shape[:-1], -1), -1, axis)
        return shard

    return program(per_shard(local, tiling.mesh, (tiling.spec,), tiling.spec), tiling.sharding, tiling.mesh)


def _sharded_lines(lines: jax.Array, length: int, tiling: Tiling, axis: int, direction: _Direction) -> jax.Array:
    """The transforms of rows that are spread over the devices, of which each holds a piece."""
    names, shards = tiling.partitions[axis], tiling.shards(axis)
    count, piece = lines.shape
    if -count % shards <= count / 2:  # else two all-to-alls with padding would send more than three without
        return _dealt_out(lines, length, names, direction)
    if length != piece * shards:
        raise ValueError(
            f"s cannot change the length of axis {axis}, since the other axes are too short to share out among "
            f"{shards} devices; pad it first, as with ops.concatenate."
        )
    # Cooley and Tukey's step: short transforms across the devices, a turn of phase, and a long one on each device.
    across = _dealt_out(lines.reshape(-1, 1), shards, names, direction).reshape(lines.shape)
    real = jnp.finfo(across.dtype).dtype
    turn = (1 if direction.inverse else -1) * 2 * np.pi / length * lax.axis_index(names).astype(real)
    turned = across * jnp.exp(1j * (turn * jnp.arange(piece, dtype=real)))
    return _in_order(direction.along(turned, {1: piece}), names)


def _dealt_out(lines: jax.Array, length: int, names: MeshAxes, direction: _Direction) -> jax.Array:
    """Each device takes some rows in full, transforms them, and gives the pieces back."""
    padded = jnp.pad(lines, [(0, -len(lines) % lax.axis_size(names)), (0, 0)])
    transformed = direction.along(lax.all_to_all(padded, names, 0, 1, tiled=True), {1: length})
    pieces: jax.Array = lax.all_to_all(transformed, names, 1, 0, tiled=True)
    return pieces[: len(lines)]


def _in_order(strided: jax.Array, names: MeshAxes) -> jax.Array:
    """From device d of n holding the frequencies d, d + n, ..., to each holding a run of them."""
    devices, me = lax.axis_size(names), lax.axis_index(names)
    count, piece = strided.shape
    (share, rest), others = divmod(piece, devices), jnp.arange(devices)
    if rest:  # the runs start at different remainders, so some devices send one frequency more
        firsts = others * share - (me - others * rest) // devices
        parcels = jnp.take(strided, firsts[:, None] + jnp.arange(share + 1), axis=1, mode="clip")
    else:
        parcels = strided.reshape(count, devices, share)
    arrived = lax.all_to_all(parcels, names, 1, 1, tiled=True)
    if rest:
        arrived = jnp.take(arrived, (others + me * rest) % devices, axis=1, mode="clip")
    runs: jax.Array = arrived.swapaxes(1, 2).reshape(count, -1)
    return runs[:, :piece]
