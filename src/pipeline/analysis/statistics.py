"""Intervals for timings. The unit of evidence is a block, because samples taken back to back share their luck."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.results.records import Time

ERROR_RATE = 0.05
# The extremes of five independent values miss their median one time in sixteen, so a 95% interval needs six.
MIN_BLOCKS = 6
_TRIMMED_SHARE = 0.2
# A clock can read zero, and ratios are taken in logarithms.
_SHORTEST_S = 1e-12


def median_interval(samples: Sequence[float], block_sizes: Sequence[int]) -> tuple[float, float | None, float | None]:
    """The median and its 95% interval, whose ends are None with fewer than MIN_BLOCKS blocks.

    Woodruff's method: bound the share of samples below the median, treating each block as a cluster, then read the
    ends from the sorted samples.
    """
    if len(samples) == 0:
        raise ValueError("a median needs at least one sample")
    blocks = _blocks(samples, block_sizes)
    ordered = sorted(map(float, samples))
    count, median = len(ordered), _quantile(ordered, 0.5)
    if len(blocks) < MIN_BLOCKS:
        return median, None, None
    leans = [sum(0.5 if x > median else -0.5 for x in block if x != median) for block in blocks]
    clustered = sum(lean**2 for lean in leans) * len(blocks) / (len(blocks) - 1)
    # Blocks that happen to balance out are not more informative than independent samples.
    reach = t_quantile(len(blocks) - 1, ERROR_RATE) * math.sqrt(max(clustered, count / 4))
    outside = max(0, math.floor((count - 1) / 2 - reach + 0.25))
    return median, ordered[outside], ordered[-1 - outside]


@dataclass(frozen=True)
class Ratio:
    """One time over another, with a 95% interval unless there are too few blocks."""

    value: float
    low: float | None
    high: float | None
    paired: bool = False
    freedom: int = 1

    def scaled(self, factor: float) -> "Ratio":
        low, high = (None if end is None else end * factor for end in (self.low, self.high))
        return Ratio(self.value * factor, low, high, self.paired, self.freedom)

    def exceeds(self, min_difference: float, error_rate: float = ERROR_RATE) -> bool:
        """Whether the ratio is above 1 by `min_difference`, and its whole interval by half of that.

        An interval that only had to exclude 1 would part two identical programs in fully one noisy sweep of 20.
        """
        if self.low is None or self.value < 1 + min_difference:
            return False
        widening = t_quantile(self.freedom, error_rate) / t_quantile(self.freedom, ERROR_RATE)
        return self.value * math.pow(self.low / self.value, widening) > 1 + min_difference / 2


def time_ratio(time: Time, base: Time) -> Ratio:
    """The ratio of the two medians. If they took turns, its interval is taken round by round, which cancels drift."""
    apart = unpaired_ratio(time, base)
    if time["turn_group"] != base["turn_group"]:
        return apart
    rounds = zip(*(_blocks(each["samples_s"], each["block_sizes"]) for each in (time, base)), strict=False)
    # Stalls raise the median of a short block more than that of a long one, so both are cut to one length.
    differences = sorted(_log_median(ours[: len(theirs)]) - _log_median(theirs[: len(ours)]) for ours, theirs in rounds)
    if len(differences) < MIN_BLOCKS:
        return apart
    centre, reach, freedom = _trimmed_mean(differences)
    # Where the rounds and the medians disagree, that is doubt too: the interval holds the ratio with room to spare.
    shown = math.log(apart.value)
    low, high = min(centre - reach, shown - reach / 2), max(centre + reach, shown + reach / 2)
    return Ratio(apart.value, math.exp(low), math.exp(high), paired=True, freedom=freedom)


def unpaired_ratio(time: Time, base: Time) -> Ratio:
    """The ratio of two medians. Its interval adds theirs in quadrature, so it knows nothing of drift between them."""
    centre = _log(time["median_s"]) - _log(base["median_s"])
    ours, theirs = _log_margins(time), _log_margins(base)
    if ours is None or theirs is None:
        return Ratio(math.exp(centre), None, None)
    low, high = centre - math.hypot(ours[0], theirs[1]), centre + math.hypot(ours[1], theirs[0])
    freedom = max(1, len(time["block_sizes"]) + len(base["block_sizes"]) - 2)
    return Ratio(math.exp(centre), math.exp(low), math.exp(high), paired=False, freedom=freedom)


def has_interval(time: Time) -> bool:
    return time["ci_low_s"] is not None and time["ci_high_s"] is not None


def unsteadiness(time: Time) -> float:
    """How much longer a slow block takes than a quick one: the upper quartile of their medians over the lower, less 1.

    Calls that jitter within a block average out, and many programs do that on the quietest machine.
    """
    ordered = sorted(map(_log_median, _blocks(time["samples_s"], time["block_sizes"])))
    return math.expm1(_quantile(ordered, 0.75) - _quantile(ordered, 0.25))


@functools.cache
def t_quantile(freedom: int, error_rate: float) -> float:
    """The value that Student's t exceeds, in either direction, with probability `error_rate`."""
    # Beyond this the quantile shrinks by less than 1%, while the series below keeps growing.
    freedom = min(freedom, 200)
    low, high = 0.0, math.pi / 2
    for _ in range(40):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_within(freedom, angle) < 1 - error_rate else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _t_within(freedom: int, angle: float) -> float:
    """P(|t| < sqrt(freedom) * tan(angle)), by the finite series that whole degrees of freedom allow."""
    odd = freedom % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total


def _trimmed_mean(differences: list[float]) -> tuple[float, float, int]:
    """With the reach and freedom of Tukey and McLaughlin's interval. A round that stalled does not decide."""
    count = len(differences)
    trimmed = int(count * _TRIMMED_SHARE)
    kept = differences[trimmed : count - trimmed]
    winsorised = [kept[0]] * trimmed + kept + [kept[-1]] * trimmed
    mean = math.fsum(winsorised) / count
    variance = math.fsum((x - mean) ** 2 for x in winsorised) / (len(kept) * (len(kept) - 1))
    freedom = len(kept) - 1
    return math.fsum(kept) / len(kept), t_quantile(freedom, ERROR_RATE) * math.sqrt(variance), freedom


def _blocks(samples: Sequence[float], block_sizes: Sequence[int]) -> list[Sequence[float]]:
    if sum(block_sizes) != len(samples):
        raise ValueError(f"blocks of {sum(block_sizes)} samples in all do not describe {len(samples)} samples")
    edges = itertools.pairwise(itertools.accumulate(block_sizes, initial=0))
    return [samples[start:end] for start, end in edges if end > start]


def _log_median(block: Sequence[float]) -> float:
    return _log(_quantile(sorted(block), 0.5))


def _log_margins(time: Time) -> tuple[float, float] | None:
    if time["ci_low_s"] is None or time["ci_high_s"] is None:
        return None
    median = _log(time["median_s"])
    return median - _log(time["ci_low_s"]), _log(time["ci_high_s"]) - median


def _log(seconds: float) -> float:
    return math.log(max(seconds, _SHORTEST_S))


def _quantile(ordered: Sequence[float], share: float) -> float:
    position = (len(ordered) - 1) * share
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    weight = position % 1
    return below * (1 - weight) + above * weight
