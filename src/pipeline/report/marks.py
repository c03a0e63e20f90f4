"""A point's figures as marks on a chart, with their intervals."""

from pipeline.analysis.predictions import is_bound
from pipeline.analysis.selection import seconds_of
from pipeline.report.shapes import Mark
from pipeline.results.records import Record, fits, needed_bytes


def status(point: Record) -> str:
    if point["status"] not in ("ok", "planned"):
        return point["status"]
    return "too big" if fits(point) is False else "lower bound" if is_bound(point) else point["status"]


def time(point: Record) -> Mark:
    """Measured, or else predicted."""
    if timing := point["time"]:
        return Mark(timing["median_s"], status(point), timing["ci_low_s"], timing["ci_high_s"])
    return Mark(seconds_of(point) or 0, status(point))


def memory(point: Record) -> Mark:
    return Mark(needed_bytes(point) or 0, "too big" if fits(point) is False else point["status"])


def message_bytes(point: Record) -> int:
    return point["bandwidth"]["message_bytes"] if point["bandwidth"] else 0


def bandwidth(point: Record) -> Mark:
    return _rate(point["bandwidth"]["bus_bytes_per_s"] if point["bandwidth"] else 0, point)


def throughput(point: Record) -> Mark:
    return _rate((point["throughput"]["per_s"] or 0) if point["throughput"] else 0, point)


def _rate(rate: float, point: Record) -> Mark:
    seconds = time(point)
    low, high = (rate * seconds.value / end if end else None for end in (seconds.high, seconds.low))
    return Mark(rate, status(point), low, high)


def tightest_limit(points: list[Record]) -> int | None:
    """The memory limit, unless it is so far above every point that drawing it would flatten them."""
    limit = min(filter(None, (point["memory"]["limit_bytes"] for point in points)), default=None)
    return limit if limit and limit <= 64 * max(needed_bytes(point) or 0 for point in points) else None
