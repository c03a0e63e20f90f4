"""A scan keeps every layer's gathered weights for the backward pass."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, subject
from pipeline.findings.traffic import by_line, bytes_per_call, costly
from pipeline.results.records import Collective, Record

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench
    from pipeline.hlo.purposes import Purpose

_LEADS = {"checkpoint": "Gather them again in the backward pass"}


def collectives(record: Record) -> list[Collective]:
    return costly(record, "saved")


def detect(record: Record) -> Iterator[Diagnosis]:
    for source, gathers in by_line(collectives(record)).items():
        what = f"{subject(record, source)} gathers each layer's weights, and keeps them all for the backward pass."
        cost = costs.of_memory(sum(bytes_per_call(each) - (each["result_bytes"] or 0) for each in gathers), record)
        otherwise = "Wrap the layer in jax.checkpoint, with the gather inside it."
        yield advised("gathers_saved", source, what, _LEADS, otherwise, record, cost)


def propose(bench: "Workbench") -> Iterator[Proposal]:
    for source, _, purpose in bench.largest_by_line(collectives(bench.record)):
        yield Proposal(source, _checkpointed(bench, purpose))


def _checkpointed(bench: "Workbench", purpose: "Purpose") -> Iterator[Fix]:
    from pipeline.findings.fixes.calls import with_checkpoint

    loops = purpose.value.loops
    line = bench.reading.sources.of(loops[-1], producers_first=False) if loops else None
    for scan in bench.reading.equations.named("scan"):
        if scan.source == line:
            yield from with_checkpoint(scan, "checkpoint")
