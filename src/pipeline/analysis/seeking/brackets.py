"""The points that differ only in the value that is sought, and what they show."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pipeline.analysis.selection import grouped, nominal_size
from pipeline.results.axes import Axes
from pipeline.results.records import ArrayInfo, Record, Sought, fits, needed_bytes


@dataclass(frozen=True)
class Bracket:
    axis: Sought
    tried: list[Record]  # a search has several for each value, its best first

    def value(self, record: Record) -> int:
        return nominal_size(record) if self.axis == "size" else record["devices"]

    @cached_property
    def values(self) -> list[int]:
        """In the order in which they were tried."""
        return list(dict.fromkeys(map(self.value, self.tried)))

    @cached_property
    def planned(self) -> dict[int, Record]:
        """By rising value, the record that needs least."""
        known = sorted(
            (each for each in self.tried if each["status"] == "planned" and fits(each) is not None), key=need
        )
        return {value: records[0] for value, records in sorted(grouped(known, self.value).items())}

    @cached_property
    def refused(self) -> list[int]:
        ended = (self.value(each) for each in self.tried if each["status"] in ("failed", "skipped"))
        return sorted(set(ended) - self.planned.keys())

    @cached_property
    def answer(self) -> Record | None:
        fitting = (each for each in self.tried if each["status"] == "planned" and fits(each))
        return max(fitting, key=self._reach, default=None)

    @cached_property
    def miss(self) -> Record | None:
        """The nearest beyond the answer that does not fit. Without an answer, the one that needs least."""
        if self.answer is None:
            return min(self.planned.values(), key=need, default=None)
        reach = self._reach(self.answer)
        return min((each for each in self.planned.values() if self._reach(each) > reach), key=self._reach, default=None)

    @property
    def outcome(self) -> list[Record]:
        """The records of the one value that stands for them all."""
        chosen = self.value(self.answer or self.miss or self.tried[0])
        return [each for each in self.tried if self.value(each) == chosen]

    @property
    def limit(self) -> int:
        return next((each["memory"]["limit_bytes"] or 0 for each in self.planned.values()), 0)

    def nearest_pair(self) -> tuple[int, int]:
        """Of two planned values or more: those on either side of the limit, or else the two nearest to it."""
        if self.answer and self.miss:
            first, second = sorted(map(self.value, (self.answer, self.miss)))
        else:
            values = list(self.planned)
            first, second = values[-2:] if (self.answer is not None) == (self.axis == "size") else values[:2]
        return first, second

    def _reach(self, record: Record) -> int:
        return self.value(record) if self.axis == "size" else -self.value(record)


def need(record: Record) -> int:
    return needed_bytes(record) or 0


def brackets(records: Sequence[Record]) -> list[Bracket]:
    groups = grouped((record for record in records if record["sought"]), _setting).values()
    return [Bracket(axis, group) for group in groups if (axis := group[0]["sought"])]


def stepping_stones(records: Sequence[Record]) -> set[str]:
    """The ids of the points that were planned only on the way to an answer, and so are not judged."""
    outcomes = {record["id"] for bracket in brackets(records) for record in bracket.outcome}
    return {each["id"] for each in records if each["sought"] and each["status"] != "pending"} - outcomes


def best_layout(records: Sequence[Record]) -> Record | None:
    """A search's answer: the first layout of its last cell, which has the most devices."""
    passed = stepping_stones(records)
    firsts = [each for each in records if each["layout"] and each["strategy"] == "found_1" and each["id"] not in passed]
    return firsts[-1] if firsts else None


def _setting(record: Record) -> Hashable:
    strategy = "found_1" if record["layout"] else record["strategy"]
    fixed = (record["devices"], record["processes"]) if record["sought"] == "size" else nominal_size(record)
    others = Axes.of(record).key(without=("strategy", "devices", "processes", "size"))
    return record["sought"], record["scaling"], strategy, fixed, others


def same_arrays(first: Record, second: Record) -> Iterator[tuple[ArrayInfo, ArrayInfo]]:
    """Each input and output as it is in either."""
    earlier = {leaf["path"]: leaf for leaf in [*(first["inputs"] or []), *(first["outputs"] or [])]}
    for leaf in [*(second["inputs"] or []), *(second["outputs"] or [])]:
        if (before := earlier.get(leaf["path"])) and len(before["shape"]) == len(leaf["shape"]):
            yield before, leaf


def dimensions(leaf: ArrayInfo) -> list[tuple[int, int]]:
    """The length of each, and its number of shards."""
    pairs = zip(leaf["shape"], leaf["shard_shape"] or leaf["shape"], strict=True)
    return [(length, length // shard if shard else 1) for length, shard in pairs]
