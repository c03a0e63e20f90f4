"""A mesh without its devices. A value on it is a list with one NumPy array for each device."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.runtime.outputs import Array

Shards = list[Array]  # devices that hold the same usually share one array
AxisNames = tuple[str, ...]


@dataclass(frozen=True)
class SimulatedMesh:
    shape: dict[str, int]

    @property
    def size(self) -> int:
        return math.prod(self.shape.values())

    def ways(self, axes: Sequence[str]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def dividing(self, axes: Iterable[str]) -> AxisNames:
        """Without those of length 1, which shard nothing."""
        return tuple(axis for axis in axes if self.shape[axis] > 1)

    def index(self, device: int, axes: Sequence[str]) -> int:
        """As `axis_index` gives it."""
        position = 0
        for axis in axes:
            position = position * self.shape[axis] + self._coordinates[device][axis]
        return position

    def groups(self, axes: Sequence[str]) -> list[list[int]]:
        """The devices that differ only along `axes`, each group in the order of `index`."""
        names = list(self.shape)
        order = [*(n for n, name in enumerate(names) if name not in axes), *map(names.index, axes)]
        numbers = np.arange(self.size).reshape(list(self.shape.values())).transpose(order)
        groups: list[list[int]] = numbers.reshape(-1, self.ways(axes)).tolist()
        return groups

    def varies(self, shards: Shards, axis: str) -> bool:
        return not all(same(shards[group[0]], shards[other]) for group in self.groups([axis]) for other in group[1:])

    def region(self, device: int, shape: Sequence[int], dims: Sequence[AxisNames]) -> tuple[Any, ...]:
        """Where a device's shard lies in an array of that shape, whose dimensions are sharded over those axes."""
        lengths = [length // self.ways(axes) for length, axes in zip(shape, dims, strict=False)]
        starts = [self.index(device, axes) * length for length, axes in zip(lengths, dims, strict=False)]
        return (*(slice(start, start + length) for start, length in zip(starts, lengths, strict=True)), ...)

    def sharded(self, wholes: Shards, dims: Sequence[AxisNames]) -> Shards:
        cut: dict[tuple[int, int], Array] = {}
        axes = [axis for entry in dims for axis in entry]
        return [
            cut.setdefault((id(whole), self.index(device, axes)), whole[self.region(device, whole.shape, dims)])
            for device, whole in enumerate(wholes)
        ]

    @cached_property
    def _coordinates(self) -> list[dict[str, int]]:
        return [dict(zip(self.shape, place, strict=True)) for place in np.ndindex(*self.shape.values())]


def exchanged(shards: Shards, groups: Sequence[Sequence[int]], exchange: Callable[[Shards], Shards]) -> Shards:
    """What each device holds after `exchange` has turned its group's shards into new ones."""
    results, known = list(shards), {}
    for group in groups:
        key = tuple(id(shards[device]) for device in group)
        if key not in known:
            known[key] = exchange([shards[device] for device in group])
        for device, shard in zip(group, known[key], strict=True):
            results[device] = shard
    return results


def distinct(shards: Shards) -> Shards:
    return list({id(shard): shard for shard in shards}.values())


def same(one: Array, other: Array) -> bool:
    return one is other or bool(np.all((one == other) | ((one != one) & (other != other))))
