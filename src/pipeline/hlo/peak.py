"""The temporaries that are alive when a program needs the most memory.

XLA tells its buffer assignment only to a dump folder. The text is in the order of execution, though, so each buffer's
life can be followed in it. Padding, and the room that XLA leaves between buffers, are not seen.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from pipeline.hlo.flow import ELEMENTWISE, MOVING, Flow, HloValue, is_backward, is_forward, op_name, result_shapes
from pipeline.hlo.merged import Portions
from pipeline.hlo.module import HloComputation, HloModule, Instruction, integer_field
from pipeline.hlo.shapes import arrays_in, in_host_memory, tuple_elements
from pipeline.hlo.sources import Sources
from pipeline.results.records import CodeOrigin

_SAME_BUFFER = {"bitcast", "opt-barrier", "add-dependency"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}
_HANDLING = MOVING | {"slice", "dynamic-slice", "dynamic-update-slice"}


@dataclasses.dataclass(frozen=True)
class Temporary:
    origin: CodeOrigin
    shape: str  # "bf16[16,2048,4096]"
    bytes: int
    kept: bool  # from the forward pass, for the backward one


@dataclasses.dataclass(eq=False)
class _Buffer:
    shape: str
    bytes: int  # 0 for an input, an output, or one that takes another's place
    writer: Instruction  # the root of a fusion, if that has a name
    root: Instruction
    position: int  # among the results of a collective
    born: int
    last_used: int
    last_user: Instruction


_Buffers: TypeAlias = "_Buffer | list[_Buffers]"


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
    origins = _Origins(program, flow, sources)
    return [
        Temporary(
            origins.of(buffer),
            buffer.shape.partition("{")[0],
            buffer.bytes,
            is_forward(buffer.writer) and is_backward(buffer.last_user),
        )
        for buffer in lives.buffers
        if buffer.bytes and buffer.born <= peak <= buffer.last_used
    ]


class _Origins:
    """A buffer belongs to the line that computes its elements, however a loop or XLA has stacked or moved them."""

    def __init__(self, program: HloModule, flow: Flow, sources: Sources) -> None:
        self._sources, self._portions = sources, Portions(program, sources)
        self._values = {value.instruction: value for value in flow.values}
        self._loop_lines = {sources.own_line(loop) for loop in flow.conditions}

    def of(self, buffer: _Buffer) -> CodeOrigin:
        writer = buffer.writer
        if len(portions := self._portions.of(writer)) > 1:
            return portions[buffer.position].origin
        if not self._has_line(writer) and (value := self._values.get(buffer.root)):
            writer = self._computing(value) or writer
        # The result of a matmul that XLA left without a line is more like what takes it than like its operands.
        return self._sources.origin(writer, producers_first=writer.opcode in ELEMENTWISE)

    def _has_line(self, instruction: Instruction) -> bool:
        """What a loop does to stack and unstack its rows has the loop's line."""
        line = self._sources.own_line(instruction)
        return line is not None and line not in self._loop_lines

    def _computing(self, start: HloValue) -> Instruction | None:
        waiting, seen = [start], set()
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            if value.opcode == "dynamic-update-slice":
                waiting.append(value.operands[1])
            elif value.opcode in _HANDLING:  # of a carry, what the loop computes before what it starts with
                waiting += value.operands if value.opcode == "carry" else value.operands[:1]
            elif value.opcode not in ("parameter", "constant", "broadcast") or self._has_line(value.instruction):
                return value.instruction
        return None


class _Lives:
    def __init__(self, program: HloModule) -> None:
        self._program = program
        self.buffers: list[_Buffer] = []
        self.clock = 0

    def run(self, computation: HloComputation, arguments: Mapping[int, _Buffers] | None) -> _Buffers:
        last_users = {name: i for i in computation.instructions.values() for name in i.operands}
        known: dict[str, _Buffers] = {}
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

    def _apply(self, instruction: Instruction, operands: list[_Buffers], dying: list[_Buffers]) -> _Buffers:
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
            results = [
                self._written(instruction, n, shape, [], [], operands)
                for n, shape in enumerate(result_shapes(instruction))
            ]
            return [results[0] if len(results) == 1 else results, operands]
        roots = self._roots(instruction, callees.get("calls"))
        shapes = tuple_elements(instruction.shape) or [instruction.shape]
        results = [
            self._written(instruction, n, shape, roots[n : n + 1], dying, operands) for n, shape in enumerate(shapes)
        ]
        return results if instruction.shape.startswith("(") else results[0]

    @staticmethod
    def _roots(instruction: Instruction, fused: HloComputation | None) -> list[Instruction]:
        """The operation that writes each result."""
        if fused is None or fused.root is None:
            return [instruction]
        inside = fused.instructions
        roots = [inside[name] for name in fused.root.operands] if fused.root.opcode == "tuple" else [fused.root]
        return [inside[root.operands[0]] if root.opcode == "bitcast" else root for root in roots]

    def _written(
        self,
        instruction: Instruction,
        position: int,
        shape: str,
        roots: list[Instruction],
        dying: list[_Buffers],
        operands: list[_Buffers],
    ) -> _Buffers:
        size = _size(shape)
        writer = roots[0] if roots else instruction
        if writer.opcode in _IN_PLACE:
            for target in _leaves(operands):
                if _size(target.shape) == size:
                    target.writer = target.root = writer
                    return target
        if writer.opcode in ELEMENTWISE:  # it may write over an operand that nothing needs any more
            spent = next(
                (b for b in dying if isinstance(b, _Buffer) and b.shape == shape and b.born < self.clock), None
            )
            if spent:
                spent.last_used = self.clock - 1
                dying.remove(spent)
        named = writer if op_name(writer) else instruction
        self.buffers.append(_Buffer(shape, size, named, writer, position, self.clock, self.clock, instruction))
        return self.buffers[-1]

    def _loop(self, loop: Instruction, body: HloComputation, carry: _Buffers) -> _Buffers:
        start = self.clock
        for result in _leaves(self.run(body, {0: carry})):
            if result.born > start:
                result.bytes = 0  # written into the carry's own buffer
        self._use([carry], loop)
        return carry

    def _use(self, trees: list[_Buffers], user: Instruction) -> None:
        for buffer in _leaves(trees):
            buffer.last_used, buffer.last_user = self.clock, user


def _size(shape: str) -> int:
    return 0 if in_host_memory(shape) else sum(array.bytes or 0 for array in arrays_in(shape))


def _leaves(tree: _Buffers) -> Iterator[_Buffer]:
    if isinstance(tree, _Buffer):
        yield tree
    else:
        for branch in tree:
            yield from _leaves(branch)
