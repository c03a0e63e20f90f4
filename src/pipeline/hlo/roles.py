"""What a program does with its inputs: which are weights, which it trains, and which are its data.

This reads the compiled text alone, since a strategy with a `place` has no `Program` of what is compiled.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

from pipeline.hlo.flow import Flow, HloValue, is_backward, primitive, reached
from pipeline.hlo.signature import Argument


class CompiledRoles:
    """Sets of inputs are bit masks, as in `Flow`."""

    def __init__(self, flow: Flow, arguments: Sequence[Argument]) -> None:
        self._arguments = arguments
        self._matmuls = [value for value in flow.values if value.is_matmul]
        self.is_model = bool(self._matmuls)
        self.trains = any(is_backward(matmul.instruction) for matmul in self._matmuls)
        lookups = (value for value in flow.values if value.opcode == "gather" and self.is_model)
        self._tables = union(lookup.operands[0].views for lookup in lookups if is_float(lookup.operands[0]))
        operands = [operand for matmul in self._matmuls for operand in matmul.operands]
        self.multiplied = self._tables | union(operand.views for operand in operands)  # taken as they are
        read = union(operand.depends for operand in operands)
        # An input is trained if a backward pass returns its new value or its gradient.
        returned = {output.elements for output in flow.outputs} if self.trains else set()
        sized = (n for n, a in enumerate(arguments) if {math.prod(a.shape), math.prod(a.shard_shape)} & returned)
        self.trained = read & union(1 << position for position in sized)
        self.data = read & ~self.trained
        self.takes_several_steps = any(v.views & self.trained and v.depends & self.data for v in operands)

    def among(self, inputs: int) -> list[Argument]:
        return [argument for position, argument in enumerate(self._arguments) if inputs >> position & 1]

    def weights_of(self, matmul: HloValue) -> HloValue | None:
        """Its operand that is an input as it is: a trained one, if the program trains."""
        return next((v for v in matmul.operands[::-1] if v.views & (self.trained or -1)), None)

    def is_lookup(self, value: HloValue) -> bool:
        """Part of a model's lookup in a table of weights, or of its gradient, for which XLA moves ids and rows."""
        name, backward = primitive(value.instruction), is_backward(value.instruction)
        return bool(self._tables) and (name == "gather" or (name == "scatter-add" and backward))

    def feeds_a_matmul(self, value: HloValue) -> bool:
        return value in self._before_matmuls

    @functools.cached_property
    def _before_matmuls(self) -> set[HloValue]:
        return set(reached(self._matmuls, lambda value: value.operands))


def is_float(value: HloValue) -> bool:
    """Or quantised, as weights may be."""
    return value.shape.startswith(("f", "bf", "c", "s8", "u8", "s4"))


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
