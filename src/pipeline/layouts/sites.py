"""From a layout to the sharding of every array and operation. One mechanism gives all kinds of parallelism.

Each mesh axis has a list of classes, and shards the first of them that an array or an operation has. Arrays and
operations that are alike for that purpose share a site, a row of the tables here, so that thousands of layouts can be
tried in a second.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.layouts.classes import Classes, dimensions
from pipeline.layouts.graph import FlatValue, Op, Schedule
from pipeline.layouts.roles import weights
from pipeline.program.factors import Factor, Lowering

Integers = NDArray[np.int64]
Storage = Literal["weights", "optimizer"]

_NEVER = 2**40
_FEWEST_UNEVEN = 4  # elements for each device, below which unequal parts waste too much
_SHORTEST_STORED = 2**16  # a shorter vector costs more to gather than to keep


class Choice(NamedTuple):
    split: int  # a class
    beside: int | None = None  # only where this class is there too


class Axis(NamedTuple):
    name: str
    length: int
    choices: tuple[Choice, ...] = ()
    stores: Storage | None = None  # of the inputs that have none of the choices, which to shard all the same


LayoutAxes = tuple[Axis, ...]


@dataclass(frozen=True)
class Splits:
    columns: Integers  # [axis, site]: the column that the axis shardeds, or -1
    ways: Integers  # [site, column]
    turns: Integers  # [axis, site]: of axes that shard one dimension, the one with the lower turn is the slower


class _Column(NamedTuple):
    number: int = -1  # of the class
    length: int = 1
    whole: bool = True
    even: bool = True
    reluctance: int = 0
    storing: int = _NEVER  # the lowest is sharded for storage


class Sites:
    def __init__(self, graph: Schedule, classes: Classes) -> None:
        self._classes = classes
        self._storing = _storing_order(graph, classes)
        self._stored = [set(self._numbers(value)) for value in graph.inputs]
        self._stored = [set(each) for each in set(map(frozenset, self._stored))]
        self._firm = _firm_lengths(graph, classes)
        self._manual: dict[str, dict[int, int]] = defaultdict(dict)
        read, inputs = weights(graph), set(graph.inputs)
        rows: dict[Any, int] = {}
        self.of: dict[FlatValue | Op, int] = {}
        owner: FlatValue | Op
        for owner in (*graph.values, *graph.operations):  # type: ignore[assignment]
            is_weight = owner in read if isinstance(owner, FlatValue) else bool(read.intersection(owner.results))
            manual = owner if isinstance(owner, Op) and owner.name == "shard_map" else None
            self.of[owner] = rows.setdefault((self._row(owner, owner in inputs), is_weight, manual), len(rows))
            for column, factor in enumerate(manual.rule.factors if manual else ()):
                for name in factor.axes:
                    self._manual[name][self.of[owner]] = column
        self.count, self.width = len(rows), max([1, *(len(row) for row, *_ in rows)])
        padded = [[*row, *[_Column()] * (self.width - len(row))] for row, *_ in rows]
        table = np.array(padded, np.int64).reshape(self.count, self.width, len(_Column._fields))
        self.numbers, self.lengths, whole, even, reluctance, self._storing_ranks = np.moveaxis(table, -1, 0)
        self._whole, self._even = whole.astype(bool), even.astype(bool)
        self._tiebreak = reluctance.argsort(axis=1, kind="stable").argsort(axis=1)
        self._is_weight = np.array([is_weight for _, is_weight, _ in rows], bool)
        self.is_stored = np.asarray((self._storing_ranks < _NEVER).any(axis=1))
        self._ranks: dict[tuple[Choice, ...], Integers] = {}

    def split(self, axes: LayoutAxes) -> Splits:
        ways = np.ones((self.count, self.width), np.int64)
        columns, turns = (np.full((len(axes), self.count), -1) for _ in range(2))

        def take(position: int, ranks: Integers, turn: int) -> None:
            wanted = ways * axes[position].length
            fits = self.lengths % wanted == 0
            ragged = ~fits & ~self._even & (ranks < _NEVER) & (self.lengths > _FEWEST_UNEVEN * wanted)
            if ragged.any():
                fits[ragged] = (self._firm[self.numbers[ragged]] % wanted[ragged][:, None] == 0).any(axis=-1)
            ranks = np.where(fits & ~self._whole, ranks, _NEVER)
            sites = np.flatnonzero((ranks.min(axis=1) < _NEVER) & (columns[position] < 0))
            columns[position, sites] = ranks[sites].argmin(axis=1)
            turns[position, sites] = turn
            ways[sites, columns[position, sites]] *= axes[position].length

        real = [(position, axis) for position, axis in enumerate(axes) if axis.length > 1]
        for position, axis in real:
            for site, column in self._manual.get(axis.name, {}).items():
                columns[position, site] = column
                ways[site, column] *= axis.length
            if axis.choices:
                take(position, self._ranked(axis.choices), 0)
        storing = self._storing_ranks + (ways > 1) * self._classes.count  # best a dimension that is still whole
        # The weights first, so that a device's part of the moments lies within its part of the weights.
        for turn, what in enumerate(("weights", "optimizer"), 1):
            for position, axis in real:
                if axis.stores == what:
                    take(position, np.where(self._is_weight[:, None] & (what != "weights"), _NEVER, storing), turn)
        return Splits(columns, ways, turns)

    def _ranked(self, choices: tuple[Choice, ...]) -> Integers:
        if choices not in self._ranks:
            ranks = np.full(self.numbers.shape, _NEVER)
            for rank, (split, beside) in reversed(list(enumerate(choices))):
                applies = self.numbers == split
                if beside is not None:
                    applies &= (self.numbers == beside).any(axis=1, keepdims=True)
                ranks = np.where(applies, rank * self.width + self._tiebreak, ranks)
            ranks[[site for sites in self._manual.values() for site in sites]] = _NEVER
            self._ranks[choices] = ranks
        return self._ranks[choices]

    def _numbers(self, owner: FlatValue | Op) -> list[int]:
        return [self._classes.of[dimension] for dimension in dimensions(owner)]

    def _row(self, owner: FlatValue | Op, is_input: bool) -> tuple[_Column, ...]:
        if isinstance(owner, Op):
            factors = owner.rule.factors
        else:
            factors = [Factor(length, even=is_input) for length in owner.shape if length > 1]
        numbers = self._numbers(owner)
        storable = [f.length for f, number in zip(factors, numbers, strict=True) if number in self._storing]
        stored = len(storable) > 1 or math.prod(storable) >= _SHORTEST_STORED
        stored = stored and any(each.issuperset(numbers) for each in self._stored)
        return tuple(
            _Column(
                number,
                factor.length,
                factor.whole,
                factor.even,
                self._classes.reluctance.get(dimension, 0),
                self._storing.get(number, _NEVER) if stored else _NEVER,
            )
            for dimension, number, factor in zip(dimensions(owner), numbers, factors, strict=True)
        )


def _storing_order(graph: Schedule, classes: Classes) -> dict[int, int]:
    """The classes by which inputs can be stored in parts, from the one that most bytes have."""
    held = Counter[int]()
    for value in graph.inputs if weights(graph) else ():
        held.update({classes.of[dimension]: value.bytes for dimension in dimensions(value)})
    for value in graph.scanned:  # each step of the loop would wait for one device
        del held[classes.of.get((value, 0), -1)]
    return {number: rank for rank, (number, _) in enumerate(held.most_common())}


def _firm_lengths(graph: Schedule, classes: Classes) -> Integers:
    """Each class's lengths in the arrays that have constraints, padded with 1. The compiler shards others alike."""
    kernels = [
        operation for operation in graph.operations if operation.rule.lowering in (Lowering.CONSTRAINED, Lowering.LOCAL)
    ]
    lengths: list[set[int]] = [{1} for _ in range(classes.count + 1)]
    for value in (*graph.inputs, *graph.outputs, *(v for each in kernels for v in (*each.operands, *each.results))):
        for _, axis in dimensions(value):
            lengths[classes.of[value, axis]].add(value.shape[axis])
    width = max(map(len, lengths))
    return np.array([[*each, *[1] * (width - len(each))] for each in lengths], np.int64)
