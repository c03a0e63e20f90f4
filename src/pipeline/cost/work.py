"""What a kernel has to do, and the arrays that it does it on."""

import dataclasses
import functools
import math
import re

from pipeline.cost.rates import ArithmeticUnit, Rates
from pipeline.hlo.module import HloComputation, Instruction
from pipeline.hlo.shapes import arrays_in
from pipeline.results.records import Limit


@dataclasses.dataclass(frozen=True)
class KernelWork:
    kind: str
    bytes: float = 0.0  # read from and written to the GPU's memory
    arithmetic_s: float = 0.0
    flops: float = 0.0
    unit: ArithmeticUnit = "f32"
    launches: int = 1
    host_s: float = 0.0  # on the link to the host, which is then all of its time
    unmodelled: str | None = None  # what makes this less than all of it

    def seconds(self, rates: Rates) -> dict[Limit, float]:
        """Arithmetic and memory traffic overlap. As published matmuls show, they do so least when they are even."""
        memory_s, launch_s = self.bytes / rates.memory_bandwidth, self.launches * rates.kernel_launch_s
        if self.host_s:
            return {"host": self.host_s + launch_s}
        slower: Limit = "arithmetic" if self.arithmetic_s > memory_s else "memory"
        return {slower: math.hypot(self.arithmetic_s, memory_s), "launches": launch_s}


@dataclasses.dataclass(frozen=True)
class Tensor:
    dtype: str
    dimensions: tuple[int, ...]
    bytes: int

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)


@functools.lru_cache(maxsize=4096)
def tensors(shape: str) -> tuple[Tensor, ...]:
    dtypes = [dtype for dtype in re.findall(r"(\w+)\[", shape) if dtype != "token"]
    return tuple(
        Tensor(dtype, tuple(array.dimensions or ()), array.bytes or 0)
        for dtype, array in zip(dtypes, arrays_in(shape), strict=True)
    )


def bytes_of(instruction: Instruction) -> int:
    return sum(tensor.bytes for tensor in tensors(instruction.shape))


def size_of(instruction: Instruction) -> int:
    """Elements of its first array."""
    return next((tensor.size for tensor in tensors(instruction.shape)), 0)


def operands_of(instruction: Instruction, computation: HloComputation) -> list[Instruction]:
    return [computation.instructions[name] for name in instruction.operands if name in computation.instructions]


def inputs_of(instruction: Instruction, computation: HloComputation) -> list[Tensor]:
    return [tensor for operand in operands_of(instruction, computation) for tensor in tensors(operand.shape)]


def integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
