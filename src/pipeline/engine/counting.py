"""How often the loops whose length depends on the data ran in a call, from a trace of JAX's profiler."""

from collections.abc import Callable
from dataclasses import replace

from pipeline.engine import traces
from pipeline.engine.measurement import Measurement
from pipeline.hlo.collectives import exchanges
from pipeline.hlo.loops import open_loops
from pipeline.hlo.module import HloModule, parse_module
from pipeline.results.records import Collective, Loop

_LONGEST_CALL_S = 2.0  # the trace of a longer one would be cut short, after taking gigabytes


def with_counted_loops(m: Measurement, call: Callable[[], object]) -> Measurement:
    """Every rank calls this. It takes one more call, and so is done only where such a loop sends something."""
    compilation, ranks = m.compilation, m.task.context.ranks
    loops = (compilation.loops if compilation else None) or []
    is_wanted = any(loop["sent_bytes"] != 0 for loop in loops) and (m.executable.run_s or 0) < _LONGEST_CALL_S
    if not ranks.broadcast(is_wanted):
        return m
    if not (compilation and compilation.text and ranks.leads):
        call()
        return m
    program = parse_module(compilation.text)
    runs = _runs(program, traces.runs_by_operation(_traced(call)))
    home = {i: each.name for each in program.computations.values() for i in each.instructions.values()}
    collectives: list[Collective] = [
        collective | {"counted": runs[home[instruction]] if collective["per_iteration"] else None}
        for instruction, collective in zip(exchanges(program), compilation.collectives or [], strict=True)
    ]
    counted: list[Loop] = [
        loop | {"iterations": runs[dict(instruction.callees)["body"]]}
        for instruction, loop in zip(open_loops(program), loops, strict=True)
    ]
    return replace(m, compilation=replace(compilation, collectives=collectives, loops=counted))


def _traced(call: Callable[[], object]) -> list[traces.TraceEvent]:
    started: list[bool] = []
    try:
        return traces.trace(call, lambda: started.append(True))
    except RuntimeError:
        if started:
            raise
    call()  # the user's own profiler is running, and the other ranks wait for this call
    return []


def _runs(program: HloModule, seen: dict[str, int]) -> dict[str, int | None]:
    """Of each computation. An instruction may take several kernels, or none."""
    runs = {
        name: min((seen[each] for each in computation.instructions if each in seen), default=None)
        for name, computation in program.computations.items()
    }
    for computation in program.computations.values():
        for instruction in computation.instructions.values():
            callees = dict(instruction.callees)
            if instruction.opcode == "async-start":
                runs[callees["calls"]] = runs[computation.name]
            elif instruction.opcode == "while" and runs[callees["condition"]] and runs[callees["body"]] is None:
                runs[callees["body"]] = 0
    return runs
