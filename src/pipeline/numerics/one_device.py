"""A function of the inputs on one device: compiled if it can be traced, else called with NumPy arrays."""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from pipeline.failures import first_line
from pipeline.hlo.memory import compiled_memory
from pipeline.numerics.check_options import options_for_a_copy_of
from pipeline.program import perturb
from pipeline.program.upcast import Dtype, Widening, is_narrow, narrow_types, wide_type
from pipeline.runtime.executable import Executable
from pipeline.runtime.inputs import UNTUNED, is_key
from pipeline.runtime.outputs import Output

_PRODUCTS: dict[int, perturb.Products] = {2: "exact", 3: "tf32"}  # by regrouping


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


class OneDevice:
    too_big = False  # it ran out of memory, whatever the estimate

    def __init__(self, program: Executable, widening: Widening | None = None) -> None:
        self.program, self.widening = program, widening
        self._regrouped: dict[perturb.Products, Callable[..., Any]] = {}
        memory = compiled_memory(program.compiled) if program.compiled else None
        self.compiled_bytes = memory.total if memory else None
        self.output_bytes = memory.outputs if memory else program.inputs.total_bytes

    @classmethod
    def of(cls, program: Executable, *, wants_float64: bool) -> "OneDevice":
        program.options, too_big = UNTUNED, False
        try:
            with warnings.catch_warnings():
                # A reference that asks for float64 should get it, which without X64 only NumPy can give.
                warnings.filterwarnings("error", "Explicitly requested dtype" if wants_float64 else "$^")
                program.compile(program.abstract_arguments())
        except Exception as error:  # if it is broken, the call will say so
            if not (too_big := is_out_of_memory(error)) and not wants_float64:  # a `reference` may well be NumPy
                print(f"On one device this cannot be traced, so it runs eagerly: {first_line(error)}", file=sys.stderr)
        made = cls(program)
        made.too_big = too_big
        return made

    @cached_property
    def narrow_types(self) -> set[Dtype]:
        traced = self.program.traced if self.program.compiled or self.too_big else None
        given = {leaf.dtype for leaf in self.program.inputs.leaves if is_narrow(leaf.dtype)}
        return narrow_types(traced.jaxpr) if traced else given

    def widened(self, widening: Widening) -> "OneDevice":
        """It takes widened inputs, so that they can be nudged by less than their own type allows."""
        real = self.program
        assert real.traced is not None
        fn = widening.traced(real.traced.jaxpr, real.traced.out_tree)
        program = Executable(dataclasses.replace(real.strategy, fn=fn, donate=()), real.inputs, real.devices)
        program.options = options_for_a_copy_of(real)
        program.compile(jax.tree.map(lambda x: x.update(dtype=wide_type(x.dtype)), program.abstract_arguments()))
        return OneDevice(program, widening)

    def __call__(self, arguments: tuple[Any, ...], regrouping: int = 0) -> list[Output]:
        with self.program.in_mesh():
            if self.program.compiled is None:
                return self.program.outputs(self._eagerly(arguments, widen=regrouping > 0))
            if not regrouping:
                return self.program.outputs(self.program.run(arguments))
            # A GPU multiplies float32 matrices in TF32 or not, depending on their shapes.
            products = _PRODUCTS.get(regrouping) if perturb.has_tf32() and not self.widening else None
            if products not in self._regrouped:
                options = self.program.options if self.widening else options_for_a_copy_of(self.program)
                regrouped = perturb.regrouped(self.program.strategy.fn, products)
                self._regrouped[products] = jax.jit(regrouped, compiler_options=options)
            return self.program.outputs(self._regrouped[products](np.uint32(2 + 2 * regrouping), *arguments))

    def _eagerly(self, arguments: tuple[Any, ...], *, widen: bool) -> Any:
        def on_host(leaf: jax.Array) -> Any:
            if is_key(leaf.dtype):
                return leaf
            # NumPy's sums cannot be regrouped from here; their error shows against double precision instead.
            wider = widen and (leaf.dtype == np.float32 or is_narrow(leaf.dtype))
            return np.array(leaf, np.float64 if wider else leaf.dtype)

        try:
            return self.program.strategy.fn(*jax.tree.map(on_host, arguments))
        except AttributeError:  # such as `.at`, which only JAX's arrays have
            return self.program.strategy.fn(*arguments)
