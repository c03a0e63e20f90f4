"""The Python stacks of a compiled program, and the frame of each that tells operations apart.

That is the frame which the fewest different stacks pass through, and of several such the innermost. The call that
starts everything is on all stacks, and a helper is on those of all its callers, so neither is chosen. The lines of a
long function that is called twice are, since each of its two callers is on more stacks than any of them.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pipeline import ownership
from pipeline.hlo.module import integer_field, unquote

_Tables = dict[str, dict[int, str]]


class CodeLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return ownership.place(self.file, self.number)


@dataclasses.dataclass(frozen=True)
class CallStack:
    lines: tuple[CodeLine, ...]  # those outside JAX, outermost first
    candidates: tuple[CodeLine, ...]  # those that can be its source


class Frames:
    def __init__(self, tables: _Tables, used: Iterable[int], is_user_file: Callable[[str], bool]) -> None:
        """`used` are the frames that instructions name."""
        self._is_user_file = functools.cache(is_user_file)
        raw = _raw_stacks(tables)
        stacks = {frame: self.stack_of(raw[frame]) for frame in used if frame in raw}
        self.stacks = {frame: stack for frame, stack in stacks.items() if stack.candidates}
        different = {stack.candidates for stack in self.stacks.values()}
        # Within a reduction's function, a stack lacks its outer frames.
        different -= {lines[start:] for lines in different for start in range(1, len(lines))}
        self._ending = collections.Counter(lines[-1] for lines in different)
        self._passing = collections.Counter(line for lines in different for line in set(lines[:-1]))

    def telling(self, stack: CallStack) -> CodeLine | None:
        if not stack.candidates:
            return None
        *callers, own = stack.candidates
        sharers = [(self._ending[own], own), *((self._passing[line], line) for line in reversed(callers))]
        return min(sharers, key=lambda pair: max(pair[0], 1))[1]

    def stack_of(self, raw: Sequence[CodeLine]) -> CallStack:
        """Of all the frames that Python had, outermost first."""
        entry = next((depth for depth, line in enumerate(raw) if ownership.is_engine(line.file)), 0)
        # What called Shardsweep is no part of the program. Of that, a test runner's frames are left out.
        callers = [line for line in raw[:entry] if self._is_user_file(line.file)]
        own_callers = [line for line in callers if not ownership.package_of(line.file)]
        traced = _without_repeats([line for line in raw[entry:] if ownership.is_outside_jax(line.file)])
        candidates = (
            [line for line in traced if self._is_user_file(line.file)]
            or [line for line in traced if ownership.is_framework(line.file)]
            or callers[-1:]
        )
        return CallStack((*(own_callers if traced else callers), *traced), tuple(candidates))


def _raw_stacks(tables: _Tables) -> dict[int, tuple[CodeLine, ...]]:
    files = {number: unquote(row) for number, row in tables.get("FileNames", {}).items()}
    locations = {}
    for number, row in tables.get("FileLocations", {}).items():
        file, line = files.get(integer_field(row, "file_name_id") or 0), integer_field(row, "line")
        if file and line:
            locations[number] = (CodeLine(file, line),)

    frames = tables.get("StackFrames", {})
    # XLA prints parent_frame_id one too high. The first frame has no parent, so it shows by how much.
    excess = integer_field(frames.get(1, ""), "parent_frame_id") or 0
    stacks: dict[int, tuple[CodeLine, ...]] = {}
    for number, row in sorted(frames.items()):  # parents come first
        parent = (integer_field(row, "parent_frame_id") or 0) - excess
        stacks[number] = stacks.get(parent, ()) + locations.get(integer_field(row, "file_location_id") or 0, ())
    return stacks


def _without_repeats(lines: Iterable[CodeLine]) -> list[CodeLine]:
    """Within a loop or a nested call, JAX gives the frames that lead to it once more for each level."""
    kept: list[CodeLine] = []
    for line in lines:
        kept.append(line)
        for length in range(1, len(kept) // 2 + 1):
            if kept[-length - 1] == line and kept[-2 * length : -length] == kept[-length:]:
                del kept[-length:]
                break
    return kept
