"""A mesh without its devices. A value on it is a list with one NumPy array for each device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.runtime.outputs import Array

Blocks = list[Array]  # devices that hold the same usually share one array
Axes = tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    shape: dict[str, int]

    @property
    def size(self) -> int:
        return math.prod(self.shape.values())

    def ways(self, axes: Sequence[str]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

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

    def varies(self, blocks: Blocks, axis: str) -> bool:
        return not all(same(blocks[group[0]], blocks[other]) for group in self.groups([axis]) for other in group[1:])

    def region(self, device: int, shape: Sequence[int], dims: Sequence[Axes]) -> tuple[Any, ...]:
        """Where a device's block lies in an array of that shape, whose dimensions are split over those axes."""
        lengths = [length // self.ways(axes) for length, axes in zip(shape, dims, strict=False)]
        starts = [self.index(device, axes) * length for length, axes in zip(lengths, dims, strict=False)]
        return (*(slice(start, start + length) for start, length in zip(starts, lengths, strict=True)), ...)

    def split(self, wholes: Blocks, dims: Sequence[Axes]) -> Blocks:
        cut: dict[tuple[int, int], Array] = {}
        axes = [axis for entry in dims for axis in entry]
        return [
            cut.setdefault((id(whole), self.index(device, axes)), whole[self.region(device, whole.shape, dims)])
            for device, whole in enumerate(wholes)
        ]

    @cached_property
    def _coordinates(self) -> list[dict[str, int]]:
        return [dict(zip(self.shape, place, strict=True)) for place in np.ndindex(*self.shape.values())]


def exchanged(blocks: Blocks, groups: Sequence[Sequence[int]], exchange: Callable[[Blocks], Blocks]) -> Blocks:
    """What each device holds after `exchange` has turned its group's blocks into new ones."""
    results, known = list(blocks), {}
    for group in groups:
        key = tuple(id(blocks[device]) for device in group)
        if key not in known:
            known[key] = exchange([blocks[device] for device in group])
        for device, block in zip(group, known[key], strict=True):
            results[device] = block
    return results


def distinct(blocks: Blocks) -> Blocks:
    return list({id(block): block for block in blocks}.values())


def same(one: Array, other: Array) -> bool:
    return one is other or bool(np.all((one == other) | ((one != one) & (other != other))))
