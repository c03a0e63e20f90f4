"""The lines of a collective. XLA merges those of many lines into one, which keeps only the first."""

import collections
from typing import NamedTuple

from pipeline.hlo.flow import primitive, result_shapes
from pipeline.hlo.module import HloModule, Instruction, integer_field
from pipeline.hlo.shapes import arrays_in
from pipeline.hlo.sources import Sources
from pipeline.results.records import CodeOrigin

REDUCING = ("all-reduce", "reduce-scatter")
_MERGING = (*REDUCING, "all-gather", "collective-permute")  # the arrays of an all-to-all are pieces of one
_BY_HAND = ("psum", "pmax", "pmin", "ppermute", "all_gather", "reduce_scatter")


class Portion(NamedTuple):
    origin: CodeOrigin
    bytes: int  # of the result
    share: float


class Portions:
    def __init__(self, program: HloModule, sources: Sources) -> None:
        self._sources = sources
        self._operands: dict[Instruction, list[Instruction]] = {}
        self._results: dict[Instruction, dict[int, Instruction]] = collections.defaultdict(dict)
        for computation in program.computations.values():
            known = computation.instructions
            for instruction in known.values():
                if instruction.opcode.startswith(_MERGING):
                    self._operands[instruction] = [known[name] for name in instruction.operands if name in known]
                elif instruction.opcode == "get-tuple-element" and (whole := known.get(instruction.operands[0])):
                    start = known.get(whole.operands[0], whole) if whole.opcode.endswith("-done") else whole
                    self._results[start][integer_field(instruction.bare_attributes, "index") or 0] = instruction

    def of(self, instruction: Instruction) -> list[Portion]:
        """One for each array of a merged collective, and a single one for any other instruction."""
        operands = self._operands.get(instruction, [])
        shapes = result_shapes(instruction) if len(operands) > 1 else []
        sizes = [sum(array.bytes or 0 for array in arrays_in(shape)) for shape in shapes]
        if len(sizes) != len(operands) or not sum(sizes):
            return [Portion(self._origin(instruction, instruction), 0, 1.0)]
        return [
            Portion(self._origin(instruction, self._witness(instruction, number)), size, size / sum(sizes))
            for number, size in enumerate(sizes)
        ]

    def _origin(self, instruction: Instruction, witness: Instruction) -> CodeOrigin:
        # A reduction finishes the operation before it; the others fetch data for the operation after.
        return self._sources.origin(witness, producers_first=instruction.opcode.startswith(REDUCING))

    def _witness(self, collective: Instruction, number: int) -> Instruction:
        """What takes an array out of the result often has the line of the collective that it replaced."""
        result = self._results[collective].get(number)
        # Or that of a cast, which XLA has moved before the collective to send fewer bytes.
        if result and self._sources.own_line(result) and primitive(result) != "convert_element_type":
            return result
        if primitive(collective).startswith(_BY_HAND):
            return collective
        return self._operands[collective][number] if collective.opcode.startswith(REDUCING) else result or collective
