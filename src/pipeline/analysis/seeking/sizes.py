"""The way to the largest size that fits, in four plans: two show how the memory grows, and two close in."""

import bisect
import math
import re
from collections.abc import Callable
from fractions import Fraction

from pipeline.analysis.seeking.brackets import Bracket, dimensions, need, same_arrays
from pipeline.results.records import Record, fits

MOST_PLANS = 4
_EXHAUSTED = re.compile(r"memory|allocat|exhaust|overflow|too large", re.I)
_LARGEST = 2**48
_SAFE_GROWTH = 32  # a size that is this many times too large still compiles
_FURTHEST = 2**16  # times the largest size planned, if the memory hardly grows
_FAR_ENOUGH = 1.2  # between nearer sizes, padding hides with which power memory grows
# Only a plan that fits is an answer. So the last stops short by this much of its way, if 0, 1 or more plans fit.
_SHORT_OF_THE_LIMIT = (1, 0.05, 0.01)


def next_size(bracket: Bracket, is_allowed: Callable[[int], bool]) -> int | None:
    if len(bracket.planned) >= MOST_PLANS:
        return None
    if not bracket.planned:
        guesses = 16 * bracket.values[0], bracket.tried[0]["devices"], 1
        high = min(_too_large(bracket), default=_LARGEST)
        return next((size for size in guesses if size < high and size not in bracket.values and is_allowed(size)), None)
    low, step = bracket.value(bracket.answer) if bracket.answer else 0, _step_taken(bracket)
    too_large = _too_large(bracket)
    high = min([size for size in (*bracket.planned, *too_large) if size > low], default=_LARGEST)
    wanted = _second(bracket) if len(bracket.planned) == 1 else size_at(bracket, _aim(bracket))
    if wanted >= high and high in too_large:
        wanted = math.sqrt(max(low, 1) * high)
    if len(bracket.refused) - len(too_large) > 2 or (len(bracket.planned) == 1 and low):
        wanted = _rounded(wanted, low, bracket)
    size = max(min(int(wanted), high - 1) // step, low // step + 1) * step
    while size < high and (size in bracket.values or not is_allowed(size)):
        size += step
    return size if size < high else None


def even_step(bracket: Bracket) -> int:
    """Sizes that are this far apart shard evenly, as far as the shapes that were planned tell."""
    sizes = list(bracket.planned)
    first, last = bracket.planned[sizes[0]], bracket.planned[sizes[-1]]
    if not sizes[1:]:
        shards = {length: count for leaf in last["inputs"] or [] for length, count in dimensions(leaf) if count > 1}
        is_per_device = last["scaling"] == "weak" or sizes[0] * last["devices"] in shards
        return math.gcd(shards.get(sizes[0], 1 if is_per_device else last["devices"]), sizes[0])
    steps = [
        Fraction(count * (sizes[-1] - sizes[0]), length - before).numerator
        for old, new in same_arrays(first, last)
        for before, (length, count) in zip(old["shape"], dimensions(new), strict=True)
        if length != before
    ]
    return math.gcd(math.lcm(*steps), *sizes)


def size_at(bracket: Bracket, bytes_needed: float) -> int:
    """XLA recomputes values in a program that is too large, so the sizes that fit also have their say."""
    fitting = [size for size, record in bracket.planned.items() if fits(record)]
    pairs = {bracket.nearest_pair(), *([(fitting[-2], fitting[-1])] if fitting[1:] else [])}
    return min(_size_by(bracket, small, large, bytes_needed) for small, large in pairs)


def _size_by(bracket: Bracket, small: int, large: int, bytes_needed: float) -> int:
    """Temporaries may grow with a higher power than the arrays, or like attention's with two powers."""
    first, second, ratio = bracket.planned[small], bracket.planned[large], large / small
    before, after = (each["memory"]["temporary_bytes"] or 0 for each in (first, second))
    power, growth = _power_of_arrays(first, second, ratio), max(0, need(second) - need(first))
    of_temporaries, own = min(max(0, after - before), growth), max(power, _power(before, after, ratio))
    steeper = 0.0
    if len(bracket.planned) > 2 and ratio >= _FAR_ENOUGH:  # two plans are too far from the limit to tell
        own = math.floor(own)
        slope = (after / ratio**own - before) / (ratio - 1)
        steeper = min(max(0, slope * (ratio ** (own + 1) - 1)), of_temporaries)
    parts = (growth - of_temporaries, power), (of_temporaries - steeper, own), (steeper, own + 1)

    def needed(size: int) -> float:
        return float(need(first) + sum(part * ((size / small) ** k - 1) / (ratio**k - 1) for part, k in parts))

    return bisect.bisect_right(range(1, min(_FURTHEST * large, _LARGEST)), bytes_needed, key=needed)


def _power_of_arrays(first: Record, second: Record, ratio: float) -> float:
    pairs = same_arrays(first, second)
    if (pair := max(pairs, key=lambda pair: pair[1]["bytes"] - pair[0]["bytes"], default=None)) is None:
        return 1
    growing = sum(before != after for before, after in zip(pair[0]["shape"], pair[1]["shape"], strict=True))
    return max(growing, _power(pair[0]["bytes"], pair[1]["bytes"], ratio))


def _power(before: int, after: int, ratio: float) -> float:
    power = min(4.0, math.log(after / before, ratio)) if 0 < before < after and ratio >= _FAR_ENOUGH else 1
    return max(1, round(power) if abs(power - round(power)) < 0.15 else power)


def _second(bracket: Bracket) -> float:
    """From one plan: as if all grew with the size, but for the inputs that have no dimension of that length."""
    ((size, record),) = bracket.planned.items()
    inputs = record["inputs"] or []
    sized = [leaf for leaf in inputs if record["size"] in leaf["shape"]]
    others = (leaf for leaf in inputs if record["size"] not in leaf["shape"])
    fixed = sum(leaf["bytes"] / math.prod(count for _, count in dimensions(leaf)) for leaf in others)
    room = max(0, bracket.limit - fixed) / max(need(record) - fixed, need(record) / _SAFE_GROWTH, 1)
    power = max(sized, key=lambda leaf: leaf["bytes"])["shape"].count(record["size"] or 0) if sized else 1
    # Temporaries that grow with its square would otherwise get too large to compile.
    return float(size * min(room ** (1 / power), max(_SAFE_GROWTH, math.sqrt(room))))


def _aim(bracket: Bracket) -> float:
    if len(bracket.planned) < MOST_PLANS - 1:
        return bracket.limit
    way = min(abs(bracket.limit - need(record)) for record in bracket.planned.values())
    fitting = sum(bool(fits(record)) for record in bracket.planned.values())
    return bracket.limit - way * min(_SHORT_OF_THE_LIMIT[min(fitting, 2)], way / bracket.limit if fitting else 1)


def _step_taken(bracket: Bracket) -> int:
    """A program may divide the size further, as into micro-batches, and refuse what is left over."""
    step = even_step(bracket)
    if uneven := [size for size in bracket.refused if not _is_round(size, bracket) and size not in _too_large(bracket)]:
        step = math.lcm(step, math.gcd(*bracket.planned))
    while any(size % step == 0 for size in uneven):
        step *= 2
    return step


def _too_large(bracket: Bracket) -> list[int]:
    """The refused sizes beyond which nothing is tried, as when a script makes its batch on the host."""
    exhausting = {bracket.value(each) for each in bracket.tried if _EXHAUSTED.search(each["reason"] or "")}
    beyond = (size for size in bracket.refused if size > max(bracket.planned, default=0))
    return [size for size in beyond if size in exhausting or _is_round(size, bracket)]


def _is_round(size: int, bracket: Bracket) -> bool:
    """A planned size times a power of two. If that is refused, it is not for what it divides by."""
    return any(size % planned == 0 and (size // planned).bit_count() == 1 for planned in bracket.planned)


def _rounded(wanted: float, low: int, bracket: Bracket) -> int:
    base = low or min(bracket.planned)
    doublings = math.floor(math.log2(max(wanted, 1) / base))
    return int(base * 2.0 ** (max(doublings, 1) if low else doublings))
