"""`halo` and `stencil`: each shard is padded with the edges of its neighbours."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pipeline.ops.spmd import CACHED_PROGRAMS, as_array, per_shard, placed, program, with_tiling
from pipeline.ops.tiling import ShardingLike, Tiling, is_eager, spec_of

Width = int | Sequence[int] | Sequence[Sequence[int]]
_MODES = ("constant", "wrap", "edge", "reflect", "symmetric")


def halo(
    x: ArrayLike,
    width: Width,
    mode: str | Sequence[str] = "constant",
    *,
    constant_values: complex = 0,
    sharding: ShardingLike | None = None,
) -> jax.Array:
    """`x` with every shard padded by `width` elements of its neighbours, corners included.

    `width` and `mode` are as in `jnp.pad`, which says what lies beyond the array's ends; each axis may have its own
    mode. The result is sharded as `x` is, so a `shard_map` gets the padded shards. Under `jit` or `grad`, pass
    `sharding`.
    """
    array, tiling = with_tiling(x, sharding, "halo")
    padding = _Padding.of(array.shape, width, mode, constant_values)
    result: jax.Array = _exchanger(tiling, padding)(placed(array, tiling.sharding))
    return result


def stencil(
    fn: Callable[..., Any],
    x: Any,
    *others: Any,
    width: Width,
    mode: str | Sequence[str] = "constant",
    constant_values: complex = 0,
    sharding: ShardingLike | None = None,
) -> Any:
    """`fn(jnp.pad(x, width, mode), *others)`, run on each shard, so that only the halo is sent.

    - `fn` must treat every position alike, and give back arrays of the rank of `x`, without the padding.
    - `x` may be a pytree of arrays that are sharded alike. `width`, `mode` and `sharding` are as in `halo`.
    - `others`, such as coefficients, broadcast against `x` and get no halo. `fn` gets this shard's part of each.
    """
    leaves = jax.tree.leaves(x)
    if not leaves:
        raise ValueError("ops.stencil needs an array to pad, and x holds none.")
    first, tiling = with_tiling(leaves[0], sharding, "stencil")
    others = jax.tree.map(_number_or_array, others)
    for leaf in map(as_array, leaves):
        if leaf.ndim != first.ndim or not _spans_shards(leaf.shape, first.shape, tiling):
            raise ValueError(f"the arrays of x must be sharded alike, but have shapes {first.shape} and {leaf.shape}.")
    for shape in map(np.shape, jax.tree.leaves(others)):
        aligned = (1,) * (first.ndim - len(shape)) + shape
        spread = [whole if length == 1 else length for length, whole in zip(aligned, first.shape, strict=False)]
        if len(shape) > first.ndim or not _spans_shards(spread, first.shape, tiling):
            raise ValueError(f"an array of shape {shape} does not broadcast against x, of shape {first.shape}.")
    padding = _Padding.of(first.shape, width, mode, constant_values)
    # A traced function may close over tracers, which no cache may keep.
    run = (_applier if is_eager() else _applier.__wrapped__)(fn, tiling, padding)
    return run(jax.tree.map(lambda leaf: placed(as_array(leaf), tiling.sharding), x), others)


@dataclass(frozen=True)
class _Padding:
    widths: tuple[tuple[int, int], ...]
    modes: tuple[str, ...]
    value: complex

    @classmethod
    def of(cls, shape: Sequence[int], width: Width, mode: str | Sequence[str], value: complex) -> "_Padding":
        widths, modes = np.asarray(width), (mode,) * len(shape) if isinstance(mode, str) else tuple(mode)
        fits = widths.shape in ((), (1,), (2,), (1, 2), (len(shape), 1), (len(shape), 2))
        if not fits or widths.dtype.kind not in "iu" or (widths < 0).any():
            raise ValueError(
                f"width={width!r} must be as in jnp.pad: a whole number from 0 up, a pair (before, after), "
                f"or a pair for each of {len(shape)} axes."
            )
        if len(modes) != len(shape) or not set(modes) <= set(_MODES):
            raise ValueError(f"mode={mode!r} must be one of {', '.join(_MODES)}, or one of those for each axis.")
        if 0 in shape:
            raise ValueError(f"an array of shape {tuple(shape)} has no edges to exchange.")
        if isinstance(value, jax.core.Tracer) or np.ndim(value):
            raise ValueError("constant_values must be one number, known while tracing.")
        pairs = np.broadcast_to(widths, (len(shape), 2)).tolist()
        return cls(tuple((before, after) for before, after in pairs), modes, np.asarray(value).item())

    def around(self, shard: jax.Array, tiling: Tiling) -> jax.Array:
        """Axis after axis, so that a corner travels with the edge of the later one. Unsharded axes come last."""
        for axis in sorted(range(shard.ndim), key=lambda axis: tiling.shards(axis) == 1):
            if any(self.widths[axis]):
                shard = self._along(shard, tiling, axis)
        return shard

    def _along(self, shard: jax.Array, tiling: Tiling, axis: int) -> jax.Array:
        (before, after), mode, length = self.widths[axis], self.modes[axis], shard.shape[axis]
        if tiling.shards(axis) == 1:
            widths = [(before, after) if other == axis else (0, 0) for other in range(shard.ndim)]
            return jnp.pad(shard, widths, mode, **({"constant_values": self.value} if mode == "constant" else {}))
        # A mirror that is wider than the shard shows the neighbours on the other side.
        is_mirror = mode in ("reflect", "symmetric")
        back, ahead = (max(own, is_mirror * (other + 1 - length)) for own, other in ((before, after), (after, before)))
        behind, beyond = (_edges(shard, tiling, axis, reach, mode == "wrap") for reach in (-back, ahead))
        window = jnp.concatenate([*behind[::-1], shard, *beyond], axis)
        if mode == "wrap" or (mode == "constant" and self.value == 0):
            return window
        starts = length * np.arange(tiling.shards(axis))[:, None]
        ends = []
        for steps in (np.arange(-before, 0), np.arange(length, length + after)):
            wanted, total = starts + steps, length * len(starts)
            if mode == "constant":
                is_inside = jnp.asarray((wanted >= 0) & (wanted < total))[tiling.shard_index(axis)]
                is_inside = is_inside.reshape(-1, *[1] * (shard.ndim - axis - 1))
                ends.append(jnp.where(is_inside, window.take(steps + back, axis), jnp.array(self.value, shard.dtype)))
            else:
                sources = np.pad(np.arange(total), (before, after), mode)[wanted + before]  # type: ignore[call-overload]
                ends.append(window.take(jnp.asarray(sources - starts + back)[tiling.shard_index(axis)], axis))
        return jnp.concatenate([ends[0], shard, ends[1]], axis)


def _edges(shard: jax.Array, tiling: Tiling, axis: int, reach: int, wraps: bool) -> list[jax.Array]:
    """The `reach` elements after the shard, or before it if negative: a piece from each neighbour, nearest first."""
    length, count, pieces = shard.shape[axis], tiling.shards(axis), []
    for hops, start in enumerate(range(0, abs(reach), length), 1):
        wide = min(length, abs(reach) - start)
        piece = lax.slice_in_dim(shard, *((0, wide) if reach > 0 else (length - wide, length)), axis=axis)
        sources = np.arange(count) + (hops if reach > 0 else -hops)
        pairs = [(source % count, to) for to, source in enumerate(sources.tolist()) if wraps or 0 <= source < count]
        pieces.append(tiling.permute(piece, axis, pairs) if pairs else jnp.zeros_like(piece))
    return pieces


@functools.lru_cache(CACHED_PROGRAMS)
def _exchanger(tiling: Tiling, padding: _Padding) -> Callable[..., Any]:
    exchange = per_shard(lambda shard: padding.around(shard, tiling), tiling.mesh, (tiling.spec,), tiling.spec)
    return program(exchange, tiling.sharding, tiling.mesh)


@functools.lru_cache(CACHED_PROGRAMS)
def _applier(fn: Callable[..., Any], tiling: Tiling, padding: _Padding) -> Callable[..., Any]:
    def local(shards: Any, others: Any) -> Any:
        shape = jax.tree.leaves(shards)[0].shape
        results = fn(jax.tree.map(lambda shard: padding.around(shard, tiling), shards), *others)
        for given in map(np.shape, jax.tree.leaves(results)):
            if len(given) != len(shape) or not _spans_shards(given, shape, tiling):
                raise ValueError(
                    f"fn must take the padding off again, but gave shape {given} for a shard of shape {shape} "
                    f"that was padded by {padding.widths}."
                )
        return results

    def spec(other: jax.Array) -> jax.P:
        partitions = tiling.partitions[len(tiling.partitions) - other.ndim :]
        return spec_of([names if length > 1 else () for names, length in zip(partitions, other.shape, strict=True)])

    def applied(x: Any, others: Any) -> Any:
        return per_shard(local, tiling.mesh, (tiling.spec, jax.tree.map(spec, others)), tiling.spec)(x, others)

    return program(applied, None, tiling.mesh)


def _spans_shards(shape: Sequence[int], like: Sequence[int], tiling: Tiling) -> bool:
    return all(shape[axis] == like[axis] for axis in range(len(like)) if tiling.shards(axis) > 1)


def _number_or_array(value: Any) -> Any:
    """Python's numbers stay weakly typed."""
    return value if type(value) in (bool, int, float, complex) else as_array(value)
