"""The loops whose length depends on the data, for which only one iteration can be stated."""

from collections.abc import Mapping

from pipeline.hlo.executions import count_executions, repeats
from pipeline.hlo.module import HloModule, Instruction
from pipeline.hlo.sources import Sources
from pipeline.results.records import Collective, Loop


def open_loops(program: HloModule) -> list[Instruction]:
    found = [
        (computation.name, instruction)
        for computation in program.computations.values()
        for instruction in computation.instructions.values()
        if instruction.opcode == "while" and repeats(instruction, "body") is None
    ]
    executions = count_executions(program) if found else {}
    return [loop for caller, loop in found if executions[caller].count != 0]


def read_loops(
    program: HloModule,
    collectives: Mapping[Instruction, Collective],
    sources: Sources,
    seconds: Mapping[Instruction, float],
) -> list[Loop]:
    """In the order of `open_loops`. `seconds` are those predicted for an iteration."""
    loops = open_loops(program)
    executions = count_executions(program) if loops else {}
    sent: dict[Instruction | None, list[int | None]] = {loop: [] for loop in loops}
    for name, each in executions.items():
        if each.loop in sent:
            inside = (collectives[i] for i in program.computations[name].instructions.values() if i in collectives)
            sent[each.loop] += map(_iteration_bytes, inside)
    return [
        Loop(
            **sources.origin(loop, producers_first=False),
            sent_bytes=None if None in sent[loop] else sum(filter(None, sent[loop])),
            time_s=seconds.get(loop),
            iterations=None,
        )
        for loop in loops
    ]


def _iteration_bytes(collective: Collective) -> int | None:
    sent, count = collective["sent_bytes"], collective["per_iteration"]
    return None if sent is None or count is None else sent * count
