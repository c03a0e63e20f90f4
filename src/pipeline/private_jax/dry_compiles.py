"""Compiling for the CPU what is only there to tell how its results are sharded, and will never run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import compiler, core, ffi
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir, pxla
from jaxlib import _jax
from jaxlib.mlir.dialects import stablehlo as hlo

from pipeline.private_jax.skeletons import skeleton_of
from pipeline.private_jax.stand_ins import LARGE_BYTES, is_stand_in

_NOT_ON_CPU = ("pallas_call", "ragged_all_to_all")  # they have a rule for every platform, which fails here
_gaps = 0  # how often zeros were put in place of something
_incomplete: dict[int, object] = {}  # modules and executables, by id
_in_full: dict[int, Callable[[], Any]] = {}  # by the id of a skeleton's executable


def is_incomplete(executable: object) -> bool:
    """It has zeros for a stand-in that it closes over, for the results of a GPU's kernel, or for all its own."""
    return id(executable) in _incomplete


def compile_with_gaps(applies: Callable[[], bool], *, for_gpu: bool) -> None:
    """Where `applies`. Machine code is left unoptimised, as only small programs run."""
    lower, compile_ = mlir.lower_jaxpr_to_module, compiler.compile_or_get_cached
    constant, analyse = mlir.get_constant_handler(ArrayImpl), pxla.MeshExecutable.cost_analysis

    def lowering(*arguments: Any, **keywords: Any) -> mlir.LoweringResult:
        if for_gpu and applies():
            _leave_out_gpu_kernels()
        before, result = _gaps, lower(*arguments, **keywords)
        if _gaps != before:
            _incomplete[id(result.module)] = result.module
        return result

    def compiling(backend: Any, module: Any, devices: Any, options: Any, *rest: Any, **keywords: Any) -> object:
        def compiled(module: Any) -> object:
            return compile_(backend, module, devices, options, *rest, **keywords)

        if not applies():
            return compiled(module)
        options.executable_build_options.debug_options.xla_backend_optimization_level = 0
        skeleton = skeleton_of(module, devices=devices.size, least_bytes=LARGE_BYTES)
        # The parts of a `custom_partitioning` are lowered only now.
        before, executable = _gaps, compiled(module if skeleton is None else skeleton)
        if skeleton is not None:
            _in_full[id(executable)] = functools.cache(lambda: compiled(module))
        if _gaps != before or is_incomplete(module) or skeleton is not None:
            _incomplete[id(executable)] = executable
        return executable

    def analysing(compiled: Any) -> object:
        """Scripts take a step's FLOPs from here."""
        in_full = _in_full.get(id(compiled.xla_executable))
        return in_full().cost_analysis() if in_full else analyse(compiled)

    def constant_or_zeros(val: Any, aval: Any) -> Any:
        return _zeros(val.aval) if applies() and is_stand_in(val) else constant(val, aval)

    mlir.lower_jaxpr_to_module, compiler.compile_or_get_cached = lowering, compiling  # type: ignore[assignment]
    pxla.MeshExecutable.cost_analysis = analysing  # type: ignore[method-assign, assignment]
    mlir.register_constant_handler(ArrayImpl, constant_or_zeros)
    if for_gpu:
        _allow_any_algorithm()


def _allow_any_algorithm() -> None:
    """The CPU lacks most, such as TF32."""
    rule = mlir._platform_specific_lowerings["cpu"][jax.lax.dot_general_p].rule

    def plain(context: Any, *operands: Any, **params: Any) -> Any:
        return rule(context, *operands, **params | {"precision": None})

    mlir.register_lowering(jax.lax.dot_general_p, plain, platform="cpu")


def _leave_out_gpu_kernels() -> None:
    """Again and again, since a script imports more of them as it goes."""
    general, on_cpu, on_gpu = mlir._lowerings, *map(mlir._platform_specific_lowerings.__getitem__, ("cpu", "cuda"))
    only_on_gpu = on_gpu.keys() - general.keys()
    doubtful = {primitive for primitive in general if primitive.name in _NOT_ON_CPU} | {ffi.ffi_call_p}
    for primitive in (only_on_gpu | doubtful) - on_cpu.keys():
        rule = functools.partial(_kernel_or_zeros, general[primitive].rule if primitive in doubtful else None)
        mlir.register_lowering(primitive, rule, platform="cpu")


def _kernel_or_zeros(rule: Callable[..., Any] | None, context: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    if rule and (params.get("interpret") or params.get("target_name") in _jax.custom_call_targets("cpu")):
        return rule(context, *operands, **params)  # type: ignore[no-any-return]
    return list(map(_zeros, context.avals_out))


def _zeros(aval: core.ShapedArray) -> Any:
    global _gaps
    _gaps += 1
    aval = core.physical_aval(aval)
    return hlo.broadcast(mlir.ir_constant(np.zeros((), aval.dtype)), mlir.dense_int_array(aval.shape))
