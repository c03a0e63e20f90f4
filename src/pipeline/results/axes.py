"""The axes of the grid. Ids, batches, exclusions, tables and MLflow's params all follow from this declaration."""

import dataclasses
import enum
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

if TYPE_CHECKING:
    Value: TypeAlias = "str | int | float | bool | list[Value] | dict[str, Value] | None"
else:
    Value = Any  # whatever JSON holds; the validator of stored files cannot follow a recursive alias
Key: TypeAlias = tuple[tuple[str, str], ...]

_LONGEST_TAIL = 60


class Role(enum.Flag):
    """What a change along an axis means."""

    PROBLEM = enum.auto()  # something else is computed, so times do not compare
    RESOURCES = enum.auto()  # the same, with more or less
    CONTENDER = enum.auto()  # the same in another way: these compete
    BATCH = enum.auto()  # fixed when a process starts, so it needs another job


def _axis(role: Role, *, prefix: str | None = None, tag: str = "") -> dict[str, object]:
    """An axis with a `prefix` is a family, such as `params.seq`. `tag` stands before the value in ids."""
    return {"role": role, "prefix": prefix, "tag": tag}


_PROBLEM, _RESOURCES, _CONTENDER, _BATCH = Role


@dataclass(frozen=True, kw_only=True)
class Axes:
    workload: str = field(metadata=_axis(_PROBLEM))
    strategy: str = field(metadata=_axis(_CONTENDER))
    devices: int = field(metadata=_axis(_RESOURCES | _BATCH, tag="d"))
    processes: int = field(metadata=_axis(_RESOURCES | _BATCH, tag="p"))
    size: int | None = field(metadata=_axis(_PROBLEM, tag="n"))  # None for a script that does not use it
    xla_flags: str | None = field(default=None, metadata=_axis(_CONTENDER | _BATCH))
    # Keywords of `build`. One that came from a config group is given by its file's name.
    params: dict[str, Value] = field(default_factory=dict, hash=False, metadata=_axis(_PROBLEM, prefix="params"))
    asked_mesh: dict[str, int] = field(default_factory=dict, hash=False, metadata=_axis(_CONTENDER, prefix="mesh"))
    env: dict[str, str] = field(default_factory=dict, hash=False, metadata=_axis(_CONTENDER | _BATCH, prefix="env"))

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{axis.name: record[axis.name] for axis in _AXES})

    def as_fields(self) -> dict[str, Any]:
        """As a record holds them."""
        return {axis.name: getattr(self, axis.name) for axis in _AXES}

    def flat(self, roles: Role | None = None) -> dict[str, Value]:
        """By the names that users type, such as `size` and `mesh.model`; with `roles`, the axes that have one."""
        values: dict[str, Value] = {}
        for field_name, prefix in _having(roles):
            value = getattr(self, field_name)
            values |= {f"{prefix}.{name}": each for name, each in value.items()} if prefix else {field_name: value}
        return values

    def key(self, roles: Role | None = None, *, without: tuple[str, ...] = ()) -> Key:
        """Equal for points that agree on those axes."""
        kept = {name: value for name, value in self.flat(roles).items() if name not in without}
        return tuple((name, json.dumps(kept[name], sort_keys=True)) for name in sorted(kept))

    @property
    def cell(self) -> Key:
        """Shared by the points that compete by time."""
        return self.key(Role.PROBLEM | Role.RESOURCES)

    @property
    def contender(self) -> Key:
        return self.key(Role.CONTENDER)

    @property
    def batch(self) -> Key:
        return self.key(Role.BATCH)

    def file_name(self, roles: Role | None = None, *, without: tuple[str, ...] = (), start: str | None = None) -> str:
        values = self.flat(roles)
        plain = [axis for axis in _AXES if values.get(axis.name) is not None and axis.name not in without]
        name = file_safe(start, *(f"{axis.metadata['tag']}{values[axis.name]}" for axis in plain))
        if not (members := [(axis, text) for axis, text in self.key(roles) if axis not in PLAIN_AXES]):
            return name
        words = (re.sub(r"\W+", "", f"{axis.partition('.')[2]}_{text}".lower(), flags=re.A) for axis, text in members)
        return "-".join([name, "-".join(words)[:_LONGEST_TAIL], _digest(members)])

    @cached_property
    def id(self) -> str:
        return self.file_name()

    def __str__(self) -> str:
        (_, workload), (_, strategy), *rest = self.flat().items()
        settings = (f"{name}={spelt(value)}" for name, value in rest if value is not None or name not in PLAIN_AXES)
        return " ".join([f"{workload} {strategy}", *settings])


_AXES = dataclasses.fields(Axes)
PLAIN_AXES = tuple(axis.name for axis in _AXES if not axis.metadata["prefix"])
FAMILIES: dict[str, str] = {axis.metadata["prefix"]: axis.name for axis in _AXES if axis.metadata["prefix"]}


@cache
def _having(roles: Role | None) -> list[tuple[str, str | None]]:
    return [(axis.name, axis.metadata["prefix"]) for axis in _AXES if roles is None or axis.metadata["role"] & roles]


def spelt(value: Value) -> str:
    """A value as it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def file_safe(*parts: object) -> str:
    """The parts as a file name. A digest keeps names apart that differ only in what had to be replaced, or in case."""
    words = [str(part) for part in parts if part is not None]
    safe = [re.sub(r"[^a-z0-9_]", "_", word.lower())[:40] for word in words]
    return "-".join(safe if safe == words else [*safe, _digest(words)])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
