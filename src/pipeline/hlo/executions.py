"""How often each computation runs in one call of the program."""

import dataclasses
import graphlib
import re

from pipeline.hlo.module import HloModule, Instruction

_TRIP_COUNT = re.compile(r'"known_trip_count":\s*\{\s*(?:"n":\s*"?(\d+)"?\s*)?\}')
_CALLED_ONCE = {"call", "fusion", "async"}


@dataclasses.dataclass(frozen=True)
class Executions:
    count: int | None  # None where it depends on data, or on a caller that is not understood
    in_loop: bool
    loop: Instruction | None = None  # the nearest around it whose length depends on data
    per_iteration: int | None = None  # of that loop


def count_executions(program: HloModule) -> dict[str, Executions]:
    """For each computation, the sum over the places that call it."""
    calls: dict[str, list[tuple[str, Instruction, str]]] = {name: [] for name in program.computations}
    for computation in program.computations.values():
        for instruction in computation.instructions.values():
            for role, callee in instruction.callees:
                if callee in calls:
                    calls[callee].append((computation.name, instruction, role))

    executions = {program.entry: Executions(1, in_loop=False)}
    callers = {callee: [caller for caller, _, _ in sites] for callee, sites in calls.items()}
    for name in graphlib.TopologicalSorter(callers).static_order():
        counts = [_product(executions[caller].count, repeats(site, role)) for caller, site, role in calls[name]]
        known = [count for count in counts if count is not None]
        in_loop = any(executions[caller].in_loop or site.opcode == "while" for caller, site, _ in calls[name])
        count = sum(known) if known and known == counts else None
        # XLA gives each loop and branch a computation of its own.
        within = _within(executions[calls[name][0][0]], *calls[name][0][1:]) if len(counts) == 1 else (None, None)
        executions.setdefault(name, Executions(count, in_loop, *within))
    return executions


def _within(caller: Executions, site: Instruction, role: str) -> tuple[Instruction | None, int | None]:
    if site.opcode == "while" and repeats(site, role) is None:
        return site, 1
    return caller.loop, _product(caller.per_iteration, repeats(site, role))


def repeats(site: Instruction, role: str) -> int | None:
    """Runs of the callee for one run of the instruction. A conditional's branch has no static count."""
    if site.opcode.removesuffix("-start") in _CALLED_ONCE:
        return 1
    if site.opcode != "while":
        return None
    match = _TRIP_COUNT.search(site.attributes.get("backend_config", "").replace('\\"', '"'))
    if match is None:
        return None
    trips = int(match[1] or 0)  # protobuf's JSON may leave out a zero
    return trips + 1 if role == "condition" else trips


def _product(outer: int | None, inner: int | None) -> int | None:
    if outer == 0 or inner == 0:
        return 0
    return None if outer is None or inner is None else outer * inner
