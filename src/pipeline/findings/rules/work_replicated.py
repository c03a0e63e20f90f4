"""Several devices do the same work."""

import collections
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, advised, subject, waste_of
from pipeline.findings.rules import parameters_replicated
from pipeline.findings.traffic import spelt_axes
from pipeline.hlo.executions import repeats
from pipeline.hlo.flow import ELEMENTWISE, HloValue, reached
from pipeline.results.records import CLOSED_OVER, Record, Waste
from pipeline.wording import format_bytes

if TYPE_CHECKING:
    from pipeline.findings.reading import Reading

_LEAST_SHARE, _LEAST_FLOPS = 1 / 3, 2**24
_LARGE_CONSTANTS = 0.25  # of a device's memory


def detect(record: Record) -> Iterator[Diagnosis]:
    for waste in waste_of("work_replicated", record):
        what = f"{subject(record, waste['source'])} does the same work on every device along {waste['what']}."
        cost, causes = costs.of_work(waste["amount"], waste["total"]), tuple(parameters_replicated.detect(record))
        constants = sum(part["bytes"] for part in record["memory"]["at_peak"] or [] if part["name"] == CLOSED_OVER)
        advice = f"Shard an operand of this line over {waste['what']}, as an input or with a sharding constraint."
        if costs.of_memory(constants, record)["share"] >= _LARGE_CONSTANTS:
            advice = (
                f"Each also holds {format_bytes(constants)} of closed-over arrays, which are part of the program: "
                f"pass them as arguments, sharded over {waste['what']}."
            )
        elif causes:
            advice = "Start with parameters_replicated."
        yield advised("work_replicated", waste["source"], what, {}, advice, record, cost)


def measure(reading: "Reading") -> Iterator[Waste]:
    """The floor is the whole program's arithmetic over the number of devices."""
    purposes, total = reading.purposes, 0.0
    if reading.has_sharded_constants:  # whose shardings are not followed
        return
    everything = purposes.mask(axis for axis, length in reading.mesh_shape.items() if length > 1)
    spare: dict[HloValue, float] = {}
    gathers = (
        purpose.value for purpose in purposes.of.values() if purpose.use and purpose.value.opcode == "all-gather"
    )
    of_gathers = set(reached(gathers, lambda value: value.users))  # that is `full_gather`
    for value in purposes.flow.values:
        # Data parallelism repeats the optimizer's update by design.
        is_counted = value.opcode in ELEMENTWISE and not purposes.roles.is_model
        flops = _flops(value) if value.is_matmul else value.elements * is_counted
        flops *= math.prod(repeats(loop, "body") or 1 for loop in value.loops) if flops else 0
        total += flops
        if flops and value not in of_gathers and (idle := everything & ~value.varies):
            spare[value] = flops * (1 - 1 / purposes.ways(idle))
    if (amount := sum(spare.values())) >= max(_LEAST_SHARE * total, _LEAST_FLOPS):
        origins = {value: reading.sources.origin(value.instruction, producers_first=False) for value in spare}
        by_line = collections.Counter[str | None]()
        for value, flops in spare.items():
            by_line[origins[value]["source"]] += round(flops)
        worst = max(spare, key=lambda value: (by_line[origins[value]["source"]], spare[value]))
        axes = spelt_axes(purposes.names(everything & ~worst.varies))
        yield Waste(code="work_replicated", **origins[worst], what=axes, amount=amount, total=total)


def _flops(matmul: HloValue) -> float:
    from pipeline.cost.products import flops_of

    return flops_of(matmul.instruction, [operand.shape for operand in matmul.operands])
