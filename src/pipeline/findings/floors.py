"""The least that each collective would have to send. A pattern excuses no more than that."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.hlo import excess
from pipeline.hlo.excess import Excess
from pipeline.hlo.flow import HloValue, op_name, primitive
from pipeline.program.equations import CONSTRAINTS
from pipeline.program.shifts import SHIFTS, shifts_of
from pipeline.results.records import Collective

if TYPE_CHECKING:
    from pipeline.findings.reading import Reading

_MOVES = ("collective-permute", "all-to-all")


def add_floors(reading: "Reading") -> None:
    """Sets `excess` and `needed` of the collectives that have any."""
    purposes, flow = reading.purposes, reading.purposes.flow
    pairs = [(collective, purpose) for collective, purpose in reading.collectives if purpose]
    moves = [
        pair for pair in pairs if pair[1].value.opcode in _MOVES and pair[1].pattern not in ("by_hand", "embedding")
    ]
    exchanges = [v for _, p in moves if p.value.opcode == "all-to-all" for v in flow.of_collective[p.value.instruction]]
    found = excess.of_moves(exchanges, flow)
    if found and reading.equations.named(*CONSTRAINTS):  # which may well ask for an input's move
        found = {value: each for value, each in found.items() if each.cause != "inputs_differ"}
    found |= _of_shifts(reading, [(collective, purpose.value) for collective, purpose in moves])
    for collective, purpose in pairs:
        values = flow.of_collective[purpose.value.instruction]
        own = {
            value: each
            for value in values
            if (each := found.get(value) or purposes.excess.get(value))
            or (each := excess.of_sum(value, flow, on_gpu=reading.is_for_gpus))
        }
        if own and (total := sum(value.bytes for value in values)):
            collective["excess"] = own[max(own, key=lambda value: value.bytes)].cause
            collective["needed"] = 1 - sum(value.bytes * (1 - each.needed) for value, each in own.items()) / total


def _of_shifts(reading: "Reading", moves: list[tuple[Collective, HloValue]]) -> Iterator[tuple[HloValue, Excess]]:
    """The halo is one floor for all the lines of a stencil, since the compiler may pay for one line at another."""
    lines = {
        value: reading.sources.of(value.instruction, producers_first=False)
        for _, value in moves
        # A move that the compiler adds has no name, or that of the input which it moves.
        if primitive(value.instruction) in SHIFTS or "/" not in op_name(value.instruction)
    }
    if not lines or (graph := reading.graph) is None:
        return
    shifts = shifts_of(graph, [argument.layout for argument in reading.arguments], reading.mesh_shape)
    of_halos = shifts.shifting - shifts.cutting - shifts.other
    halos = [(collective, value) for collective, value in moves if value in lines and lines[value] in of_halos]
    sent = sum(costs.sent(each) for each, _ in halos)
    causes = {value: Excess("cut", 0) for value, line in lines.items() if line in shifts.cutting}
    if 0 < shifts.halo_bytes < sent:
        causes |= {value: Excess("halo", shifts.halo_bytes / sent) for _, value in halos}
    for value, cause in causes.items():
        yield from ((each, cause) for each in reading.purposes.flow.of_collective[value.instruction])
