"""The right answer, computed on one device by rank 0, and the rounding noise in it."""

import dataclasses
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.hlo.memory import compiled_memory
from pipeline.worker import perturb, tolerance
from pipeline.worker.inputs import Inputs, is_key
from pipeline.worker.outputs import Array, Output
from pipeline.worker.program import Program
from pipeline.worker.stock import Stock
from pipeline.worker.tolerance import Noise
from pipeline.worker.trouble import first_line
from pipeline.worker.workload import Workload

# How often the computation is rounded differently before a result is called wrong. A ReLU near zero switches in only
# some of these runs, so a few would miss it.
_PROBES = 16
_REGROUPED_EVERY = 4  # regrouping costs a compile
# The memory of a reference that cannot be compiled, as a multiple of its inputs.
_EAGER_FACTOR = 3


class _OneDevice:
    """A function of the inputs on one device: compiled if it can be traced, else called with NumPy arrays."""

    def __init__(self, workload: Workload, inputs: Inputs, device: jax.Device, fn: Callable[..., Any]) -> None:
        donate = () if fn is workload.reference else workload.single.donate
        strategy = dataclasses.replace(workload.single, fn=fn, out_specs=None, donate=donate)
        self.program = Program(strategy, inputs, [device])
        self._regrouped: dict[int, Callable[..., Any]] = {}
        try:
            with warnings.catch_warnings():
                # A reference that asks for float64 should get it, which without X64 only NumPy can give.
                warnings.filterwarnings("error", "Explicitly requested dtype" if fn is workload.reference else "$^")
                self.program.compile(self.program.abstract_arguments())
        except Exception as error:  # if it is broken, the call will say so
            print(f"On one device this cannot be traced, so it runs eagerly: {first_line(error)}", file=sys.stderr)
        memory = compiled_memory(self.program.compiled) if self.program.compiled else None
        self.compiled_bytes = memory.total if memory else None
        self.output_bytes = memory.outputs if memory else inputs.total_bytes

    def __call__(self, arguments: tuple[Any, ...], regrouping: int = 0) -> list[Output]:
        with self.program.in_mesh():
            if self.program.compiled is None:
                return self.program.outputs(self._eagerly(arguments, widen=regrouping > 0))
            if not regrouping:
                return self.program.outputs(self.program.call(*arguments))
            if regrouping not in self._regrouped:
                regrouped = perturb.regrouped(self.program.strategy.fn, pieces=2 + 2 * regrouping, salt=regrouping)
                self._regrouped[regrouping] = jax.jit(regrouped)
            # A GPU multiplies float32 matrices in TF32 or not, depending on their shapes.
            usual = jax.config.values["jax_default_matmul_precision"]
            with jax.default_matmul_precision("highest" if regrouping == 2 else usual):
                return self.program.outputs(self._regrouped[regrouping](*arguments))

    def _eagerly(self, arguments: tuple[Any, ...], *, widen: bool) -> Any:
        def on_host(leaf: jax.Array) -> Any:
            if is_key(leaf.dtype):
                return leaf
            # NumPy's sums cannot be regrouped from here; their error shows against double precision instead.
            return np.array(leaf, np.float64 if widen and leaf.dtype == np.float32 else leaf.dtype)

        try:
            return self.program.strategy.fn(*jax.tree.map(on_host, arguments))
        except AttributeError:  # such as `.at`, which only JAX's arrays have
            return self.program.strategy.fn(*arguments)


