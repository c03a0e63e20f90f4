"""Work that was seen to be repeated at every call."""

from collections.abc import Iterator

from pipeline.findings.advice import advised
from pipeline.findings.diagnosis import Diagnosis, subject
from pipeline.findings.inputs import LARGE, split_inputs
from pipeline.results.records import Record
from pipeline.wording import counted, format_bytes


def recompiles(record: Record) -> Iterator[Diagnosis]:
    if compiles := record["recompiles"]:
        source = compiles[0] or record["source"]
        what = (
            f"{source or subject(record)} compiles {counted(len(compiles), 'program')} at every call, and the time "
            "includes that. JAX knows a function by its identity, so one that is made during the call is always new."
        )
        otherwise = "Define it, and any jax.jit of it, once outside the call, and pass what changes as an argument."
        yield advised("recompiles", source, what, otherwise, record)


def transfers(record: Record) -> Iterator[Diagnosis]:
    # JAX copies what a callback takes and returns, wherever the inputs lie.
    copies = [copy for copy in record["transfers"] or [] if copy["shape"] not in (record["callback_shapes"] or [])]
    moved = sum((copy["bytes"] or 0) * copy["count"] for copy in copies)
    largest = max(leaf["bytes"] for leaf in split_inputs(record) or record["inputs"] or [])
    if moved and moved >= LARGE * largest / record["processes"]:  # each process reports its own copies
        message = (
            f"{subject(record)} copies {format_bytes(moved)} to the devices at every call. Place the inputs once, "
            "with jax.device_put and the sharding that the function needs; pipeline.ops.assemble joins pieces in place."
        )
        yield Diagnosis("transfer_per_call", message, record["source"])
