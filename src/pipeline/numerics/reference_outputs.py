"""The reference's outputs in one precision, and the rounding noise in them."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.failures import first_line
from pipeline.numerics import tolerance
from pipeline.numerics.one_device import OneDevice, is_out_of_memory
from pipeline.numerics.tolerance import Gap, Noise
from pipeline.program import perturb
from pipeline.program.dtypes import DType, epsilon, float_bits
from pipeline.runtime.outputs import Array, Output

# How often the computation is rounded differently before a result is called wrong. A ReLU near zero switches in only
# some of these runs, so a few would miss it.
_PROBES = 16
_REGROUPED = 4  # the last ones, since regrouping costs a compile
SENSITIVITY_UNITS = 256


class ReferenceOutputs:
    """`runs` are the reference and, if that is the user's own, `fn`. Both round: a sum that cancels is exact in a
    float64 reference, but not in `fn`. `room_bytes` is what a regrouped run may take; with None, a few probes must do.
    """

    def __init__(
        self,
        truth: OneDevice,
        runs: Callable[[], Sequence[OneDevice]],
        inputs: Callable[[OneDevice], list[jax.Array]],
        room_bytes: int | None,
        low_precision_step: float | None = None,
    ) -> None:
        self.truth, self._runs, self._inputs = truth, runs, inputs
        self._room_bytes = room_bytes
        self.lacked_memory = False  # for a probe, so that the noise may be larger than is known
        self.low_precision_step = low_precision_step  # the epsilon of its coarsest type under 32 bits, if any
        self._noise: dict[str, Noise] = {}
        self._probes: Counter[int] = Counter()  # by the width of the floats that they were for
        self._undisturbed: dict[OneDevice, dict[str, Array]] = {}

    @cached_property
    def outputs(self) -> list[Output]:
        return self.truth(self.arguments(self.truth))

    @cached_property
    def extents(self) -> list[Gap]:
        return [tolerance.extent(output.blocks[0].data) for output in self.outputs]

    def noise(self, path: str) -> Noise | None:
        return self._noise.get(path)

    def probe(self, dtype: DType) -> bool:
        """Learn more about the noise in the outputs of that type. False when there is no more to learn."""
        bits = self._rounding_bits(dtype)
        if bits is None or (number := self._probes[bits]) == (_PROBES if self._room_bytes else _REGROUPED):
            return False
        self._probes[bits] += 1
        regrouping = max(0, number + 1 + _REGROUPED - _PROBES)
        for run in self._runs():
            try:
                arguments = self.arguments(run, perturb_from=bits, salt=number)
                self.learn_from(run(arguments, regrouping, self._room_bytes or 0), run, bits)
            except Exception as error:  # the tolerance then stays as tight as it was
                self.lacked_memory |= is_out_of_memory(error)
                if not is_out_of_memory(error):
                    print(f"A probe of the rounding noise failed: {first_line(error)}", file=sys.stderr)
        return True

    def learn_from(self, outputs: list[Output], run: OneDevice, bits: int) -> None:
        """`outputs` differ from `run`'s own only by rounding."""
        if run not in self._undisturbed:
            undisturbed = self.outputs if run is self.truth else run(self.arguments(run))
            self._undisturbed[run] = {output.path: output.blocks[0].data for output in undisturbed}
        shapes = {output.path: output.shape for output in self.outputs if self._rounding_bits(output.dtype) == bits}
        for output in outputs:
            if shapes.get(output.path) == output.shape:
                known = self._noise.get(output.path)
                furthest = known.elements if known else np.zeros(output.blocks[0].data.shape, f"f{max(bits, 32) // 8}")
                ours, theirs = output.blocks[0].data.reshape(-1), self._undisturbed[run][output.path].reshape(-1)
                for part in tolerance.chunks(ours.size):
                    moved, most = tolerance.distance(ours[part], theirs[part]), furthest.reshape(-1)[part]
                    np.maximum(most, moved.clip(max=np.finfo(most.dtype).max), out=most, where=np.isfinite(moved))
                self._noise[output.path] = Noise(furthest)

    @cached_property
    def sensitivity(self) -> dict[str, Gap]:
        """How far each output moves with inputs SENSITIVITY_UNITS in the last place away, or one in low precision."""
        try:
            arguments = self.arguments(self.truth, perturb_from=16, salt=_PROBES, units=SENSITIVITY_UNITS)
            return tolerance.gaps(self.truth(arguments), self.outputs)
        except Exception as error:
            print(f"A probe of the rounding noise failed: {first_line(error)}", file=sys.stderr)
            return {}

    @cached_property
    def input_mass(self) -> float:
        """The sum of |x| + x^2 over the float inputs, which bounds what sums and products of them can lose."""
        return sum(float(_mass(leaf)) for leaf in self._inputs(self.truth) if float_bits(leaf.dtype))

    def arguments(
        self, run: OneDevice, perturb_from: int | None = None, salt: int = 0, units: int = 1
    ) -> list[jax.Array]:
        leaves = self._inputs(run)
        for position, leaf in enumerate(leaves if perturb_from else ()):
            # Narrower inputs are exact as far as a wider result is concerned.
            if (float_bits(leaf.dtype) or 0) >= (perturb_from or 0) and not leaf.weak_type:
                step = self.low_precision_step or units * epsilon(leaf.dtype)
                leaves[position] = perturb.perturbed(leaf, salt, step, keep_whole=position in run.exact_inputs)
        return leaves

    def _rounding_bits(self, dtype: DType) -> int | None:
        """The width of the floats whose rounding reaches an output. In low precision it flips integers too."""
        if self.low_precision_step:
            return 16
        bits = float_bits(dtype)
        return bits and (32 if self.truth.upcast else max(bits, 16))


@jax.jit
def _mass(leaf: jax.Array) -> jax.Array:
    size = jnp.nan_to_num(jnp.abs(leaf).astype(jnp.float32), posinf=0)
    return jnp.sum(size + size**2)
