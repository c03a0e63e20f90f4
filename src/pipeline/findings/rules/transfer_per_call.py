"""A large array is copied to the devices at every call."""

import dataclasses
from collections.abc import Iterator

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, advised, subject
from pipeline.findings.inputs import LARGE, sharded_inputs
from pipeline.results.records import Record
from pipeline.wording import format_bytes


def detect(record: Record) -> Iterator[Diagnosis]:
    if record["devices"] == 1 or not record["inputs"]:
        return
    # JAX copies what a callback takes and returns, wherever the inputs lie.
    copies = [copy for copy in record["transfers"] or [] if copy["shape"] not in (record["callback_shapes"] or [])]
    copied = sum((copy["bytes"] or 0) * copy["count"] for copy in copies)
    largest = max(leaf["bytes"] for leaf in sharded_inputs(record) or record["inputs"])
    if copied and copied >= LARGE * largest / record["processes"]:  # each process reports its own copies
        what = f"{subject(record)} copies {format_bytes(copied)} to the devices at every call."
        advice = (
            "Place the inputs once, with jax.device_put and the sharding that the function needs; "
            "pipeline.ops.assemble joins shards in place."
        )
        diagnosis = advised("transfer_per_call", record["source"], what, {}, advice, record)
        yield dataclasses.replace(diagnosis, cost=costs.of_copies(copied, record))
