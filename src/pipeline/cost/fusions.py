"""The bytes that a fused kernel touches, and the elementwise instructions that it runs."""

import collections
import math
import re
from typing import NamedTuple

from pipeline.cost.work import bytes_of, integers, operands_of, size_of, tensors
from pipeline.hlo.module import HloComputation, HloModule, Instruction

_PICKING = {"slice", "dynamic-slice", "gather"}
_UPDATING = {"dynamic-update-slice", "scatter"}
_RENAMING = {"bitcast", "reshape", "tuple", "get-tuple-element"}
_MOVING = _PICKING | _RENAMING | {"parameter", "constant", "broadcast", "transpose", "copy", "concatenate", "pad"}
_MOVING |= {"iota", "reverse", "dynamic-update-slice", "bitcast-convert", "real", "imag", "complex"}
_ARITHMETIC = {
    "add",
    "subtract",
    "multiply",
    "maximum",
    "minimum",
    "negate",
    "abs",
    "reduce",
    "reduce-window",
    "scatter",
}
_SPECIAL = {"divide", "remainder", "power", "exponential", "exponential-minus-one", "log", "log-plus-one", "logistic"}
_SPECIAL |= {"sqrt", "rsqrt", "cbrt", "tanh", "sine", "cosine", "tan", "atan2", "erf"}
_SPECIAL_COST = 8  # a core has one special-function unit for eight plain ones


class MemoryTraffic(NamedTuple):
    bytes: float
    instructions: float
    flops: float


def traffic(fused: HloComputation, program: HloModule) -> MemoryTraffic:
    """Going back from the result, each value is needed only in the share that slices and gathers take of it."""
    if fused.root is None:
        return MemoryTraffic(0, 0, 0)
    results = _results(fused.root, fused)
    needed: dict[Instruction, float] = collections.defaultdict(float, {fused.root: 1.0})
    moved = sum(_written(result, fused) for result in results)
    instructions = flops = 0.0
    for instruction in reversed(fused.instructions.values()):
        share, opcode = min(1.0, needed[instruction]), instruction.opcode
        operands = operands_of(instruction, fused)
        shares = [share] * len(operands)
        if opcode == "parameter":
            moved += share * bytes_of(instruction)
        elif opcode in _PICKING:
            shares[0] *= size_of(instruction) / (size_of(operands[0]) or 1)
        elif opcode in _UPDATING and instruction in results:
            shares[0] = 0  # updated where it lies
        elif opcode == "fusion":
            inner = traffic(program.computations[instruction.callees[0][1]], program)
            instructions, flops = instructions + share * inner.instructions, flops + share * inner.flops
        for operand, taken in zip(operands, shares, strict=True):
            needed[operand] += taken
        if opcode not in _MOVING and opcode != "fusion" and (made := tensors(instruction.shape)):
            count, dtype = share * _operations(instruction, operands), made[0].dtype
            width = (2 if dtype in ("f64", "c128") else 1) * (2 if dtype.startswith("c") else 1)
            instructions += count * width * (_SPECIAL_COST if opcode in _SPECIAL else 1)
            if dtype.startswith(("f", "bf", "c")) and (opcode in _ARITHMETIC or opcode in _SPECIAL):
                flops += count
    return MemoryTraffic(moved, instructions, flops)


def _results(root: Instruction, fused: HloComputation) -> list[Instruction]:
    if root.opcode not in _RENAMING or not (operands := operands_of(root, fused)):
        return [root]
    return [result for operand in operands for result in _results(operand, fused)]


def _written(result: Instruction, fused: HloComputation) -> float:
    if result.opcode not in _UPDATING:
        return bytes_of(result)
    operands = operands_of(result, fused)
    if result.opcode == "scatter":  # each element is read, combined and written
        return 2 * sum(map(bytes_of, operands[len(operands) // 2 + 1 :]))
    return bytes_of(operands[1])


def _operations(instruction: Instruction, operands: list[Instruction]) -> int:
    if instruction.opcode == "reduce":
        return size_of(operands[0])
    if instruction.opcode == "scatter":
        return size_of(operands[-1])
    if instruction.opcode == "reduce-window" and (window := re.search(r"size=([\dx]+)", instruction.bare_attributes)):
        return size_of(instruction) * math.prod(integers(window[1]))
    return size_of(instruction)
