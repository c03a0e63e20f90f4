"""Arrays with a shape, a type and a sharding, that take no memory and hold no values.

Every shard aliases a mapping that cannot be read, so its address tells a stand-in, whatever array it is made a part of.
Whatever gets past the checks of `dry_run` crashes on it, and cannot pass it off as data.
"""

import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, dtypes, sharding_impls
from jax._src.array import ArrayImpl
from jax.sharding import Sharding
from jaxlib import _jax

LARGE_BYTES = 16 << 20  # a larger array is always a stand-in
_LEAST_MAPPING_BYTES = 1 << 30
_NO_ACCESS = 0
_ALIGNMENT = 64  # without which XLA would copy
_made = itertools.count()  # each has an address of its own
_donated: set[int] = set()  # addresses
_mappings: list[tuple[range, mmap.mmap]] = []  # with their addresses, the largest last


def stand_in(aval: core.ShapedArray, sharding: Sharding, *, committed: bool = True) -> jax.Array:
    """For PRNG keys, of their data."""
    if dtypes.issubdtype(aval.dtype, dtypes.extended):
        aval, sharding = core.physical_aval(aval), sharding_impls.physical_sharding(aval, sharding)
    shape, devices = sharding.shard_shape(aval.shape), list(sharding._addressable_device_assignment)
    # XLA would pack a type such as int4 into memory of its own.
    is_packed = dtypes.itemsize_bits(aval.dtype) < 8 and aval.dtype != bool
    dtype = np.dtype(np.uint8 if is_packed else aval.dtype)
    offset = next(_made) * _ALIGNMENT
    shard = np.ndarray(shape, dtype, _mapping(offset + math.prod(shape) * dtype.itemsize), offset)
    shards = [shard] * len(devices)
    array: jax.Array = _jax.batched_device_put(aval, sharding, shards, devices, committed, enable_x64=True)
    return array


def is_stand_in(value: object) -> bool:
    """Or has one among its shards."""
    array: Any = getattr(value, "_refs", value)
    array = getattr(array, "_buf", array)  # what a `jax.Ref` holds
    array = getattr(array, "_base_array", array)  # the data of PRNG keys
    if not (_mappings and isinstance(array, ArrayImpl)) or array.is_deleted():
        return False
    pointers = (shard.unsafe_buffer_pointer() for shard in array._arrays)
    return any(pointer in addresses for pointer in pointers for addresses, _ in _mappings)


def any_stand_in(values: Sequence[object]) -> bool:
    return any(map(is_stand_in, values))


def note_donated(value: object) -> None:
    if isinstance(value, ArrayImpl) and is_stand_in(value):
        _donated.update(shard.unsafe_buffer_pointer() for shard in value._arrays)


def bytes_on(device: jax.Device) -> int:
    """What the stand-ins that are alive would take of its memory."""
    held = {}
    for array in jax.live_arrays():
        if device in array.sharding.device_set and array.sharding.memory_kind == "device" and is_stand_in(array):
            shard = next(shard for shard in array._arrays if shard.device == device)
            held[shard.unsafe_buffer_pointer()] = shard.size * dtypes.itemsize_bits(array.dtype) // 8
    return sum(size for address, size in held.items() if address not in _donated)


def _mapping(size: int) -> mmap.mmap:
    if not _mappings or len(_mappings[-1][0]) < size:
        length = max(_LEAST_MAPPING_BYTES, 1 << size.bit_length())
        mapping = mmap.mmap(-1, length, mmap.MAP_PRIVATE, _NO_ACCESS)
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        _mappings.append((range(start, start + length), mapping))
    return _mappings[-1][1]
