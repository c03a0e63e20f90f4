"""`concatenate`: join sharded arrays along their sharded axis, sending each element at most once."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from pipeline.ops.indexing import index_dtype
from pipeline.ops.routing import Move, schedule
from pipeline.ops.spmd import CACHED_PROGRAMS, as_array, per_shard, placed, program, retyped
from pipeline.ops.tiling import (
    ShardingLike,
    Tiling,
    checked_axis,
    is_traced,
    known_sharding,
    spec_of,
    unknown_sharding,
)


def concatenate(arrays: Iterable[ArrayLike], *, axis: int = 0, sharding: ShardingLike | None = None) -> jax.Array:
    """`jnp.concatenate` for arrays that are sharded alike, as the result is. Under `jit` or `grad`, pass `sharding`.

    Two arrays of equal length take two permutes. Unequal lengths take about one a device, which lengthens compilation
    on large meshes.
    """
    parts = [as_array(array) for array in arrays]
    if not parts:
        raise ValueError("ops.concatenate needs at least one array.")
    axis = checked_axis(axis, parts[0].ndim)
    shapes = [part.shape for part in parts]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"arrays of shapes {shapes} cannot be joined: they may differ only along axis {axis}.")

    tiling = _common_tiling(parts) if sharding is None else Tiling.of(sharding, parts[0].ndim)
    tiling.require_even(_joined_shape(parts, axis), "the result")
    parts = [part if part.shape[axis] % tiling.shards(axis) else placed(part, tiling.sharding) for part in parts]
    result: jax.Array = _joiner(tiling, axis)(parts)
    return result


def _joined_shape(parts: Sequence[jax.Array], axis: int) -> tuple[int, ...]:
    shape = parts[0].shape
    return (*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :])


def _common_tiling(parts: Sequence[jax.Array]) -> Tiling:
    tilings = []
    for part in parts:
        sharding = known_sharding(part)
        if sharding is not None:
            tilings.append(Tiling.of(sharding, part.ndim))
        elif is_traced(part):
            raise unknown_sharding("concatenate", part)
    if not tilings:
        raise unknown_sharding("concatenate", parts[0])
    sharded = [tiling for tiling in tilings if any(tiling.partitions)]
    if len({(tiling.mesh.abstract_mesh, tiling.partitions) for tiling in sharded}) > 1:
        specs = ", ".join(f"{tiling.spec} on {dict(tiling.mesh.shape)}" for tiling in sharded)
        raise ValueError(f"the arrays are sharded differently ({specs}); pass sharding= to choose the result's.")
    return max(sharded or tilings, key=lambda tiling: tiling.mesh.size)


@functools.lru_cache(CACHED_PROGRAMS)
def _joiner(tiling: Tiling, axis: int) -> Callable[..., Any]:
    shards = tiling.shards(axis)

    def join(parts: list[jax.Array]) -> Any:
        dtype, shape = jnp.result_type(*parts), _joined_shape(parts, axis)
        if 0 in shape:
            return retyped(jnp.zeros(shape, dtype), tiling.sharding)
        parts = [part.astype(dtype) for part in parts if part.shape[axis]]
        local: Callable[..., jax.Array] = functools.partial(jnp.concatenate, axis=axis)
        if shards > 1:
            parts, runs = _even_sources(parts, tiling, axis)
            local = functools.partial(_exchange, rounds=schedule(runs, shards), tiling=tiling, axis=axis)
        return per_shard(local, tiling.mesh, (tiling.spec,), tiling.spec)(parts)

    return program(join, tiling.sharding, tiling.mesh)


def _even_sources(parts: list[jax.Array], tiling: Tiling, axis: int) -> tuple[list[jax.Array], list[tuple[int, int]]]:
    """Arrays that shard evenly, and the result as runs of them. Those that do not are even when taken together."""
    unsharded = NamedSharding(tiling.mesh, spec_of([*tiling.partitions[:axis], (), *tiling.partitions[axis + 1 :]]))
    pooled_source = sum(part.shape[axis] % tiling.shards(axis) == 0 for part in parts)
    sources: list[jax.Array] = []
    uneven, runs = [], []
    for part in parts:
        if part.shape[axis] % tiling.shards(axis):
            runs.append((pooled_source, part.shape[axis]))
            uneven.append(retyped(part, unsharded))
        else:
            runs.append((len(sources), part.shape[axis]))
            sources.append(part)
    if uneven:
        pool = functools.partial(jnp.concatenate, axis=axis)
        sources.append(per_shard(pool, tiling.mesh, (unsharded.spec,), unsharded.spec)(uneven))
    return sources, runs


def _exchange(sources: list[jax.Array], *, rounds: list[list[Move]], tiling: Tiling, axis: int) -> jax.Array:
    shape = _joined_shape(sources, axis)
    shard = tiling.shard_index(axis)

    def mine(table: list[int]) -> jax.Array:
        return jnp.asarray(table, index_dtype(shape[axis]))[shard]

    result = jnp.zeros(shape, sources[0].dtype)
    for moves in rounds:
        read_at = mine([move.read_at for move in moves])
        used = sorted({move.source for move in moves})
        offers = [lax.dynamic_slice_in_dim(sources[source], read_at, moves[0].count, axis) for source in used]
        rows = lax.select_n(mine([used.index(move.source) for move in moves]), *offers)
        if any(move.sender != move.receiver for move in moves):
            rows = tiling.permute(rows, axis, [(move.sender, move.receiver) for move in moves])
        arrivals = sorted(moves, key=lambda move: move.receiver)
        result = lax.dynamic_update_slice_in_dim(result, rows, mine([arrival.write_at for arrival in arrivals]), axis)
    return result
