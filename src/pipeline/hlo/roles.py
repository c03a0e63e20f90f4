"""What a program does with its inputs: which are weights, which it trains, and which are its data.

A `Program` tells which it trains. A strategy with a `place` has none of what is compiled, and there sizes must do.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from pipeline.hlo.flow import Flow, HloValue, is_backward, primitive, reached
from pipeline.hlo.module import integer_field
from pipeline.hlo.signature import Argument


class CompiledRoles:
    """Sets of inputs are bit masks, as in `Flow`."""

    def __init__(self, flow: Flow, arguments: Sequence[Argument], parameters: Callable[[], Iterable[int]]) -> None:
        self._arguments = arguments
        self._matmuls = [value for value in flow.values if value.is_matmul]
        self.is_model, self.matmul_count = bool(self._matmuls), len(self._matmuls)
        self.trains = any(is_backward(matmul.instruction) for matmul in self._matmuls)
        # What a program that trains nothing changes element by element and returns, such as a field.
        self.state = 0 if self.trains else union(output.views for output in flow.outputs)
        gathers = [value for value in flow.values if value.opcode == "gather" and is_float(value.operands[0])]
        lookups = [gather for gather in gathers if self.is_model and _looks_up(gather, self.state)]
        self._tables = union(lookup.operands[0].views for lookup in lookups)
        self._other_indexing = {_place(gather) for gather in gathers} - {_place(lookup) for lookup in lookups}
        self.readers = [*lookups, *self._matmuls]
        operands = [operand for matmul in self._matmuls for operand in matmul.operands]
        self.multiplied = self._tables | union(operand.views for operand in operands)  # taken as they are
        read = union(operand.depends for operand in operands)
        # An input is trained if a backward pass returns its new value or its gradient.
        returned = {output.elements for output in flow.outputs} if self.trains else set()
        sized = (n for n, a in enumerate(arguments) if {math.prod(a.shape), math.prod(a.shard_shape)} & returned)
        self.trained = read & union(1 << position for position in (self.trains and parameters()) or sized)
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
        is_indexing = name == "gather" or (name == "scatter-add" and backward)
        return bool(self._tables) and is_indexing and _place(value) not in self._other_indexing

    def is_multiplied_twice(self, operand: HloValue) -> bool:
        """As a batch is by a gradient that is written by hand: first for the prediction, then for its error."""
        return any(
            other.depends & operand.views
            for matmul in operand.users
            for other in (matmul.operands if matmul.is_matmul else ())
            if not other.views & operand.views
        )

    def feeds_a_matmul(self, value: HloValue) -> bool:
        return value in self._before_matmuls

    @functools.cached_property
    def _before_matmuls(self) -> set[HloValue]:
        return set(reached(self._matmuls, lambda value: value.operands))


def _looks_up(gather: HloValue, state: int) -> bool:
    """A table is an input as it is. Indices that a sort gives only put an array's own rows in another order."""
    table, *indices = gather.operands
    makers = reached(indices, lambda v: [] if v.opcode == "gather" or is_float(v) else v.operands)
    return table.views == table.depends & ~state != 0 and not any(
        maker.opcode == "sort" or primitive(maker.instruction) == "sort" for maker in makers
    )


def _place(value: HloValue) -> int | None:
    return integer_field(value.instruction.bare_attributes, "stack_frame_id")


def is_float(value: HloValue) -> bool:
    """Or quantised, as weights may be."""
    return value.shape.startswith(("f", "bf", "c", "s8", "u8", "s4"))


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
