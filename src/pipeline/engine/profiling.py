"""The measured time of each line and collective, from calls of their own under JAX's profiler."""

import collections
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

from pipeline.engine import traces
from pipeline.engine.measurement import Measurement, Profile
from pipeline.engine.traces import Operation, TraceEvent
from pipeline.hlo.collectives import exchanges
from pipeline.hlo.merged import Portion, Portions
from pipeline.hlo.module import Instruction, parse_module
from pipeline.hlo.sources import Sources
from pipeline.results.records import LineTime
from pipeline.runtime.executable import Arguments
from pipeline.runtime.process_group import ProcessGroup

_MOST_CALLS = 5
_ENOUGH_S = 2.0
_TRACED_RANKS = 8  # in the file that is kept; the times are those of all ranks


def profile(measurement: Measurement, arguments: Callable[[], Arguments], store: Callable[[bytes], str]) -> Profile:
    """Every rank calls this. Rank 0 has the times, and gives `store` a trace for Perfetto."""
    executable, ranks = measurement.executable, measurement.task.context.ranks
    calls: list[dict[Operation, float] | None] = []
    start = time.monotonic()
    while True:
        # A trace for each call keeps the restoring of donated inputs out of it.
        events = traces.trace(functools.partial(executable.run, arguments()), ranks.barrier)
        calls.append(_mean_of_devices(events, ranks, executable.mesh.size))
        if ranks.broadcast(len(calls) == _MOST_CALLS or time.monotonic() - start > _ENOUGH_S):
            break
    by_rank = ranks.gather(traces.without_noise(events) if ranks.rank < _TRACED_RANKS else [])
    if not ranks.leads:
        return Profile(None, None)
    lines, whole = None, [call for call in calls if call is not None]
    if whole and measurement.program_text:
        operations = dict.fromkeys(operation for call in whole for operation in call)
        medians = {each: statistics.median(call.get(each, 0.0) for call in whole) for each in operations}
        lines = line_times(medians, measurement.program_text, measurement.task.context.is_user_file)
    return Profile(lines, store(traces.joined(by_rank[:_TRACED_RANKS])))


def _mean_of_devices(events: list[TraceEvent], ranks: ProcessGroup, devices: int) -> dict[Operation, float] | None:
    own = traces.seconds_by_operation(events)
    means: dict[Operation, float] = collections.defaultdict(float)
    for rank in ranks.gather(None if own is None else list(own.items())):
        if rank is None:
            return None
        for operation, seconds in rank:
            means[Operation(*operation)] += seconds / devices
    return means


def line_times(seconds: Mapping[Operation, float], text: str, is_user_file: Callable[[str], bool]) -> list[LineTime]:
    """Longest first. What is no instruction of the program, such as a copy from the host, has the kind `other`."""
    index = _Index(text, is_user_file)
    instructions = {operation: index.find(operation) for operation in seconds}
    seen = set(instructions.values())
    totals: dict[tuple[str | None, str], float] = collections.defaultdict(float)
    for operation, instruction in instructions.items():
        if instruction is None:
            totals[None, "other"] += seconds[operation]
        # A loop's span covers those of its body, unless XLA made one kernel of it.
        elif seen.isdisjoint(index.inside(instruction)):
            portions, kind = index.portions_and_kind(instruction)
            for portion in portions:
                totals[portion.origin["source"], kind] += seconds[operation] * portion.share
    ranked = sorted(totals.items(), key=lambda item: -item[1])
    return [LineTime(source=source, kind=kind, time_s=time_s) for (source, kind), time_s in ranked if time_s]


class _Index:
    """A program's instructions, by the names that a trace gives them."""

    def __init__(self, text: str, is_user_file: Callable[[str], bool]) -> None:
        self._program = parse_module(text)
        self._module = text.partition(",")[0].split()[1]
        self._portions = Portions(self._program, Sources(self._program, is_user_file))
        self._exchanges = exchanges(self._program)
        computations = self._program.computations.values()
        self._by_name = {name: each for computation in computations for name, each in computation.instructions.items()}
        self._by_kernel = {re.sub(r"\W", "_", name): each for name, each in self._by_name.items()}

    def find(self, operation: Operation) -> Instruction | None:
        """Within a CUDA graph only the kernel's name tells, and only for the kernels that XLA wrote."""
        if operation.module != self._module:
            return None
        in_graph = operation.name.startswith("command_buffer")
        return self._by_kernel.get(operation.kernel) if in_graph else self._by_name.get(operation.name)

    def inside(self, instruction: Instruction) -> Iterator[Instruction]:
        for _, callee in instruction.callees:
            for inner in self._program.computations[callee].instructions.values():
                yield inner
                yield from self.inside(inner)

    def portions_and_kind(self, instruction: Instruction) -> tuple[list[Portion], str]:
        while instruction.opcode.endswith(("-done", "-update")):
            instruction = self._by_name[instruction.operands[0]]
        wrapped = self.inside(instruction) if instruction.opcode in ("async-start", "fusion") else ()
        collective = next((each for each in (instruction, *wrapped) if each in self._exchanges), None)
        if collective is None:
            return self._portions.of(instruction), "compute"
        return self._portions.of(collective), self._exchanges[collective].kind
