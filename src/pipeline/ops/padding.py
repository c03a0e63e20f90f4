"""Padding an array until it shards evenly, and taking the padding off again."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pipeline.ops.spmd import CACHED_PROGRAMS, constrained, lives_on, per_shard, program, retyped
from pipeline.ops.tiling import AnyMesh, Tiling, context_mesh, is_eager, is_traced, line_of, spec_of

Fill = Literal["constant", "edge"]  # np.pad's names for zeros and for the last element repeated


def default_mesh(arrays: list[Any]) -> AnyMesh:
    """The mesh in context, else the one that traced arrays are on, else all devices."""
    traced = [jax.typeof(array).sharding.mesh for array in arrays if is_traced(array)]
    known = [mesh for mesh in (context_mesh(), *traced) if mesh is not None and not mesh.empty]
    return known[0] if known else line_of(jax.devices())


def padded_shape(shape: tuple[int, ...], tiling: Tiling) -> tuple[int, ...]:
    return tuple(length + -length % tiling.shards(axis) for axis, length in enumerate(shape))


def pad(x: Any, tiling: Tiling, fill: Fill) -> jax.Array:
    """`x`, padded at the end of each axis and sharded. From elsewhere than the mesh it travels shard by shard."""
    eager = is_eager() and isinstance(tiling.mesh, Mesh)
    if eager and isinstance(x, jax.Array) and not lives_on(tiling.mesh, x):
        if padded_shape(x.shape, tiling) == x.shape and tiling.sharding.is_fully_addressable:
            moved: jax.Array = jax.device_put(x, tiling.sharding)
            return moved
        if x.is_fully_addressable:
            x = np.asarray(x)
    if eager and isinstance(x, np.ndarray):
        return _from_host(x, tiling, fill)
    padded: jax.Array = _padder(tiling, fill)(x)
    return padded


def unpad(x: jax.Array, shape: tuple[int, ...], tiling: Tiling) -> jax.Array:
    """The leading `shape` of `x`. JAX cannot shard an axis unevenly, so one that was padded comes back replicated."""
    return x if x.shape == shape else _trimmer(shape, tiling)(x)


def even_part(shape: tuple[int, ...], tiling: Tiling) -> NamedSharding:
    """The tiling without the mesh axes that do not divide this shape."""
    partitions = [() if length % tiling.shards(axis) else tiling.partitions[axis] for axis, length in enumerate(shape)]
    return NamedSharding(tiling.mesh, spec_of(partitions))


def _from_host(x: np.ndarray[Any, Any], tiling: Tiling, fill: Fill) -> jax.Array:
    shape = padded_shape(x.shape, tiling)

    def shard(index: Any) -> np.ndarray[Any, Any]:
        wanted = [range(length)[part] for part, length in zip(index, shape, strict=True)]
        # A shard of nothing but padding still needs an edge to repeat.
        overlap = int(fill == "edge")
        real = x[tuple(slice(min(r.start, n - overlap), r.stop) for r, n in zip(wanted, x.shape, strict=True))]
        missing = [(0, len(r) - n) for r, n in zip(wanted, real.shape, strict=True)]
        return np.pad(real, missing, fill) if any(after for _, after in missing) else np.asarray(real)

    return jax.make_array_from_callback(shape, tiling.sharding, shard)


@functools.lru_cache(CACHED_PROGRAMS)
def _padder(tiling: Tiling, fill: Fill) -> Callable[..., Any]:
    def pad_traced(x: jax.Array) -> Any:
        missing = [(0, padded - n) for padded, n in zip(padded_shape(x.shape, tiling), x.shape, strict=True)]
        if not any(after for _, after in missing):
            return constrained(x, tiling.sharding)
        given = even_part(x.shape, tiling)
        if fill == "constant":
            return constrained(jnp.pad(retyped(x, given), missing), tiling.sharding)
        # By hand, since XLA's partitioner can abort on the gradient of an edge pad.
        return per_shard(functools.partial(own_shard, shape=x.shape), tiling.mesh, (given.spec,), tiling.spec)(x)

    def own_shard(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        for axis, padded in enumerate(padded_shape(shape, tiling)):
            if padded > shape[axis]:
                size = padded // tiling.shards(axis)
                x = jnp.take(x, tiling.shard_index(axis) * size + jnp.arange(size), axis, mode="clip")
        return x

    return program(pad_traced, tiling.sharding, tiling.mesh)


@functools.lru_cache(CACHED_PROGRAMS)
def _trimmer(shape: tuple[int, ...], tiling: Tiling) -> Callable[..., jax.Array]:
    sharding = even_part(shape, tiling)
    return program(lambda x: constrained(x, sharding)[tuple(slice(n) for n in shape)], sharding, tiling.mesh)
