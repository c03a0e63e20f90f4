"""The line of the user's code that an instruction came from."""

import collections
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from pipeline.hlo.flow import op_name
from pipeline.hlo.frames import CallStack, CodeLine, Frames
from pipeline.hlo.module import HloModule, Instruction
from pipeline.hlo.scopes import scope_in
from pipeline.results.records import CodeOrigin

if TYPE_CHECKING:
    from jax.extend.core import JaxprEqn

_FRAME = re.compile(r"\bstack_frame_id=(\d+)")
_Edges = dict[Instruction, list[Instruction]]


class Sources:
    """Finds "loss.py:21", with its stack and scope, for the instructions of one program."""

    def __init__(self, program: HloModule, is_user_file: Callable[[str], bool]) -> None:
        self._program = program
        frames = {
            instruction: int(found[1])
            for computation in program.computations.values()
            for instruction in computation.instructions.values()
            if (found := _FRAME.search(instruction.bare_attributes))
        }
        self._frames = Frames(program.tables, set(frames.values()), is_user_file)
        stacks = self._frames.stacks
        self._stacks = {instruction: stacks[frame] for instruction, frame in frames.items() if frame in stacks}

    def origin(self, instruction: Instruction, *, producers_first: bool) -> CodeOrigin:
        """Its own. XLA leaves many collectives without one; then that of the nearest along the flow of data."""
        if (lender := self._lender(instruction, producers_first)) is None:
            return CodeOrigin(source=None, stack=[], scope=None)
        return self._origin(self._stacks[lender], op_name(lender))

    def origin_of_equation(self, eqn: "JaxprEqn") -> CodeOrigin:
        """For an operation that compiles to nothing."""
        frames = getattr(eqn.source_info.traceback, "frames", ())
        lines = [CodeLine(frame.file_name, frame.line_num) for frame in frames]
        return self._origin(self._frames.stack_of(lines[::-1]), f"{eqn.source_info.name_stack}/")

    def of(self, instruction: Instruction, *, producers_first: bool) -> str | None:
        """The line that holds the operation itself, as a traced equation has it. It may lie below the source."""
        lender = self._lender(instruction, producers_first)
        return str(self._stacks[lender].candidates[-1]) if lender else None

    def own_line(self, instruction: Instruction) -> CodeLine | None:
        return self._stacks[instruction].candidates[-1] if instruction in self._stacks else None

    def _origin(self, stack: CallStack, name: str) -> CodeOrigin:
        line = self._frames.telling(stack)
        return CodeOrigin(source=str(line) if line else None, stack=list(map(str, stack.lines)), scope=scope_in(name))

    def _lender(self, instruction: Instruction, producers_first: bool) -> Instruction | None:
        own = self._stacks.get(instruction)
        if not self._stacks or (own and not _is_implicit_gather(instruction)):
            return instruction if own else None
        consumer, producer, caller = (lenders.get(instruction) for lenders in self._borrowed)
        if own is None:
            return (producer or consumer or caller) if producers_first else (consumer or producer or caller)
        # JAX 0.12 labels a gather with the operation that made the array, not the one that needs it replicated.
        return consumer if consumer and producer and self._stacks[producer] is own else instruction

    @cached_property
    def _borrowed(self) -> list[dict[Instruction, Instruction]]:
        """For every instruction, the nearest consumer, producer and caller that has a stack."""
        computations = self._program.computations
        downstream: _Edges = collections.defaultdict(list)
        upstream: _Edges = collections.defaultdict(list)
        inside: _Edges = collections.defaultdict(list)
        for computation in computations.values():
            for instruction in computation.instructions.values():
                for _, callee in instruction.callees:
                    if callee in computations:
                        inside[instruction] += computations[callee].instructions.values()
        for producer, consumer in _data_flow(self._program):
            downstream[producer].append(consumer)
            upstream[consumer].append(producer)
        lenders = list(filter(_can_lend, self._stacks))
        return [_spread(lenders, edges) for edges in (upstream, downstream, inside)]


def _is_implicit_gather(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("all-gather") and "is_spmd_generated=" in instruction.bare_attributes


def _can_lend(instruction: Instruction) -> bool:
    """Equal constants are merged across lines, and the others here only repeat the frame of their operand."""
    return instruction.opcode not in ("constant", "copy", "bitcast") and not _is_implicit_gather(instruction)


def _data_flow(program: HloModule) -> Iterator[tuple[Instruction, Instruction]]:
    """(producer, consumer), through the insides of fusions, since a fusion has one line for the work of many."""
    for computation in program.computations.values():
        known = computation.instructions
        for instruction in known.values():
            operands = [known[name] for name in instruction.operands if name in known]
            callees = instruction.callees if instruction.opcode in ("fusion", "call", "async-start") else []
            callee = program.computations.get(callees[0][1]) if callees else None
            if callee is None or callee.root is None:
                yield from ((operand, instruction) for operand in operands)
                continue
            parameters = {i.tail.partition(")")[0]: i for i in callee.instructions.values() if i.opcode == "parameter"}
            yield from ((operand, parameters.get(f"({n}", instruction)) for n, operand in enumerate(operands))
            yield callee.root, instruction


def _spread(lenders: list[Instruction], edges: _Edges) -> dict[Instruction, Instruction]:
    """One breadth-first search from all the lenders, so that the whole takes linear time."""
    nearest, queue = {lender: lender for lender in lenders}, collections.deque(lenders)
    while queue:
        instruction = queue.popleft()
        for neighbour in edges.get(instruction, ()):
            if neighbour not in nearest:
                nearest[neighbour] = nearest[instruction]
                queue.append(neighbour)
    return nearest
