"""The way to the fewest devices that fit: part of one node, or whole nodes."""

import math
from collections.abc import Callable
from fractions import Fraction

from pipeline.analysis.seeking.brackets import Bracket, dimensions, need, same_arrays

MOST_DEVICES = 2048
_MOST_PLANS = 6
_MOST_IN_VAIN = 3  # plans, if the part that does not shrink is already too large
_FURTHEST = 64  # times the largest count planned


def next_count(bracket: Bracket, is_allowed: Callable[[int], bool], gpus_per_node: int) -> int | None:
    planned, first = bracket.planned, bracket.values[0]
    if not planned:
        guesses = 8 * first, first // 4, 2 * first, 1
        return next((count for count in guesses if count and count not in bracket.values and is_allowed(count)), None)
    wanted = _estimate(bracket)
    if len(planned) >= (_MOST_IN_VAIN if math.isinf(wanted) and not bracket.answer else _MOST_PLANS):
        return None
    too_many = [count for count in bracket.refused if count > max(planned) and _is_round(count, first)]
    high = bracket.value(bracket.answer) if bracket.answer else min([*too_many, _FURTHEST * max(planned) + 1])
    too_few = [count for count in bracket.refused if count < min(planned) and _is_round(count, first)]
    low = max((count for count in (*planned, *too_few) if count < high), default=0)
    is_usual = len(planned) == 1 or not all(_is_round(count, first) for count in bracket.refused)
    between = [
        count
        for count in range(low + 1, min(high, MOST_DEVICES + 1))
        if (count <= gpus_per_node or count % gpus_per_node == 0) and count not in bracket.values
        if (_is_round(count, first) or (not is_usual and _shards_evenly(bracket, count))) and is_allowed(count)
    ]
    if math.isinf(wanted) and not bracket.answer:
        between = [count for count in between if _is_round(count, first) and count <= 8 * low]
    return next((count for count in between if count >= wanted), between[-1] if between else None)


def _estimate(bracket: Bracket) -> float:
    """As if a device needed a fixed part, and its share of the rest."""
    if len(bracket.planned) == 1:
        ((count, record),) = bracket.planned.items()
        return count * need(record) / bracket.limit
    few, many = bracket.nearest_pair()
    shared = (need(bracket.planned[few]) - need(bracket.planned[many])) / (1 / few - 1 / many)
    room = bracket.limit - (need(bracket.planned[many]) - shared / many)
    if shared <= 0:
        return 0 if bracket.answer else math.inf
    return shared / room if room > 0 else math.inf


def _is_round(count: int, first: int) -> bool:
    """The first count, doubled or halved."""
    ratio = Fraction(count, first)
    return (ratio.numerator * ratio.denominator).bit_count() == 1


def _shards_evenly(bracket: Bracket, count: int) -> bool:
    """By the dimensions that more devices have cut into more shards."""
    few, many = min(bracket.planned), max(bracket.planned)
    return all(
        shards * count % many == 0 and length % (shards * count // many) == 0
        for old, new in same_arrays(bracket.planned[few], bracket.planned[many])
        for (before, fewer), (length, shards) in zip(dimensions(old), dimensions(new), strict=True)
        if before == length and fewer != shards
    )
