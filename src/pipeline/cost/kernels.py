"""Which model an instruction of the compiled program gets."""

import dataclasses
import re

from pipeline.cost import passes, products
from pipeline.cost.fusions import traffic
from pipeline.cost.rates import Rates
from pipeline.cost.work import KernelWork, bytes_of, inputs_of, operands_of, tensors
from pipeline.hlo.flow import result_shapes
from pipeline.hlo.module import HloComputation, HloModule, Instruction
from pipeline.hlo.shapes import in_host_memory

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency"}
_NO_KERNEL |= {"opt-barrier", "partition-id", "replica-id", "domain"}
_NO_KERNEL_CALLS = {"AllocateBuffer", "CreateBuffer", "Pin", "Unpin", "NopReturnToken"}
_ONE_PASS = {"copy", "transpose", "reshape", "broadcast", "convert", "slice", "concatenate", "iota", "__gpu$TopK"}
_ONE_PASS |= {"cu_threefry2x32_ffi", "rng-get-and-update-state"}
_MODELS = {"dot": products.matmul, "convolution": products.convolution, "fft": passes.fft, "sort": passes.sort}
_LIBRARY_MODELS = {
    "__cublas$gemm": products.matmul,
    "__cublas$lt$matmul": products.matmul,
    "__cublas$lt$matmul$f8": products.matmul,
}
_LIBRARY_FAMILIES = {"__cudnn$conv": products.convolution, "__cudnn$fmha": products.attention, "__cub$": passes.sort}
_LIBRARY_FAMILIES |= {"xla.gpu.ext.cub_sort": passes.sort}
_WITHOUT_MODEL = {"custom-call", "ragged-dot", "scaled-dot", "cholesky", "triangular-solve", "select-and-scatter"}


def work_of(
    instruction: Instruction, computation: HloComputation, program: HloModule, rates: Rates
) -> KernelWork | None:
    """None for an instruction that runs nothing."""
    name = _name(instruction)
    if name in _NO_KERNEL or name in _NO_KERNEL_CALLS:
        return None
    try:
        return _modelled(name, instruction, computation, program, rates)
    except (LookupError, ValueError, ZeroDivisionError):  # a form that a later XLA writes must not cost the plan
        return KernelWork(name, unmodelled=f"{name} of an unknown form")


def _modelled(
    name: str, instruction: Instruction, computation: HloComputation, program: HloModule, rates: Rates
) -> KernelWork:
    if _reaches_host(instruction, computation):
        return _host_copy(name, instruction, computation, program, rates)
    if re.search(r"python_\w*callback", name):
        return KernelWork("callback", unmodelled="a callback into Python")
    if name == "fusion":
        return _fusion(program.computations[instruction.callees[0][1]], program, rates)
    inputs = inputs_of(instruction, computation)
    families = (model for prefix, model in _LIBRARY_FAMILIES.items() if name.startswith(prefix))
    if model := _MODELS.get(name) or _LIBRARY_MODELS.get(name) or next(families, None):
        return model(instruction, inputs, rates)
    if name in _ONE_PASS:
        written = tensors(instruction.shape)[0].bytes if name == "copy" else bytes_of(instruction)
        read = written if name == "slice" else sum(tensor.bytes for tensor in inputs)
        return KernelWork("copy" if name == "copy" else "fusion", read + written)
    return KernelWork(name, unmodelled=name)


def _name(instruction: Instruction) -> str:
    opcode = instruction.opcode.removesuffix("-start")
    return instruction.attributes.get("custom_call_target", opcode).strip('"') if opcode == "custom-call" else opcode


def _reaches_host(instruction: Instruction, computation: HloComputation) -> bool:
    return any(in_host_memory(each.shape) for each in (instruction, *operands_of(instruction, computation)))


def _host_copy(
    name: str, instruction: Instruction, computation: HloComputation, program: HloModule, rates: Rates
) -> KernelWork:
    if rates.host_bandwidth is None:
        return KernelWork("host copy", unmodelled="a copy to or from the host, without target.host_bandwidth")
    if name == "fusion":
        copied = traffic(program.computations[instruction.callees[0][1]], program).bytes / 2  # read, and written
    elif name == "dynamic-update-slice":
        copied = bytes_of(operands_of(instruction, computation)[1])
    elif name in ("copy", "slice", "dynamic-slice"):
        copied = tensors(result_shapes(instruction)[0])[0].bytes
    else:
        return KernelWork(name, unmodelled=f"{name} in the host's memory")
    return KernelWork("host copy", host_s=copied / rates.host_bandwidth)


def _fusion(fused: HloComputation, program: HloModule, rates: Rates) -> KernelWork:
    """A fusion may be built round a matmul, a sort or a library's call, whose arithmetic then counts."""
    moved = traffic(fused, program)
    cores = [
        work
        for instruction in fused.instructions.values()
        if instruction.opcode in _MODELS or instruction.opcode in _WITHOUT_MODEL
        if (work := work_of(instruction, fused, program, rates))
    ]
    if not cores:
        return KernelWork("fusion", moved.bytes, moved.instructions / rates.instructions, moved.flops)
    main = max(cores, key=lambda work: work.arithmetic_s)
    return dataclasses.replace(
        main,
        bytes=max(moved.bytes, main.bytes) if main.launches > 1 else moved.bytes,
        arithmetic_s=sum(work.arithmetic_s for work in cores),
        flops=sum(work.flops for work in cores),
        unmodelled=next((work.unmodelled for work in cores if work.unmodelled), None),
    )