class Reference:
    def __init__(self, workload: Workload, inputs: Inputs, device: jax.Device, stock: Stock) -> None:
        self._workload, self._inputs, self._device, self._stock = workload, inputs, device, stock
        self._noise: dict[str, Noise] = {}
        self._probes: Counter[int] = Counter()  # by the width of the floats that they were for
        self._answers: dict[_OneDevice, dict[str, Array]] = {}

    @cached_property
    def unsharded(self) -> _OneDevice:
        return _OneDevice(self._workload, self._inputs, self._device, self._workload.single.fn)

    @cached_property
    def _truth(self) -> _OneDevice:
        given = self._workload.reference
        return self.unsharded if given is None else _OneDevice(self._workload, self._inputs, self._device, given)

    def prepare_inputs(self) -> None:
        self._stock.prepare(Program(self._workload.single, self._inputs, [self._device]))

    @cached_property
    def device_bytes(self) -> int:
        running = self._truth.compiled_bytes or _EAGER_FACTOR * self._inputs.total_bytes
        return max(running, self._stock.making_bytes(self._truth.program))

    @property
    def host_bytes(self) -> int:
        """For the answer, a sharded result, a probe's result and the noise."""
        return 4 * self._truth.output_bytes

    @cached_property
    def outputs(self) -> list[Output]:
        return self._truth(self._arguments(self._truth))

    def noise(self, path: str) -> Noise | None:
        return self._noise.get(path)

    def probe(self, bits: int) -> bool:
        """Learn more about the noise in the outputs of that width. False when there is no more to learn."""
        number = self._probes[bits]
        if number == _PROBES:
            return False
        self._probes[bits] += 1
        regrouping = number // _REGROUPED_EVERY + 1 if number % _REGROUPED_EVERY == 1 else 0
        # Both round: a sum that cancels is exact in a float64 reference, but not in `fn`.
        for run in dict.fromkeys((self._truth, self.unsharded)):
            try:
                self._compare(run, bits, run(self._arguments(run, nudge_from=bits, salt=number), regrouping))
            except Exception as error:  # the tolerance then stays as tight as it was
                print(f"A probe of the rounding noise failed: {first_line(error)}", file=sys.stderr)
        return True

    @cached_property
    def input_mass(self) -> float:
        """The sum of |x| + x^2 over the float inputs, which bounds what sums and products of them can lose."""
        floats = [x for x in self._stock.placed(self._truth.program) if perturb.float_bits(x.dtype)]
        return sum(float(_mass(leaf)) for leaf in floats)

    def _arguments(self, run: _OneDevice, nudge_from: int | None = None, salt: int = 0) -> tuple[Any, ...]:
        spare = self.device_bytes + self._inputs.total_bytes <= self._stock.room_bytes
        leaves = jax.tree.leaves(self._stock.for_call(run.program, spare=spare))
        if nudge_from is None:
            return self._inputs.tree(leaves)
        if not spare:
            self._stock.keep_only()  # so that each leaf is freed as it is replaced
        for position, leaf in enumerate(leaves):
            # Narrower inputs are exact as far as a wider result is concerned.
            if (perturb.float_bits(leaf.dtype) or 0) >= max(nudge_from, 16) and not leaf.weak_type:
                leaves[position] = perturb.nudged(leaf, np.uint32(salt + 1))
        return self._inputs.tree(leaves)

    def _compare(self, run: _OneDevice, bits: int, outputs: list[Output]) -> None:
        if run not in self._answers:
            undisturbed = self.outputs if run is self._truth else run(self._arguments(run))
            self._answers[run] = {output.path: output.blocks[0].data for output in undisturbed}
        shapes = {output.path: output.shape for output in self.outputs if perturb.float_bits(output.dtype) == bits}
        for output in outputs:
            if shapes.get(output.path) == output.shape:
                moved = tolerance.distance(output.blocks[0].data, self._answers[run][output.path])
                moved = np.where(np.isfinite(moved), moved, 0).astype(np.float64 if bits == 64 else np.float32)
                known = self._noise.get(output.path)
                self._noise[output.path] = Noise.of(np.asarray(np.maximum(moved, known.elements) if known else moved))


@jax.jit
def _mass(leaf: jax.Array) -> jax.Array:
    size = jnp.nan_to_num(jnp.abs(leaf).astype(jnp.float32), posinf=0)
    return jnp.sum(size + size**2)
