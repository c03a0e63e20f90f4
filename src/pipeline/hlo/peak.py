"""The temporaries that are alive when a program needs the most memory.

XLA tells its buffer assignment only to a dump folder. The text is in the order of execution, though, so each buffer's
life can be followed in it. Padding, and the room that XLA leaves between buffers, are not seen.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from pipeline.hlo.flow import ELEMENTWISE, Flow, is_backward, is_forward, maker, op_name, result_shapes
from pipeline.hlo.module import Computation, HloModule, Instruction, integer_field
from pipeline.hlo.shapes import arrays_in, tuple_elements
from pipeline.hlo.sources import Sources

_SAME_BUFFER = {"bitcast", "opt-barrier", "add-dependency"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}


@dataclasses.dataclass(frozen=True)
class Temporary:
    source: str | None
    shape: str  # "bf16[16,2048,4096]"
    bytes: int
    kept: bool  # from the forward pass, for the backward one


@dataclasses.dataclass(eq=False)
class _Buffer:
    shape: str
    bytes: int  # 0 for an input, an output, or one that takes another's place
    writer: Instruction
    born: int
    last_used: int
    last_user: Instruction


_Tree: TypeAlias = "_Buffer | list[_Tree]"


def temporaries_at_peak(program: HloModule, flow: Flow, sources: Sources) -> list[Temporary]:
    lives = _Lives(program)
    for output in _leaves(lives.run(program.computations[program.entry], None)):
        output.bytes = 0
    changes = [0] * (lives.clock + 2)
    for buffer in lives.buffers:
        changes[buffer.born] += buffer.bytes
        changes[buffer.last_used + 1] -= buffer.bytes
    totals = list(itertools.accumulate(changes))
    peak = totals.index(max(totals))
    # A stack that a loop fills belongs to the line that computes its rows.
    rows = {v.instruction: maker(v.operands[1]).instruction for v in flow.values if v.opcode == "dynamic-update-slice"}
    found = []
    for buffer in lives.buffers:
        if buffer.bytes and buffer.born <= peak <= buffer.last_used:
            writer = rows.get(buffer.writer, buffer.writer)
            source, shape = sources.of(writer, producers_first=True), buffer.shape.partition("{")[0]
            found.append(
                Temporary(source, shape, buffer.bytes, is_forward(buffer.writer) and is_backward(buffer.last_user))
            )
    return found


class _Lives:
    def __init__(self, program: HloModule) -> None:
        self._program = program
        self.buffers: list[_Buffer] = []
        self.clock = 0

    def run(self, computation: Computation, arguments: Mapping[int, _Tree] | None) -> _Tree:
        last_users = {name: i for i in computation.instructions.values() for name in i.operands}
        known: dict[str, _Tree] = {}
        for name, instruction in computation.instructions.items():
            self.clock += 1
            if instruction.opcode == "parameter" and arguments is not None:
                known[name] = arguments.get(int(instruction.tail[1 : instruction.tail.index(")")]), [])
            elif instruction.opcode in ("parameter", "constant"):
                known[name] = []
            else:
                names = [operand for operand in instruction.operands if operand in known]
                dying = [known[operand] for operand in names if last_users[operand] is instruction]
                known[name] = self._apply(instruction, [known[operand] for operand in names], dying)
        return known[computation.root.name] if computation.root else []

    def _apply(self, instruction: Instruction, operands: list[_Tree], dying: list[_Tree]) -> _Tree:
        opcode = instruction.opcode
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            whole, index = operands[0], integer_field(instruction.bare_attributes, "index") or 0
            return whole[index] if isinstance(whole, list) and index < len(whole) else whole
        if opcode in _SAME_BUFFER:
            return operands[0]
        self._use(operands, instruction)
        if opcode.endswith("-done"):
            return operands[0][0] if isinstance(operands[0], list) and operands[0] else []
        callees = {role: self._program.computations[name] for role, name in instruction.callees}
        if opcode == "while":
            return self._loop(instruction, callees["body"], operands[0])
        if opcode == "call":
            return self.run(callees["to_apply"], dict(enumerate(operands)))
        if opcode == "conditional":
            branches = [self._program.computations[name] for _, name in instruction.callees]
            return [self.run(branch, {0: given}) for branch, given in zip(branches, operands[1:], strict=False)][-1]
        if opcode.endswith("-start"):  # it holds on to its operands until it is done
            results = [self._written(instruction, shape, [], [], operands) for shape in result_shapes(instruction)]
            return [results[0] if len(results) == 1 else results, operands]
        roots = self._roots(instruction, callees.get("calls"))
        shapes = tuple_elements(instruction.shape) or [instruction.shape]
        results = [
            self._written(instruction, shape, roots[n : n + 1], dying, operands) for n, shape in enumerate(shapes)
        ]
        return results if instruction.shape.startswith("(") else results[0]

    @staticmethod
    def _roots(instruction: Instruction, fused: Computation | None) -> list[Instruction]:
        """The operation that writes each result."""
        if fused is None or fused.root is None:
            return [instruction]
        inside = fused.instructions
        roots = [inside[name] for name in fused.root.operands] if fused.root.opcode == "tuple" else [fused.root]
        return [inside[root.operands[0]] if root.opcode == "bitcast" else root for root in roots]

    def _written(
        self, instruction: Instruction, shape: str, roots: list[Instruction], dying: list[_Tree], operands: list[_Tree]
    ) -> _Tree:
        size = _size(shape)
        writer = roots[0] if roots else instruction
        if writer.opcode in _IN_PLACE:
            for target in _leaves(operands):
                if _size(target.shape) == size:
                    target.writer = writer
                    return target
        if writer.opcode in ELEMENTWISE:  # it may write over an operand that nothing needs any more
            spent = next(
                (b for b in dying if isinstance(b, _Buffer) and b.shape == shape and b.born < self.clock), None
            )
            if spent:
                spent.last_used = self.clock - 1
                dying.remove(spent)
        named = writer if op_name(writer) else instruction
        self.buffers.append(_Buffer(shape, size, named, self.clock, self.clock, instruction))
        return self.buffers[-1]

    def _loop(self, loop: Instruction, body: Computation, carry: _Tree) -> _Tree:
        start = self.clock
        for result in _leaves(self.run(body, {0: carry})):
            if result.born > start:
                result.bytes = 0  # written into the carry's own buffer
        self._use([carry], loop)
        return carry

    def _use(self, trees: list[_Tree], user: Instruction) -> None:
        for buffer in _leaves(trees):
            buffer.last_used, buffer.last_user = self.clock, user


def _size(shape: str) -> int:
    return sum(array.bytes or 0 for array in arrays_in(shape))


def _leaves(tree: _Tree) -> Iterator[_Buffer]:
    if isinstance(tree, _Buffer):
        yield tree
    else:
        for branch in tree:
            yield from _leaves(branch)
