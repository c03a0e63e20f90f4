"""The line of the user's code that an instruction came from."""

import collections
import re
from collections.abc import Callable, Iterator
from functools import cached_property

from pipeline.hlo.module import HloModule, Instruction, integer_field, unquote
from pipeline.ownership import place

_FRAME = re.compile(r"\bstack_frame_id=(\d+)")
_Edges = dict[Instruction, list[Instruction]]


class Sources:
    """Finds "loss.py:21" for the instructions of one program."""

    def __init__(self, program: HloModule, is_user_file: Callable[[str], bool]) -> None:
        self._program = program
        self._by_frame = _user_lines(program.tables, is_user_file)

    def of(self, instruction: Instruction, *, producers_first: bool) -> str | None:
        """Its own line. XLA leaves many collectives without one; then the line nearest along the flow of data."""
        frame = self._own(instruction)
        if self._by_frame and (frame is None or _is_implicit_gather(instruction)):
            consumer, producer, caller = (frames.get(instruction) for frames in self._borrowed)
            if frame is None:
                frame = (producer or consumer or caller) if producers_first else (consumer or producer or caller)
            elif frame == producer:
                # JAX 0.12 labels a gather with the operation that made the array, not the one that needs it whole.
                frame = consumer or frame
        return None if frame is None else self._by_frame[frame]

    def _own(self, instruction: Instruction) -> int | None:
        """Its stack frame, if that leads to a user's file."""
        frame = _FRAME.search(instruction.bare_attributes)
        return int(frame[1]) if frame and int(frame[1]) in self._by_frame else None

    @cached_property
    def _borrowed(self) -> list[dict[Instruction, int]]:
        """For every instruction, the frame of the nearest consumer, producer and caller that has one."""
        computations = self._program.computations
        own = {}
        downstream: _Edges = collections.defaultdict(list)
        upstream: _Edges = collections.defaultdict(list)
        inside: _Edges = collections.defaultdict(list)
        for computation in computations.values():
            for instruction in computation.instructions.values():
                if _can_lend(instruction) and (frame := self._own(instruction)):
                    own[instruction] = frame
                for _, callee in instruction.callees:
                    if callee in computations:
                        inside[instruction] += computations[callee].instructions.values()
        for producer, consumer in _data_flow(self._program):
            downstream[producer].append(consumer)
            upstream[consumer].append(producer)
        return [_spread(own, edges) for edges in (upstream, downstream, inside)]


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


def _spread(own: dict[Instruction, int], edges: _Edges) -> dict[Instruction, int]:
    """One breadth-first search from all the instructions that have a frame, so that the whole takes linear time."""
    frames, queue = dict(own), collections.deque(own)
    while queue:
        instruction = queue.popleft()
        for neighbour in edges.get(instruction, ()):
            if neighbour not in frames:
                frames[neighbour] = frames[instruction]
                queue.append(neighbour)
    return frames


def _user_lines(tables: dict[str, dict[int, str]], is_user_file: Callable[[str], bool]) -> dict[int, str]:
    """For each stack frame, the innermost line in a user's file at or above it."""
    paths = {number: unquote(row) for number, row in tables.get("FileNames", {}).items()}
    names = {number: path for number, path in paths.items() if is_user_file(path)}
    locations = {}
    for number, row in tables.get("FileLocations", {}).items():
        name, line = names.get(integer_field(row, "file_name_id") or 0), integer_field(row, "line")
        if name and line:
            locations[number] = place(name, line)

    frames = tables.get("StackFrames", {})
    # XLA prints parent_frame_id one too high. The first frame has no parent, so it shows by how much.
    excess = integer_field(frames.get(1, ""), "parent_frame_id") or 0
    lines: dict[int, str] = {}
    for number, row in sorted(frames.items()):  # parents come first
        parent = (integer_field(row, "parent_frame_id") or 0) - excess
        if found := locations.get(integer_field(row, "file_location_id") or 0) or lines.get(parent):
            lines[number] = found
    return lines
