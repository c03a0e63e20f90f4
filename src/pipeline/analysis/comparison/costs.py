"""Changes of a point's memory, communication and time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pipeline.analysis.comparison.changes import ChangeKind, PointChange
from pipeline.analysis.comparison.collectives import new_collectives
from pipeline.analysis.phrases import factor, interval
from pipeline.analysis.selection import time_of
from pipeline.analysis.statistics import has_interval, unpaired_ratio
from pipeline.results.records import Collective, Record, Transfer, needed_bytes
from pipeline.wording import counted, format_bytes, format_seconds

# Byte counts have no noise, but move a little with padding and the compiler's version.
BYTES_TOLERANCE = 0.05


def why_costs_differ(old: Record, new: Record) -> str | None:
    """Why memory and communication cannot be compared, if they cannot."""
    if old["platform"] != new["platform"]:
        return f"programs compiled for different platforms ({old['platform']}, then {new['platform']}) differ anyway"
    return None


def why_times_differ(old: Record, new: Record) -> str | None:
    if old["time"] is None or new["time"] is None:
        return "a plan has none"
    if _hardware(old) != _hardware(new):
        return "they come from different hardware"
    if not (has_interval(old["time"]) and has_interval(new["time"])):
        return "there are too few samples"
    return None


def _hardware(point: Record) -> tuple[object, ...]:
    place = point["environment"]
    if place is None:
        return point["platform"], point["nodes"]
    cores = place["cpu_count"] if point["platform"] == "cpu" else None
    return point["platform"], point["nodes"], place["device_kind"], cores


def time_changes(old: Record, new: Record, min_difference: float) -> Iterator[PointChange]:
    before, after = time_of(old), time_of(new)
    times = f"{format_seconds(before['median_s'])} -> {format_seconds(after['median_s'])}"
    slowdown, speedup = unpaired_ratio(after, before), unpaired_ratio(before, after)
    # The whole interval must clear the margin: separate jobs drift, and a sweep has many points to be unlucky at.
    if (slowdown.low or 0) > 1 + min_difference:
        yield PointChange("slower", new, f"{times}, {factor(slowdown.value)} as long{interval(slowdown)}")
    elif (speedup.low or 0) > 1 + min_difference:
        yield PointChange("faster", new, f"{times}, {factor(speedup.value)} as fast{interval(speedup)}")


def cost_changes(old: Record, new: Record) -> Iterator[PointChange]:
    before, after = needed_bytes(old), needed_bytes(new)
    if before is not None and after is not None:
        yield from _bytes_change(new, "larger", before, after, "of memory per device")
    elif before is not None:
        yield PointChange("unjudged", new, "its memory is no longer known")
    if old["collectives"] is not None and new["collectives"] is not None:
        yield from _collective_changes(new, _Traffic(old["collectives"]), _Traffic(new["collectives"]))
        yield from new_collectives(old["collectives"], new)
    elif old["collectives"] is not None:
        yield PointChange("unjudged", new, "its collectives are no longer known")
    if old["transfers"] is not None and new["transfers"] is not None:
        yield from _transfer_changes(new, old["transfers"], new["transfers"])


def _grew(before: int, after: int) -> bool:
    return after > before * (1 + BYTES_TOLERANCE)


def _bytes_change(point: Record, worse: ChangeKind, before: int, after: int, what: str) -> Iterator[PointChange]:
    if _grew(before, after) or _grew(after, before):
        detail = f"{format_bytes(before)} -> {format_bytes(after)} {what}"
        yield PointChange(worse if after > before else "improved", point, detail)


@dataclass(frozen=True)
class _Traffic:
    collectives: list[Collective]

    def total(self, measure: Callable[[Collective], int | None]) -> int:
        """Over one call, with a collective whose count depends on data counted once."""
        return sum((measure(c) or 0) * (1 if c["executions"] is None else c["executions"]) for c in self.collectives)

    @property
    def sent(self) -> int:
        return self.total(lambda collective: collective["sent_bytes"])

    @property
    def runs(self) -> int:
        return self.total(lambda _: 1)

    @property
    def unknowns(self) -> int:
        return sum(c["executions"] is None or c["sent_bytes"] is None for c in self.collectives)

    def __str__(self) -> str:
        if not self.collectives:
            return "nothing"
        kinds = ", ".join(sorted({collective["kind"] for collective in self.collectives}))
        unknown = f"; {self.unknowns} of unknown count or size, counted once" if self.unknowns else ""
        return f"{format_bytes(self.sent)} in {counted(self.runs, 'collective')} ({kinds}{unknown})"


def _collective_changes(point: Record, old: _Traffic, new: _Traffic) -> Iterator[PointChange]:
    detail = f"sent {old}, now {new}"
    more, fewer = _grew(old.sent, new.sent), _grew(new.sent, old.sent)
    if new.unknowns > old.unknowns:
        yield PointChange("chattier", point, detail)
    elif new.unknowns < old.unknowns:
        # The old total had no bound, so only a new one that is below its known part proves anything.
        yield PointChange("improved" if new.sent <= old.sent else "unjudged", point, detail)
    elif more or (new.runs > old.runs and not fewer):
        yield PointChange("chattier", point, detail)
    elif fewer or new.runs < old.runs:
        yield PointChange("improved", point, detail)


def _transfer_changes(point: Record, old: list[Transfer], new: list[Transfer]) -> Iterator[PointChange]:
    if all(transfer["bytes"] is not None for transfer in (*old, *new)):
        before, after = (sum((transfer["bytes"] or 0) * transfer["count"] for transfer in side) for side in (old, new))
        yield from _bytes_change(point, "chattier", before, after, "copied to devices in each call")
        return
    before, after = (sum(transfer["count"] for transfer in side) for side in (old, new))
    if before != after:
        yield PointChange(
            "chattier" if after > before else "improved", point, f"{before} -> {after} copies to devices a call"
        )
