"""Questions about points that every analysis asks."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from pipeline.sweep.records import Record, Results, Time

DEFAULT_MIN_DIFFERENCE = 0.05

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups in the order of their first members."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_workload(records: Iterable[Record]) -> dict[str, list[Record]]:
    return grouped(records, lambda record: record["workload"])


def contender(record: Record) -> str:
    """What competes within a cell: a strategy, under a named set of XLA flags if there is one."""
    return record["strategy"] if record["xla_flags"] is None else f"{record['strategy']} [{record['xla_flags']}]"


def cell_of(record: Record) -> tuple[int, int, int]:
    """Points of one workload compete when they share this."""
    return record["size"], record["devices"], record["processes"]


def never_wrong(records: Sequence[Record]) -> list[Record]:
    """Of one workload's points. A strategy that is wrong somewhere is not advised anywhere."""
    wrong = {contender(record) for record in records if record["status"] == "wrong"}
    return [record for record in records if contender(record) not in wrong]


def eligible(records: Iterable[Record]) -> list[Record]:
    """The points that may win: timed, and checked against the reference."""
    return [record for record in records if record["status"] == "ok" and record["time"] is not None]


def time_of(record: Record) -> Time:
    if record["time"] is None:
        raise ValueError(f"point {record['id']} was not timed")
    return record["time"]


def fastest(records: Iterable[Record]) -> Record:
    return min(records, key=lambda record: (time_of(record)["median_s"], contender(record)))


def nominal_size(record: Record) -> int:
    """The size as the user gave it: per device under weak scaling."""
    return record["size"] // record["devices"] if record["scaling"] == "weak" else record["size"]


def on_virtual_devices(records: Iterable[Record]) -> bool:
    return any(record["environment"] and record["environment"]["virtual_devices"] for record in records)


def device_kinds(records: Iterable[Record]) -> list[str]:
    return sorted({record["environment"]["device_kind"] for record in records if record["environment"]})


def different_operations(records: Iterable[Record]) -> bool:
    """Whether a workload's strategies measure different collectives, which makes ranking them meaningless."""
    return len({record["bandwidth"]["kind"] for record in records if record["bandwidth"]}) > 1


def min_difference(results: Results) -> float:
    configured = results["sweep"]["config"].get("min_difference")
    return DEFAULT_MIN_DIFFERENCE if configured is None else float(configured)
