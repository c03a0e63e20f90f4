"""Faults that exist only in low precision, such as an accumulator that stalls, and so vanish in an upcast program.

They show as rounding that the reference does not have. It is measured over whole leaves, where it varies little.
"""

import contextlib
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pipeline.numerics import tolerance
from pipeline.numerics.comparison import Comparison
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.program.dtypes import epsilon, float_bits, upcast_type
from pipeline.program.roles import roles
from pipeline.runtime.outputs import Array, Output

_FACTOR = 3  # two programs that round alike are about 1.4 times as far from each other as from the exact result
_PROBES = 8
_FEWEST_ELEMENTS = 4  # fewer have too wide a spread; the check for gross errors has seen them


def excess(coarse: Comparison, exact: Sequence[Output] | None) -> str | None:
    """On rank 0: what is rounded too far, if anything. `exact` is the upcast reference's result, where there is one."""
    assert coarse.answer is not None
    answer, eps = coarse.answer, epsilon(coarse.low_precision_types[0])
    own = tolerance.gaps(answer.outputs, exact) if exact else {}
    # A sum that goes from device to device is rounded at each.
    eps *= max(1, math.sqrt(coarse.executable.mesh.size) / 4)
    changes = _Changes(answer)
    for position, output in enumerate(answer.outputs):
        leaf = coarse.judgement.leaves.get(output.path)
        if leaf is None or not float_bits(output.dtype) or math.prod(output.shape) < _FEWEST_ELEMENTS:
            continue
        allowed = _FACTOR * own.get(output.path, tolerance.Gap()).length
        allowed = max(allowed, (32 if output.dtype.itemsize >= 4 else 1) * epsilon(output.dtype) * leaf.extent.length)
        if leaf.gap.length <= allowed:
            continue
        size = min(leaf.extent.length, changes.length(position))
        if leaf.gap.length > max(allowed, eps * size) and leaf.gap.length > _FACTOR * changes.noise[position]:
            what = "of its size" if size == leaf.extent.length else "of what the step changes in it"
            usual = max(allowed, eps * size, _FACTOR * changes.noise[position])
            return (
                f"{output.path} is off by {_part(leaf.gap.length, size)} {what}, where rounding such as the "
                f"reference's explains {_part(usual, size)} at most."
            )
    return None


class _Changes:
    """Each output less the input that it succeeds: beside the weights, a lost update looks like their rounding."""

    def __init__(self, answer: ReferenceOutputs) -> None:
        self._answer = answer

    @cached_property
    def _predecessors(self) -> dict[int, int]:
        with contextlib.suppress(Exception):  # it cannot be traced
            return {out: n for n, out in roles(self._answer.truth.executable.program).successors.items()}
        return {}

    @cached_property
    def _given(self) -> list[Array]:
        return self._of(None)

    def length(self, position: int) -> float:
        return tolerance.extent(self._given[position]).length

    @cached_property
    def noise(self) -> list[float]:
        """How far they move when the inputs move by one unit of the low-precision type."""
        runs = (zip(self._of(salt), self._given, strict=True) for salt in range(_PROBES))
        lengths = [[tolerance.finite_gap(*pair).length for pair in pairs] for pairs in runs]
        return list(map(max, zip(*lengths, strict=True)))

    def _of(self, salt: int | None) -> list[Array]:
        answer = self._answer
        inputs = answer.arguments(answer.truth, None if salt is None else 16, salt or 0)
        floats = {out: n for out, n in self._predecessors.items() if float_bits(inputs[n].dtype)}
        before = {out: np.array(inputs[n], upcast_type(inputs[n].dtype)) for out, n in floats.items()}
        outputs = answer.outputs if salt is None else answer.truth(inputs)
        with np.errstate(invalid="ignore"):
            return [o.blocks[0].data - before[n] if n in before else o.blocks[0].data for n, o in enumerate(outputs)]


def _part(length: float, size: float) -> str:
    return f"{100 * length / size:.3g}%" if length < size else "more than all"
