"""Bringing arrays to rank 0, and keeping the ranks in step while any of them may fail."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from pipeline.failures import first_line
from pipeline.localize.limits import CannotLocalizeError
from pipeline.runtime.outputs import Array, Output, raw_bytes
from pipeline.runtime.process_group import ProcessGroup

T = TypeVar("T")
Held = list[tuple[int, tuple[Any, ...], Array]]  # each device with its region of the whole array, and its shard


def gathered(output: Output, ranks: ProcessGroup) -> Held:
    """On rank 0. Equal copies cross the network once, and share their memory."""
    own = [(block.bounds, hashlib.sha256(raw_bytes(block.data)).digest()) for block in output.blocks]
    blocks = dict(zip(own, output.blocks, strict=True))
    numbers = [int(block.holder.removeprefix("device ")) if output.sharding else 0 for block in output.blocks]
    keys = list(zip(numbers, own, strict=True))
    by_rank = ranks.all_gather(keys)
    senders = {key: rank for rank, held in reversed(list(enumerate(by_rank))) for _, key in held}
    sent = ranks.gather({key: block.data for key, block in blocks.items() if senders[key] == ranks.rank})
    if not ranks.leads:
        return []
    everywhere = sorted(entry for held in by_rank for entry in held)
    return [(device, (*(slice(*b) for b in key[0]), ...), sent[senders[key]][key]) for device, key in everywhere]


def assembled(held: Held) -> Array:
    """With the first device's copy of what several hold."""
    _, region, first = held[0]
    ends = [max(region[dim].stop for _, region, _ in held) for dim in range(len(region) - 1)]
    if tuple(ends) == first.shape[: len(ends)]:
        return first
    whole = np.empty((*ends, *first.shape[len(ends) :]), first.dtype)
    for _, region, block in reversed(held):
        whole[region] = block
    return whole


def together(ranks: ProcessGroup, work: Callable[[], T]) -> T:
    """Work that does not use the process group. If it raises on any rank, CannotLocalizeError is raised on all."""
    results, failure = [], None
    try:
        with np.errstate(all="ignore"):
            results.append(work())
    except Exception as error:  # the verdict stands, whatever happens to its explanation
        failure = in_words(error)
    if failure := next(filter(None, ranks.all_gather(failure)), None):
        raise CannotLocalizeError(failure)
    return results[0]


def in_words(error: Exception) -> str:
    if isinstance(error, CannotLocalizeError):
        return str(error)
    return f"following it step by step raised {type(error).__name__}: {first_line(error).rstrip('.')}"


def decided(ranks: ProcessGroup, work: Callable[[], T]) -> T:
    """What rank 0 finds by itself, on every rank."""
    found: Any = together(ranks, lambda: work() if ranks.leads else None)
    shared: T = ranks.broadcast(found)
    return shared
