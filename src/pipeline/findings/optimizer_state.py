"""Optimizer state that is less sharded than its weights, found by shapes and by what the program multiplies."""

import collections
import functools
import math

from pipeline.findings.inputs import held_bytes, is_trifle, shard_bytes
from pipeline.results.records import ArrayInfo, Record

_WORTH_SHARDING = 0.1  # of what a device holds of the inputs


def replicated_state(record: Record) -> list[tuple[ArrayInfo, ArrayInfo]]:
    """(state, weights) for each such array; none unless together they matter."""
    inputs = [leaf for leaf in record["inputs"] or [] if None not in (leaf.get("multiplied"), leaf["shard_shape"])]
    returned = collections.Counter(tuple(leaf["shape"]) for leaf in record["outputs"] or [])
    by_shape = collections.defaultdict(list)
    for leaf in inputs:
        if returned[tuple(leaf["shape"])] > 1 and "float" in leaf["dtype"]:  # the weights and the state come back
            by_shape[tuple(leaf["shape"])].append(leaf)
    pairs = []
    for alike in by_shape.values():
        weights = [leaf for leaf in alike if leaf["multiplied"]] or [min(alike, key=_shard_elements)]
        for state in (leaf for leaf in alike if not leaf["multiplied"]):
            # State mirrors the tree of the weights, so among weights of one shape its own has the same place.
            own = max(weights, key=functools.partial(_common_ending, state))
            if _shard_elements(own) < _shard_elements(state):
                pairs.append((state, own))
    # Sharded moments beside replicated weights, as in ZeRO's first stage, look the same but for who is multiplied.
    has_weights = any(leaf["multiplied"] for leaf in inputs)
    spare = sum(spare_bytes(*pair) for pair in pairs if pair[1]["multiplied"] or not has_weights)
    return pairs if spare >= _WORTH_SHARDING * held_bytes(record) and not is_trifle(spare, record) else []


def spare_bytes(state: ArrayInfo, weights: ArrayInfo) -> int:
    """What a device would be rid of."""
    return round(shard_bytes(state) * (1 - _shard_elements(weights) / _shard_elements(state)))


def _common_ending(one: ArrayInfo, other: ArrayInfo) -> int:
    pairs = zip(reversed(one["path"]), reversed(other["path"]), strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(other["path"]))


def _shard_elements(leaf: ArrayInfo) -> int:
    return math.prod(leaf["shard_shape"] or leaf["shape"])
