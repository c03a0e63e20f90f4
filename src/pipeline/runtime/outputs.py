"""A call's result as the blocks that this process holds, in the terms of the whole array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pipeline.program.dtypes import DType, is_key

Array = np.ndarray[Any, Any]
Bounds = tuple[tuple[int, int], ...]  # start and stop on each axis


@dataclass(frozen=True)
class Shard:
    holder: str  # "device 3"
    bounds: Bounds
    data: Array


@dataclass(frozen=True)
class Output:
    path: str
    shape: tuple[int, ...]
    dtype: DType
    sharding: jax.sharding.Sharding | None
    blocks: list[Shard]


def to_host(array: Array | jax.Array) -> Array:
    """A PRNG key comes back as its data, on further axes."""
    return np.asarray(jax.random.key_data(array) if is_key(array.dtype) else array)


def bounds_of(index: Sequence[slice], shape: Sequence[int]) -> Bounds:
    """The index of a PRNG key's shard also spans the axes of its data."""
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=False))


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def read_output(path: str, leaf: object, device_numbers: dict[jax.Device, int]) -> Output:
    if not isinstance(leaf, jax.Array):
        data = np.asarray(leaf)
        if data.dtype.kind in "OSUMm":
            raise TypeError(f"{path} is a {type(leaf).__name__}, not an array")
        dtype = jax.dtypes.canonicalize_dtype(data.dtype)  # NumPy widens what JAX without X64 keeps at 32 bits
        whole = tuple((0, length) for length in data.shape)
        return Output(path, data.shape, dtype, None, [Shard("the host", whole, data.astype(dtype, copy=False))])
    # Every shard: np.asarray(leaf) would read one copy of a replicated array, and another can be wrong.
    blocks = [
        Shard(
            f"device {device_numbers.get(shard.device, shard.device.id)}",
            bounds_of(shard.index, leaf.shape),
            to_host(shard.data),
        )
        for shard in leaf.addressable_shards
    ]
    return Output(path, leaf.shape, leaf.dtype, leaf.sharding, blocks)
