"""Compiler options for the check's own programs, which run only a few times and are never timed."""

from functools import cache
from typing import Any

import jax

from pipeline.program.compilation import UNTUNED
from pipeline.runtime.executable import Executable

CompilerOptions = dict[str, Any] | None

# On the CPU most of a compile is LLVM's. Less of that leaves the partitioning as it is, and a run several times slower.
_WANTED: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_FEWEST_RUNS_IN_A_COMPILE = 30


def options_for_a_copy_of(executable: Executable) -> CompilerOptions:
    """For an upcast or regrouped copy of a program that has run."""
    if jax.default_backend() != "cpu" or executable.compile_s is None or executable.run_s is None:
        return UNTUNED
    return _known() if executable.compile_s > _FEWEST_RUNS_IN_A_COMPILE * executable.run_s else UNTUNED


def options_for_one_small_operation() -> CompilerOptions:
    return _known() if jax.default_backend() == "cpu" else UNTUNED


@cache
def _known() -> dict[str, Any]:
    """XLA refuses an option that it has dropped."""

    def accepted(option: dict[str, Any]) -> bool:
        try:
            with jax.set_mesh(None):
                jax.jit(lambda: None).lower().compile(option)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _WANTED.items() if accepted({name: value})}
