"""Questions about points that every analysis asks."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from pipeline.results.axes import PLAIN_AXES, Axes, Role, Value, spelt
from pipeline.results.records import Record, Results, Time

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


def settings(values: Mapping[str, Value]) -> list[str]:
    """Axes as they are typed. A plain axis, such as a set of flags, is known by its value alone."""
    return [
        spelt(value) if name in PLAIN_AXES else f"{name}={spelt(value)}"
        for name, value in values.items()
        if value is not None or name not in PLAIN_AXES
    ]


def contender(record: Record) -> str:
    """What competes within a cell: a strategy, with its set of flags, mesh and variables if the sweep gives any."""
    strategy, *others = settings(Axes.of(record).flat(Role.CONTENDER))
    return f"{strategy} [{', '.join(others)}]" if others else strategy


def conditions_of(record: Record) -> Hashable:
    """Contenders that share this differ only in their strategy."""
    return Axes.of(record).key(Role.CONTENDER, without=("strategy",))


def cell_of(record: Record) -> Hashable:
    """Points that share this solve one problem with the same means, so their times compare."""
    return Axes.of(record).cell


def parameters_of(record: Record) -> dict[str, Value]:
    """What makes a problem, besides the workload and its size."""
    return {name: value for name, value in Axes.of(record).flat(Role.PROBLEM).items() if name not in PLAIN_AXES}


def varying(rows: Iterable[Mapping[str, Value]]) -> list[str]:
    """The names whose values differ among the rows, or that only some rows have."""
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if len({repr(row.get(name, ...)) for row in rows}) > 1]


def by_parameters(points: Sequence[Record]) -> dict[str, list[Record]]:
    """One workload's points, under the parameters that tell them apart: 'params.seq=1024', or '' if none does."""
    names = varying(map(parameters_of, points))

    def label(point: Record) -> str:
        own = parameters_of(point)
        values = {name: own[name] for name in names if name in own}
        return " ".join(settings(values)) or ("default parameters" if names else "")

    return grouped(points, label)


def work_of(record: Record) -> float | None:
    return record["throughput"]["per_call"] or None if record["throughput"] else None


def contests(points: Sequence[Record]) -> list[list[Record]]:
    """The groups in which a workload's points compete: by throughput if they all state their work, else by time."""
    works = [point["throughput"] for point in points if point["status"] in ("ok", "planned")]
    if not (works and works[0] and all(work and work["per_call"] for work in works)):
        return list(grouped(points, cell_of).values())
    usual = works[0]  # for a point that failed before it could state its own
    units = grouped(points, lambda p: ((p["throughput"] or usual)["unit"], Axes.of(p).key(Role.RESOURCES)))
    return list(units.values())


def entrants(rivals: Sequence[Record]) -> dict[str, str]:
    """By id, a name that tells each from the others: 'jit [mesh.model=2] at size 16 with params.seq=1024'."""
    sizes = len({rival["size"] for rival in rivals}) > 1
    return {
        point["id"]: contender(point) + (at_size(point["size"]) if sizes else "") + (label and f" with {label}")
        for label, points in by_parameters(rivals).items()
        for point in points
    }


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


def seconds_of(record: Record) -> float | None:
    """A call's measured time, or in a plan its predicted one."""
    if record["time"]:
        return record["time"]["median_s"]
    return record["predicted"]["time_s"] if record["predicted"] else None


def global_size(record: Record) -> int:
    """For ordering and grouping: 0 for a script that has none, of which no sentence speaks."""
    return record["size"] or 0


def at_size(size: int | None) -> str:
    """' at size 1,024', or nothing."""
    return f" at size {size:,}" if size else ""


def nominal_size(record: Record) -> int:
    """The size as the user gave it: per device under weak scaling."""
    return global_size(record) // (record["devices"] if record["scaling"] == "weak" else 1)


def on_virtual_devices(records: Iterable[Record]) -> bool:
    return any(record["environment"] and record["environment"]["virtual_devices"] for record in records)


def device_kinds(records: Iterable[Record]) -> list[str]:
    return sorted({record["environment"]["device_kind"] for record in records if record["environment"]})


def different_operations(records: Sequence[Record]) -> bool:
    """Whether a workload's strategies measure different collectives, which makes ranking them meaningless."""
    kinds = {record["bandwidth"]["kind"] for record in records if record["bandwidth"]}
    planned = [each for record in records if record["status"] == "planned" for each in record["collectives"] or []]
    if all(each["alone"] for each in planned):
        kinds |= {each["kind"] for each in planned}
    return len(kinds) > 1


def min_difference(results: Results) -> float:
    return float(results["sweep"]["config"]["min_difference"])
