"""A function of the inputs on one device: compiled if it can be traced, else called with NumPy arrays."""

import contextlib
import math
import sys
import warnings
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property

import jax
import numpy as np

from pipeline.failures import first_line
from pipeline.numerics.check_options import options_for_a_copy_of
from pipeline.program import regroup
from pipeline.program.compilation import UNTUNED
from pipeline.program.dtypes import Precision, is_key, is_low_precision
from pipeline.program.upcast import Upcast, low_precision_types
from pipeline.program.uses import Uses
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


@contextlib.contextmanager
def needing_float64(needed: bool) -> Iterator[None]:
    """A reference that asks for float64 should get it, which without X64 only NumPy can give. So its trace fails."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Explicitly requested dtype" if needed else "$^")
        yield


class OneDevice:
    too_big = False  # it ran out of memory, whatever the estimate
    obstacle: str | None = None  # why it can be neither compiled nor called

    def __init__(self, executable: Executable, upcast: Upcast | None = None) -> None:
        self.executable, self.upcast = executable, upcast
        self._upcast: dict[Hashable, OneDevice] = {}
        memory = executable.memory(executable.compiled) if executable.compiled else None
        self.compiled_bytes = memory.total if memory else None
        self.output_bytes = memory.outputs if memory else executable.inputs.total_bytes

    @classmethod
    def of(cls, executable: Executable, *, wants_float64: bool) -> "OneDevice":
        executable.options, too_big, obstacle = UNTUNED, False, None
        try:
            with needing_float64(wants_float64):
                executable.compile()
        except Exception as error:  # if it is broken, the call will say so
            too_big = is_out_of_memory(error)
            if not too_big and executable.definition.function is None:
                obstacle = first_line(error)
            elif not too_big and not wants_float64:  # a `reference` may well be NumPy
                print(f"On one device this cannot be traced, so it runs eagerly: {first_line(error)}", file=sys.stderr)
        made = cls(executable)
        made.too_big, made.obstacle = too_big, obstacle
        return made

    @cached_property
    def low_precision_types(self) -> set[Precision]:
        if self.executable.compiled or self.too_big:
            return low_precision_types(self.executable.program.jaxpr)
        return {leaf.dtype for leaf in self.executable.inputs.leaves if is_low_precision(leaf.dtype)}

    @cached_property
    def exact_inputs(self) -> Collection[int]:
        """Those for which it may matter that they are whole numbers."""
        with contextlib.suppress(Exception):
            return Uses(self.executable.program.jaxpr).exact
        return range(len(self.executable.leaves))

    def upcast_by(self, upcast: Upcast) -> "OneDevice":
        if upcast.key not in self._upcast:
            real = self.executable
            executable = Executable.of(upcast.apply(real.program, inputs=True), real.inputs, real.mesh)
            executable.options = options_for_a_copy_of(real)
            executable.compile()
            self._upcast[upcast.key] = OneDevice(executable, upcast)
        return self._upcast[upcast.key]

    def __call__(self, leaves: Sequence[jax.Array], regrouping: int = 0, room_bytes: float = math.inf) -> list[Output]:
        real = self.executable
        if real.compiled is None:
            with real.in_mesh():
                return real.outputs(self._eagerly(leaves, in_float64=regrouping > 0))
        if not regrouping:
            return real.outputs(real.run(tuple(leaves)))
        memory = self._regrouped.memory(self._regrouped.compiled) if self._regrouped.compiled else None
        if memory and memory.total > room_bytes:  # a host would end the process, and not raise
            raise MemoryError
        return real.outputs(self._regrouped.run((*leaves, np.uint32(2 + 2 * regrouping))))

    @cached_property
    def _regrouped(self) -> Executable:
        real = self.executable
        regrouped = Executable.of(regroup.regroup(real.program.without_donation()), real.inputs, real.mesh)
        regrouped.options = real.options if self.upcast else options_for_a_copy_of(real)
        regrouped.compile()
        return regrouped

    def _eagerly(self, leaves: Sequence[jax.Array], *, in_float64: bool) -> object:
        def on_host(leaf: jax.Array) -> object:
            if is_key(leaf.dtype):
                return leaf
            # NumPy's sums cannot be regrouped from here; their error shows against double precision instead.
            wider = in_float64 and (leaf.dtype == np.float32 or is_low_precision(leaf.dtype))
            return np.array(leaf, np.float64 if wider else leaf.dtype)

        function = self.executable.definition.function
        assert function is not None
        try:
            return function(list(map(on_host, leaves)))
        except AttributeError:  # such as `.at`, which only JAX's arrays have
            return function(leaves)
