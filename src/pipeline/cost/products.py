"""Work for the tensor cores: matmuls, convolutions and cuDNN's attention."""

import math
import re

from pipeline.cost.rates import ArithmeticUnit, Rates, unit_of
from pipeline.cost.work import KernelWork, Tensor, integers, tensors
from pipeline.hlo.module import Instruction

_TILE = 64  # a narrower side of a product leaves part of the tensor cores idle
_STEP = 16  # of the sum
# Flash attention pays for each block of queries as if it had this many more keys. From cuDNN's rates by length.
_FORWARD_EXTRA_KEYS, _BACKWARD_EXTRA_KEYS = 256, 512
_ALGORITHM = re.compile(r"(?:alg_dot|algorithm=dot)_(any_f8|bf16|f16|tf32|f32|f64)_\w*?(?:_x(\d))?\b")


def matmul(instruction: Instruction, inputs: list[Tensor], rates: Rates) -> KernelWork:
    """A `dot`, or a call of cuBLAS, whose settings say the same in JSON."""
    left, right, result = inputs[0], inputs[1], tensors(instruction.shape)[0]
    depth, batch = (
        math.prod(left.dimensions[axis] for axis in _axes(instruction, f"lhs_{role}"))
        for role in ("contracting", "batch")
    )
    if not depth * batch:
        return KernelWork("matmul", result.bytes)
    rows, columns = left.size // (depth * batch), right.size // (depth * batch)
    return _product("matmul", instruction, inputs, (batch, rows, columns, depth), rates)


def flops_of(instruction: Instruction, operand_shapes: list[str]) -> float:
    """Of a matmul or a convolution, on any platform. 0 for another kernel."""
    inputs = [tensor for shape in operand_shapes for tensor in tensors(shape)]
    if "dim_labels" in instruction.attributes:
        return 2.0 * math.prod(_convolution_sides(instruction, inputs))
    summed = _axes(instruction, "lhs_contracting")
    is_product = summed or instruction.opcode == "dot"
    return (
        2.0 * tensors(instruction.shape)[0].size * math.prod(inputs[0].dimensions[a] for a in summed) * bool(is_product)
    )


def convolution(instruction: Instruction, inputs: list[Tensor], rates: Rates) -> KernelWork:
    return _product("convolution", instruction, inputs, _convolution_sides(instruction, inputs), rates)


def _convolution_sides(instruction: Instruction, inputs: list[Tensor]) -> tuple[int, int, int, int]:
    """Of the matmul that it amounts to. Either gradient takes the same arithmetic as the convolution itself."""
    result, call = tensors(instruction.shape)[0], instruction.attributes.get("custom_call_target", "")
    if "BackwardInput" in call:
        output, kernel = inputs[0], inputs[1]
    elif "BackwardFilter" in call:
        output, kernel = inputs[1], result
    else:
        output, kernel = result, inputs[1]
    features = kernel.dimensions[instruction.attributes["dim_labels"].split("_")[1].index("o")] or 1
    groups = int(instruction.attributes.get("feature_group_count", 1))
    return groups, output.size // features, features // groups, kernel.size // features


def attention(instruction: Instruction, inputs: list[Tensor], rates: Rates) -> KernelWork:
    """Only the scores that the mask keeps are computed, and the backward pass takes five products for two."""
    settings = instruction.attributes.get("backend_config", "").replace('\\"', '"')
    scores = re.search(r'"intermediate_tensor_shape":\s*\{.*?"dimensions":\s*\[([^\]]*)\]', settings)
    moved = sum(tensor.bytes for tensor in (*inputs, *tensors(instruction.shape)))
    if scores is None:
        return KernelWork("attention", moved, unmodelled="cuDNN attention of an unknown form")
    *heads, queries, keys = integers(scores[1])
    window = re.search(r'"sliding_window_length":\s*"?([1-9]\d*)', settings)
    reach = min(keys, int(window[1])) if window else keys
    seen = float(reach)  # keys for the mean query
    if window or re.search(r'"mask_type":\s*"\w*CAUSAL', settings):
        seen = reach * (1 - reach / (2 * queries)) if reach <= queries else queries / 2
    flops = 2 * math.prod(heads) * queries * seen * (inputs[0].dimensions[-1] + inputs[2].dimensions[-1])
    if "Backward" in instruction.attributes["custom_call_target"]:
        flops, rate, extra = 2.5 * flops, rates.attention_backward_flops, _BACKWARD_EXTRA_KEYS
    else:
        rate, extra = rates.attention_forward_flops, _FORWARD_EXTRA_KEYS
    return KernelWork("attention", moved, flops * (1 + extra / seen) / rate, flops, "16bit")


def _product(
    kind: str, instruction: Instruction, inputs: list[Tensor], sides: tuple[int, int, int, int], rates: Rates
) -> KernelWork:
    batch, rows, columns, depth = sides
    result, dtype = tensors(instruction.shape)[0], max(inputs[:2], key=lambda t: t.bytes / (t.size or 1)).dtype
    unit, passes = _unit_and_passes(instruction, dtype)
    per_element = 8 if dtype.startswith("c") else 2
    flops = per_element * batch * rows * columns * depth
    padded = per_element * batch * _rounded(rows, _TILE) * _rounded(columns, _TILE) * _rounded(depth, _STEP)
    # A product too thin for the tensor cores goes to the plain units.
    plain = rates.flops["f64" if unit == "f64" else "f32"]
    arithmetic_s = min(passes * padded / rates.flops[unit], flops / plain)
    return KernelWork(kind, result.bytes + sum(tensor.bytes for tensor in inputs), arithmetic_s, flops, unit)


def _unit_and_passes(instruction: Instruction, dtype: str) -> tuple[ArithmeticUnit, int]:
    settings = f"{instruction.bare_attributes} {instruction.attributes.get('backend_config', '')}".lower()
    if algorithm := _ALGORITHM.search(settings):
        named: dict[str, ArithmeticUnit] = {"any_f8": "8bit", "tf32": "tf32", "f32": "f32"}
        return named.get(algorithm[1]) or unit_of(algorithm[1]), int(algorithm[2] or 1)
    unit = unit_of(dtype)
    return "f32" if unit == "tf32" and "highest" in settings else unit, 1


def _axes(instruction: Instruction, role: str) -> list[int]:
    if instruction.opcode != "custom-call":
        return integers(instruction.attributes.get(f"{role}_dims", ""))
    match = re.search(rf"{role}_dimensions\W+?\[([^\]]*)\]", instruction.attributes.get("backend_config", ""))
    return integers(match[1]) if match else []


def _rounded(side: int, step: int) -> int:
    return -(-side // step) * step
