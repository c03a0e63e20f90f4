"""The line of the user's code that an instruction came from."""

import collections
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import PurePath

from pipeline.hlo.program import Instruction, Program, integer_field, unquote

_FRAME = re.compile(r"\bstack_frame_id=(\d+)")
_Edges = dict[Instruction, list[Instruction]]


class Sources:
    """Finds "loss.py:21" for the instructions of one program."""

    def __init__(self, program: Program, is_user_file: Callable[[str], bool]) -> None:
        self._program = program
        self._by_frame = _user_lines(program.tables, is_user_file)

    def of(self, instruction: Instruction, *, producers_first: bool) -> str | None:
        """Its own line. XLA leaves many collectives without one; then the line nearest along the flow of data."""
        if line := self._own(instruction):
            return line
        if not self._by_frame:
            return None
        consumer, producer, caller = (lines.get(instruction) for lines in self._borrowed)
        return (producer or consumer or caller) if producers_first else (consumer or producer or caller)

    def _own(self, instruction: Instruction) -> str | None:
        frame = _FRAME.search(instruction.bare_attributes)
        return self._by_frame.get(int(frame[1])) if frame else None

    @cached_property
    def _borrowed(self) -> list[dict[Instruction, str]]:
        """For every instruction, the line of the nearest consumer, producer and caller that has one."""
        computations = self._program.computations
        own = {}
        downstream: _Edges = collections.defaultdict(list)
        upstream: _Edges = collections.defaultdict(list)
        inside: _Edges = collections.defaultdict(list)
        for computation in computations.values():
            for instruction in computation.instructions.values():
                # Equal constants are merged, so the line of one says nothing about its other consumers.
                if instruction.opcode != "constant" and (line := self._own(instruction)):
                    own[instruction] = line
                for _, callee in instruction.callees:
                    if callee in computations:
                        inside[instruction] += computations[callee].instructions.values()
        for producer, consumer in _data_flow(self._program):
            downstream[producer].append(consumer)
            upstream[consumer].append(producer)
        return [_spread(own, edges) for edges in (upstream, downstream, inside)]


def _data_flow(program: Program) -> Iterator[tuple[Instruction, Instruction]]:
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


def _spread(own: dict[Instruction, str], edges: _Edges) -> dict[Instruction, str]:
    """One breadth-first search from all the instructions that have a line, so that the whole takes linear time."""
    lines, queue = dict(own), collections.deque(own)
    while queue:
        instruction = queue.popleft()
        for neighbour in edges.get(instruction, ()):
            if neighbour not in lines:
                lines[neighbour] = lines[instruction]
                queue.append(neighbour)
    return lines


def _user_lines(tables: dict[str, dict[int, str]], is_user_file: Callable[[str], bool]) -> dict[int, str]:
    """For each stack frame, the innermost line in a user's file at or above it."""
    paths = {number: unquote(row) for number, row in tables.get("FileNames", {}).items()}
    names = {number: PurePath(path).name for number, path in paths.items() if is_user_file(path)}
    locations = {}
    for number, row in tables.get("FileLocations", {}).items():
        name, line = names.get(integer_field(row, "file_name_id") or 0), integer_field(row, "line")
        if name and line:
            locations[number] = f"{name}:{line}"

    frames = tables.get("StackFrames", {})
    # XLA prints parent_frame_id one too high. The first frame has no parent, so it shows by how much.
    excess = integer_field(frames.get(1, ""), "parent_frame_id") or 0
    lines: dict[int, str] = {}
    for number, row in sorted(frames.items()):  # parents come first
        parent = (integer_field(row, "parent_frame_id") or 0) - excess
        if found := locations.get(integer_field(row, "file_location_id") or 0) or lines.get(parent):
            lines[number] = found
    return lines
