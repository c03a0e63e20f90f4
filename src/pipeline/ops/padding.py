"""Padding an array until it splits evenly, and taking the padding off again."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pipeline.ops.layout import AnyMesh, Layout, context_mesh, is_eager, is_traced, line_of, spec_of
from pipeline.ops.spmd import CACHED_PROGRAMS, constrained, lives_on, per_block, program, retyped

Fill = Literal["constant", "edge"]  # np.pad's names for zeros and for the last element repeated


def default_mesh(arrays: list[Any]) -> AnyMesh:
    """The mesh in context, else the one that traced arrays are on, else all devices."""
    traced = [jax.typeof(array).sharding.mesh for array in arrays if is_traced(array)]
    known = [mesh for mesh in (context_mesh(), *traced) if mesh is not None and not mesh.empty]
    return known[0] if known else line_of(jax.devices())


def padded_shape(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    return tuple(length + -length % layout.blocks(axis) for axis, length in enumerate(shape))


def pad(x: Any, layout: Layout, fill: Fill) -> jax.Array:
    """`x`, padded at the end of each axis and split. From elsewhere than the mesh it travels block by block."""
    eager = is_eager() and isinstance(layout.mesh, Mesh)
    if eager and isinstance(x, jax.Array) and not lives_on(layout.mesh, x):
        if padded_shape(x.shape, layout) == x.shape and layout.sharding.is_fully_addressable:
            moved: jax.Array = jax.device_put(x, layout.sharding)
            return moved
        if x.is_fully_addressable:
            x = np.asarray(x)
    if eager and isinstance(x, np.ndarray):
        return _from_host(x, layout, fill)
    padded: jax.Array = _padder(layout, fill)(x)
    return padded


def unpad(x: jax.Array, shape: tuple[int, ...], layout: Layout) -> jax.Array:
    """The leading `shape` of `x`. JAX cannot split an axis unevenly, so one that was padded comes back replicated."""
    return x if x.shape == shape else _trimmer(shape, layout)(x)


def even_part(shape: tuple[int, ...], layout: Layout) -> NamedSharding:
    """The layout without the splits that do not divide this shape."""
    splits = [() if length % layout.blocks(axis) else layout.splits[axis] for axis, length in enumerate(shape)]
    return NamedSharding(layout.mesh, spec_of(splits))


def _from_host(x: np.ndarray[Any, Any], layout: Layout, fill: Fill) -> jax.Array:
    shape = padded_shape(x.shape, layout)

    def block(index: Any) -> np.ndarray[Any, Any]:
        wanted = [range(length)[part] for part, length in zip(index, shape, strict=True)]
        # A block of nothing but padding still needs an edge to repeat.
        overlap = int(fill == "edge")
        real = x[tuple(slice(min(r.start, n - overlap), r.stop) for r, n in zip(wanted, x.shape, strict=True))]
        missing = [(0, len(r) - n) for r, n in zip(wanted, real.shape, strict=True)]
        return np.pad(real, missing, fill) if any(after for _, after in missing) else np.asarray(real)

    return jax.make_array_from_callback(shape, layout.sharding, block)


@functools.lru_cache(CACHED_PROGRAMS)
def _padder(layout: Layout, fill: Fill) -> Callable[..., Any]:
    def pad_traced(x: jax.Array) -> Any:
        missing = [(0, padded - n) for padded, n in zip(padded_shape(x.shape, layout), x.shape, strict=True)]
        if not any(after for _, after in missing):
            return constrained(x, layout.sharding)
        given = even_part(x.shape, layout)
        if fill == "constant":
            return constrained(jnp.pad(retyped(x, given), missing), layout.sharding)
        # By hand, since XLA's partitioner can abort on the gradient of an edge pad.
        return per_block(functools.partial(own_block, shape=x.shape), layout.mesh, (given.spec,), layout.spec)(x)

    def own_block(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        for axis, padded in enumerate(padded_shape(shape, layout)):
            if padded > shape[axis]:
                size = padded // layout.blocks(axis)
                x = jnp.take(x, layout.block_index(axis) * size + jnp.arange(size), axis, mode="clip")
        return x

    return program(pad_traced, layout.sharding, layout.mesh)


@functools.lru_cache(CACHED_PROGRAMS)
def _trimmer(shape: tuple[int, ...], layout: Layout) -> Callable[..., jax.Array]:
    sharding = even_part(shape, layout)
    return program(lambda x: constrained(x, sharding)[tuple(slice(n) for n in shape)], sharding, layout.mesh)
