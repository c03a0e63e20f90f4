"""Ticks for logarithmic axes, labelled in the units that the sentences use."""

import math
from collections.abc import Callable, Collection

from pipeline.report.shapes import Unit
from pipeline.wording import format_bytes, format_rate, format_seconds

_MOST_TICKS = 6
_SUFFIXES = ((2**40, "Ti"), (10**12, "T"), (2**30, "Gi"), (10**9, "G"), (2**20, "Mi"), (10**6, "M"), (1000, "k"))


def format_count(value: float) -> str:
    """In the notation that `size=` accepts, and rounded only where the exact number would be too long."""
    count = round(value)
    for step, suffix in (*_SUFFIXES, (1024, "Ki")):
        if count >= 1000 and count % step == 0 and count // step < 1024:
            return f"{count // step}{suffix}"
    for step, suffix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= step:
            return f"{count / step:.4g}{suffix}"
    return f"{count:,}"


FORMATS: dict[Unit, Callable[[float], str]] = {
    "count": format_count,
    "seconds": format_seconds,
    "bytes": format_bytes,
    "rate": format_rate,
}


def round_ticks(low: float, high: float, unit: Unit) -> list[float]:
    """Round values from `low` to `high`, which must be a factor of two or more apart."""
    base, ladders = (
        (2, [(1, 1.5), (1,)]) if unit == "bytes" else (10, [(1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1, 3), (1,)])
    )
    powers = range(math.floor(math.log(low, base)), math.ceil(math.log(high, base)) + 1)
    for ladder in ladders:
        ticks = [tick for power in powers for rung in ladder if low <= (tick := rung * float(base) ** power) <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1]


def data_ticks(values: Collection[float], unit: Unit, room: int) -> list[float]:
    """Those of the measured values whose labels fit side by side in `room` characters, from the largest down."""
    ordered = sorted(values, reverse=True)
    span = math.log(ordered[0] / ordered[-1]) or 1
    kept = ordered[:1]
    for value in ordered[1:]:
        needed = (len(FORMATS[unit](value)) + len(FORMATS[unit](kept[-1]))) / 2 + 2
        if math.log(kept[-1] / value) / span * room >= needed:
            kept.append(value)
    return kept[::-1]
