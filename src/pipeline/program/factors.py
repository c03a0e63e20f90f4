"""The loops of one operation, and which dimensions of its arrays each runs over."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]
Letters = list[int | None]  # for each dimension of an array, its factor; None if it has none and must be whole


class Lowering(enum.Enum):
    VIEW = enum.auto()  # moves no data
    FUSED = enum.auto()  # becomes part of its neighbours' kernels
    KERNEL = enum.auto()  # writes its result to memory
    CONSTRAINED = enum.auto()  # a kernel at which the compiler has a choice, and must be told
    LOCAL = enum.auto()  # a kernel for which the compiler would gather, so that each device is given its own call


@dataclass
class Factor:
    """One loop of an operation. Where it is sharded and no result has it, the devices hold partial results."""

    length: int
    whole: bool = False
    halo: int = 0  # how far an element may lie from the ones that it is computed from
    even: bool = False  # only equal parts will do
    axes: tuple[str, ...] = ()  # those that a shard_map demands


@dataclass
class ShardingRule:
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    lowering: Lowering = Lowering.KERNEL
    flops: float = 0.0
    factors: list[Factor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.operands: list[Letters] = [[None] * len(shape) for shape in self.inputs]
        self.results: list[Letters] = [[None] * len(shape) for shape in self.outputs]

    def join(self, operands: Iterable[tuple[int, int]], results: Iterable[tuple[int, int]], **traits: Any) -> None:
        """Makes one factor of the (array, dimension) pairs. A dimension of length 1 has no part in any."""
        places = [(self.operands[a], d, self.inputs[a][d]) for a, d in operands]
        places += [(self.results[a], d, self.outputs[a][d]) for a, d in results]
        if places := [place for place in places if place[2] > 1]:
            for letters, dimension, _ in places:
                letters[dimension] = len(self.factors)
            self.factors.append(Factor(**{"length": max(length for *_, length in places), **traits}))

    def through(self, dimension: int, **traits: Any) -> None:
        """Joins that dimension of every array that has one."""
        self.join(
            [(a, dimension) for a, shape in enumerate(self.inputs) if len(shape) > dimension],
            [(a, dimension) for a, shape in enumerate(self.outputs) if len(shape) > dimension],
            **traits,
        )
