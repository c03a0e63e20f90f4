"""Ranking planned points by their predicted times, which have an error of their own in place of samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.analysis.phrases import some
from pipeline.analysis.scaling import GAIN_PER_DOUBLING, families
from pipeline.analysis.selection import grouped, work_of
from pipeline.results.records import Predicted, Record, fits
from pipeline.wording import format_amount

# Closer times than this are a tie: it is the model's error on published training steps.
TIE = 0.10


@dataclass(frozen=True)
class PredictedRanking:
    """Of the rivals that fit, each list from the fastest down."""

    best: list[Record]  # the leader and those that tie with it; none if every time is only a lower bound
    behind: list[Record]
    open: list[Record]  # whose lower bounds do not rule them out


def predicted_of(record: Record) -> Predicted:
    if record["predicted"] is None:
        raise ValueError(f"point {record['id']} has no predicted time")
    return record["predicted"]


def is_bound(record: Record) -> bool:
    return bool(record["predicted"] and record["predicted"]["lower_bound"])


def unmodelled_sentence(point: Record) -> str:
    missing = point["predicted"]["unmodelled"] if point["predicted"] else []
    names = dict.fromkeys(part["what"] + (f" at {part['source']}" if part["source"] else "") for part in missing)
    return f"The time is a lower bound, since it leaves out {some(names, 4)}."


def runnable(points: Iterable[Record]) -> list[Record]:
    return [p for p in points if p["status"] == "planned" and p["predicted"] and fits(p) is not False]


def pace(record: Record) -> float:
    """Work in a second. Without `work` that is calls, and under weak scaling each device's share of one."""
    work = work_of(record) or (record["devices"] if record["scaling"] == "weak" else 1)
    return work / predicted_of(record)["time_s"]


def standing(rivals: Sequence[Record]) -> PredictedRanking:
    """For one of `selection.contests`."""
    by_work = all(map(work_of, runnable(rivals)))

    def seconds(record: Record) -> float:
        return 1 / pace(record) if by_work else predicted_of(record)["time_s"]

    ranked = sorted(runnable(rivals), key=seconds)
    reach = (1 + TIE) * next((seconds(record) for record in ranked if not is_bound(record)), math.inf)
    near = [record for record in ranked if seconds(record) <= reach]
    return PredictedRanking([r for r in near if not is_bound(r)], ranked[len(near) :], [r for r in near if is_bound(r)])


def scaling_curves(points: Sequence[Record]) -> list[list[Record]]:
    """For one set of parameters, the fastest point that fits on each device count.

    With `work`, any size may serve a count. Without, there is a curve for the largest size of each kind of scaling.
    """
    exact = [point for point in runnable(points) if not is_bound(point)]
    if all(map(work_of, exact)):
        pools = list(grouped(exact, lambda point: point["throughput"] and point["throughput"]["unit"]).values())
    else:
        pools = list({family.mode: family.members for family in families(exact)}.values())
    by_count = (sorted(grouped(pool, lambda point: point["devices"]).items()) for pool in pools)
    return [[max(group, key=pace) for _, group in groups] for groups in by_count if len(groups) > 1]


def last_that_pays(curve: Sequence[Record]) -> Record:
    last = curve[0]
    for point in curve[1:]:
        needed = max(GAIN_PER_DOUBLING ** math.log2(point["devices"] / last["devices"]), 1 + TIE)
        if pace(point) >= needed * pace(last):
            last = point
    return last


@dataclass(frozen=True)
class GpuHours:
    """What a round amount of a workload's work is predicted to cost. Without `work`, the work is a call."""

    unit: str | None
    power: int  # of 1,000

    @classmethod
    def of(cls, points: Sequence[Record]) -> "GpuHours":
        unit = next((point["throughput"]["unit"] for point in points if point["throughput"]), None)
        least = min(filter(None, map(cls(unit, 0).hours, points)), default=1)
        return cls(unit, next((power for power in range(4) if least * 1000**power >= 0.1), 4))

    @property
    def amount(self) -> str:
        return f"{('1', '1k', '1M', '1G', '1T')[self.power]} {self.unit or 'calls'}"

    def hours(self, record: Record) -> float | None:
        stated = record["throughput"]
        work = (stated["per_call"] if stated and stated["unit"] == self.unit else None) if self.unit else 1
        if not record["predicted"] or not work:
            return None
        return float(record["predicted"]["time_s"] * record["devices"] / 3600 / work * 1000**self.power)

    def text(self, record: Record) -> str | None:
        return None if (hours := self.hours(record)) is None else "≥ " * is_bound(record) + format_amount(hours)
