"""Speed-up and efficiency over device counts. Device counts run in separate batches, so no ratio here is paired."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pipeline.analysis.selection import (
    by_parameters,
    by_workload,
    different_operations,
    eligible,
    fastest,
    global_size,
    grouped,
    nominal_size,
    time_of,
    work_of,
)
from pipeline.analysis.statistics import Ratio, unpaired_ratio
from pipeline.results.records import Record

# More devices pay while each doubling of their number gains at least this factor.
GAIN_PER_DOUBLING = 1.2

Scaling = Literal["strong", "weak"]


@dataclass(frozen=True)
class Family:
    """One problem on two or more device counts."""

    workload: str
    parameters: str  # those that tell it from the workload's other families
    mode: Scaling
    size: int  # per device under weak scaling; 0 for a script that has none
    members: list[Record]  # by device count


@dataclass(frozen=True)
class ScalingStep:
    record: Record
    speedup: Ratio  # work done in a second, over the base's
    efficiency: Ratio  # the same for each device


@dataclass(frozen=True)
class Series:
    """The correct points of a family."""

    workload: str
    mode: Scaling
    size: int  # per device under weak scaling; 0 for a script that has none
    base: Record  # the fastest point on one device, or else on the fewest
    steps: list[ScalingStep]  # of every strategy, by device count

    def fastest_steps(self) -> list[ScalingStep]:
        by_count = grouped(self.steps, lambda step: step.record["devices"])
        return [min(steps, key=lambda step: time_of(step.record)["median_s"]) for steps in by_count.values()]


@dataclass(frozen=True)
class Payoff:
    """How far adding devices pays."""

    last: ScalingStep  # the fastest point on the last count that paid
    beyond: ScalingStep | None  # the most promising point on more devices, if any was measured
    gain: Ratio | None  # of `beyond` over `last`
    certain: bool  # False if `beyond` may pay after all, and only its samples fail to show it


def families(records: Iterable[Record]) -> list[Family]:
    """From the smallest size up, for each workload and set of parameters."""
    found = []
    for workload, all_points in by_workload(records).items():
        for parameters, points in by_parameters(all_points).items():
            # On one device strong and weak scaling are the same point, which a sweep holds only once.
            alone = grouped((r for r in points if r["devices"] == 1), global_size)
            spread = grouped((r for r in points if r["devices"] > 1), lambda r: (r["scaling"], nominal_size(r)))
            for mode, size in sorted(spread):
                members = sorted([*alone.get(size, []), *spread[mode, size]], key=lambda r: r["devices"])
                if members[0]["devices"] < members[-1]["devices"]:
                    found.append(Family(workload, parameters, mode, size, members))
    return found


def scaling_series(records: Iterable[Record]) -> list[Series]:
    comparable = [points for points in by_workload(records).values() if not different_operations(points)]
    found = []
    for family in families(point for points in comparable for point in eligible(points)):
        base = fastest(r for r in family.members if r["devices"] == family.members[0]["devices"])
        steps = [_step(record, base, family.mode) for record in family.members]
        found.append(Series(family.workload, family.mode, family.size, base, steps))
    return found


def payoff(series: Series, min_difference: float) -> Payoff:
    last, *larger = series.fastest_steps()
    doubtful = None
    for step in larger:
        gain = _speedup(step.record, last.record, series.mode)
        needed = max(
            GAIN_PER_DOUBLING ** math.log2(step.record["devices"] / last.record["devices"]), 1 + min_difference
        )
        if gain.exceeds(needed - 1):
            last, doubtful = step, None
        elif doubtful is None and (
            gain.value >= needed or gain.high is None or gain.high >= needed * GAIN_PER_DOUBLING
        ):
            doubtful = step
    rest = [step for step in larger if step.record["devices"] > last.record["devices"]]
    if not rest:
        return Payoff(last, None, None, certain=True)
    beyond = doubtful or max(rest, key=lambda step: step.speedup.value)
    return Payoff(last, beyond, _speedup(beyond.record, last.record, series.mode), certain=doubtful is None)


def _step(record: Record, base: Record, mode: Scaling) -> ScalingStep:
    speedup = Ratio(1.0, 1.0, 1.0) if record is base else _speedup(record, base, mode)
    return ScalingStep(record, speedup, speedup.scaled(base["devices"] / record["devices"]))


def _speedup(record: Record, base: Record, mode: Scaling) -> Ratio:
    ratio = unpaired_ratio(time_of(base), time_of(record))
    if record["size"] is None and (work := work_of(record)) and (base_work := work_of(base)):
        return ratio.scaled(work / base_work)  # a script's batch may grow with its devices
    return ratio.scaled(record["devices"] / base["devices"]) if mode == "weak" else ratio
