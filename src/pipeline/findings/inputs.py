"""Sizes and shardings of a record's arrays, against which a cost is large or small."""

import math
import re

from pipeline.results.records import ArrayInfo, Record

# Relative to a sharded input, so that a small size shows what a big one would suffer. It is a little under half, to
# take in half of an array less a row.
LARGE = 0.45
_TRIFLE_BYTES = 128
_TRIFLE_SHARE = 0.001  # of what a device holds of the inputs


def sharded_inputs(record: Record) -> list[ArrayInfo]:
    return [leaf for leaf in record["inputs"] or [] if leaf["shard_shape"] not in (None, leaf["shape"])]


def longest_sharded_dimension(record: Record) -> int:
    axes = (
        pair for leaf in sharded_inputs(record) for pair in zip(leaf["shape"], leaf["shard_shape"] or [], strict=False)
    )
    return max((length for length, shard in axes if shard != length), default=0)


def name_of(leaf: ArrayInfo) -> str:
    """With the scope that uses it, if its path is only a position, as those of Keras's variables are."""
    is_position = re.search(r"\[\d+\]$", leaf["path"])
    return f"{leaf['path']} in {leaf['scope']}" if is_position and leaf["scope"] else leaf["path"]


def shard_bytes(leaf: ArrayInfo) -> int:
    return leaf["bytes"] * math.prod(leaf["shard_shape"] or leaf["shape"]) // max(1, math.prod(leaf["shape"]))


def held_bytes(record: Record) -> int:
    """What a device holds of the inputs."""
    return sum(map(shard_bytes, record["inputs"] or []))


def compiled_bytes(record: Record) -> int:
    """What a device needs, by the compiler's count."""
    return record["memory"]["per_device_bytes"] or 0


def is_large(count: int, record: Record) -> bool:
    sharded = sharded_inputs(record)
    return bool(sharded) and count >= LARGE * max(leaf["bytes"] for leaf in sharded)


def is_trifle(count: int, record: Record) -> bool:
    return count < max(_TRIFLE_BYTES, _TRIFLE_SHARE * held_bytes(record))


def like_replicated(shape: list[int], record: Record) -> bool:
    """Weights, their gradients and their optimizer state are replicated by design."""
    return any(leaf["shape"] == leaf["shard_shape"] == shape for leaf in record["inputs"] or [])
