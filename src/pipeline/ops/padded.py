"""`shard`: an array of any length on any number of devices."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from pipeline.ops.indexing import index_dtype
from pipeline.ops.padding import default_mesh, pad, padded_shape, unpad
from pipeline.ops.reductions import Reduction, reducer
from pipeline.ops.spmd import CACHED_PROGRAMS, as_array, constrained, program
from pipeline.ops.tiling import ShardingLike, Tiling, checked_axis, sharded_over

Dimensions = int | Sequence[int] | None


def shard(x: ArrayLike, sharding: ShardingLike | None = None) -> "Padded":
    """`x`, padded with zeros until it shards evenly. By default its leading axis is sharded over all devices."""
    array = as_array(x)
    if sharding is None:
        if not array.ndim:
            raise ValueError("a scalar has no axis to shard; pass an array of rank 1 or more.")
        sharding = sharded_over(default_mesh([array]))
    tiling = Tiling.of(sharding, array.ndim)
    return Padded(pad(array, tiling, "constant"), _masker(array.shape, tiling)(), array.shape, tiling.sharding)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Padded:
    """A pytree of padded data and its mask. The methods give what `jnp` gives for the array without padding.

    `mask` has length 1 along unsharded axes, so that it broadcasts against `data`. To compute on the data, use
    `dataclasses.replace(padded, data=...)`.
    """

    data: jax.Array
    mask: jax.Array  # True where `data` is real; of length 1 along unsharded axes, so that it broadcasts
    shape: tuple[int, ...] = field(metadata={"static": True})  # without padding
    sharding: NamedSharding = field(metadata={"static": True})

    def sum(self, axis: Dimensions = None, *, keepdims: bool = False) -> jax.Array:
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Dimensions = None, *, keepdims: bool = False) -> jax.Array:
        return self._reduce("mean", axis, keepdims)

    def min(self, axis: Dimensions = None, *, keepdims: bool = False) -> jax.Array:
        return self._reduce("min", axis, keepdims)

    def max(self, axis: Dimensions = None, *, keepdims: bool = False) -> jax.Array:
        return self._reduce("max", axis, keepdims)

    def unpad(self) -> jax.Array:
        """The array without padding. An axis that does not shard evenly is gathered onto every device."""
        return unpad(self.data, *self._extent())

    def _reduce(self, kind: Reduction, axis: Dimensions, keepdims: bool) -> jax.Array:
        shape, tiling = self._extent()
        given = range(len(shape)) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        axes = tuple(sorted(checked_axis(one, len(shape)) for one in given))
        if len(set(axes)) < len(axes):
            raise ValueError(f"axis={axis} names an axis twice.")
        return reducer(kind, shape, tiling, axes, keepdims)(self.data)

    def _extent(self) -> tuple[tuple[int, ...], Tiling]:
        """The real shape and the tiling of `data`, whose unsharded axes may have changed since `shard`."""
        before = Tiling.of(self.sharding, len(self.shape))
        lengths = {axis: n for axis, n in enumerate(padded_shape(self.shape, before)) if before.partitions[axis]}
        if any(self.data.shape[axis : axis + 1] != (length,) for axis, length in lengths.items()):
            raise ValueError(
                f"data of shape {self.data.shape} no longer matches the sharded axes of {self.shape} padded; "
                "keep those axes as they are, and inside shard_map use the mask."
            )
        shape = tuple(self.shape[axis] if axis in lengths else n for axis, n in enumerate(self.data.shape))
        return shape, Tiling.of(self.sharding, len(shape))


@functools.lru_cache(CACHED_PROGRAMS)
def _masker(shape: tuple[int, ...], tiling: Tiling) -> Callable[..., Any]:
    full = [n if names else 1 for n, names in zip(padded_shape(shape, tiling), tiling.partitions, strict=True)]

    def mask() -> Any:
        real = jnp.ones(full, bool)
        for axis, length in enumerate(shape):
            if tiling.partitions[axis]:
                real &= jax.lax.broadcasted_iota(index_dtype(length), full, axis) < length
        return constrained(real, tiling.sharding)

    return program(mask, tiling.sharding, tiling.mesh)
