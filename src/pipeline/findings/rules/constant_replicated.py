"""Every device holds all of a closed-over array, and reads only its own shard."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, advised, subject, waste_of
from pipeline.hlo.flow import ELEMENTWISE, MOVING, reached
from pipeline.results.records import Record, Waste
from pipeline.wording import format_bytes

if TYPE_CHECKING:
    from pipeline.findings.reading import Reading

_LEAST_SHARE, _LEAST_BYTES = 0.25, 2**20  # of a device's memory


def detect(record: Record) -> Iterator[Diagnosis]:
    for waste in waste_of("constant_replicated", record):
        if (cost := costs.of_memory(round(waste["amount"]), record))["share"] >= _LEAST_SHARE:
            what = (
                f"{subject(record, waste['source'])} reads a shard of a closed-over array, {waste['what']}, but every "
                f"device holds all {format_bytes(waste['total'])} of such arrays as a part of its program."
            )
            advice = "Pass them as arguments, sharded as they are read."
            yield advised("constant_replicated", waste["source"], what, {}, advice, record, cost)


def measure(reading: "Reading") -> Iterator[Waste]:
    spare = {}
    for value in reading.purposes.flow.values:
        if value.opcode in ("constant", "parameter") and not value.depends and value.bytes >= _LEAST_BYTES:
            whole = reached([value], lambda v: [u for u in v.users if u.opcode in MOVING | ELEMENTWISE])
            takers = {user for each in whole for user in each.users if user not in whole}
            if takers and all(t.opcode == "dynamic-slice" and any(i.is_position for i in t.operands) for t in takers):
                largest = max(takers, key=lambda taker: taker.elements)
                spare[value] = value.bytes * (1 - largest.elements / value.elements), largest
    if spare:
        worst = max(spare, key=lambda value: spare[value][0])
        origin = reading.sources.origin(spare[worst][1].instruction, producers_first=False)
        amount, total = sum(size for size, _ in spare.values()), sum(value.bytes for value in spare)
        yield Waste(
            code="constant_replicated", **origin, what=worst.shape.partition("{")[0], amount=amount, total=total
        )
