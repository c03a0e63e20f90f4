"""Work that goes over its whole array several times: FFTs and sorts."""

import math

from pipeline.cost.rates import ArithmeticUnit, Rates
from pipeline.cost.work import KernelWork, Tensor, integers, tensors
from pipeline.hlo.module import Instruction

_LONGEST_IN_ONE_PASS = 2**14  # points of a transform that fit in a core's shared memory
_SORTED_IN_ONE_PASS = 10  # log2 of the elements that a block of threads sorts there


def fft(instruction: Instruction, inputs: list[Tensor], rates: Rates) -> KernelWork:
    result, lengths = tensors(instruction.shape)[0], integers(instruction.attributes["fft_length"])
    direction = instruction.attributes["fft_type"]
    passes = sum(_fft_passes(length) for length in lengths)
    passes += direction.startswith("I")  # cuFFT does not divide by the length, so XLA goes over the result again
    points = max(inputs[0].size, result.size)
    flops = (2.5 if "R" in direction else 5) * points * math.log2(math.prod(lengths) or 1)
    unit: ArithmeticUnit = "f64" if result.dtype in ("f64", "c128") else "f32"
    return KernelWork("fft", passes * (inputs[0].bytes + result.bytes), flops / rates.flops[unit], flops, unit, passes)


def _fft_passes(length: int) -> int:
    rest = length
    for prime in (2, 3, 5, 7, 11, 13):
        while rest > 1 and rest % prime == 0:
            rest //= prime
    if rest > 127:  # cuFFT has no kernel for such a factor, and takes two transforms of twice the length
        return 4 * _fft_passes(2 ** math.ceil(math.log2(2 * length)))
    return max(1, math.ceil(math.log(max(length, 1), _LONGEST_IN_ONE_PASS)))


def sort(instruction: Instruction, inputs: list[Tensor], rates: Rates) -> KernelWork:
    """With a GPU at hand, XLA gives a key and at most one value to CUB's radix sort, and the rest to a bitonic one."""
    keys = inputs[0]
    held = sum(tensor.bytes for tensor in inputs)
    digits = keys.bytes // (keys.size or 1)
    radix = KernelWork("sort", keys.bytes + 2 * digits * held, launches=digits + 1)
    if instruction.opcode != "sort":
        return radix
    length = keys.dimensions[integers(instruction.attributes["dimensions"])[0]]
    stages = math.ceil(math.log2(length or 1))
    beyond = max(0, stages - _SORTED_IN_ONE_PASS)
    passes = 1 + beyond + beyond * (beyond + 1) // 2
    # In each step a pair is loaded, compared, chosen between and stored.
    instructions = 4 * len(inputs) * keys.size * stages * (stages + 1) / 2
    bitonic = KernelWork("sort", 2 * passes * held, instructions / rates.instructions, launches=passes)
    choices = [bitonic, radix] if len(inputs) <= 2 else [bitonic]
    return min(choices, key=lambda work: sum(work.seconds(rates).values()))
