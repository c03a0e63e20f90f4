"""Most input bytes are sharded, yet each device needs nearly what one alone would."""

import dataclasses
from collections.abc import Iterator

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, advised, part_in_words, subject
from pipeline.findings.inputs import shard_bytes, sharded_inputs
from pipeline.findings.rules import (
    full_gather,
    gathers_saved,
    output_replicated,
    parameters_replicated,
    state_replicated,
)
from pipeline.results.records import Record
from pipeline.wording import format_bytes

_SAME_MEMORY = 0.8
_CAUSES = (
    state_replicated.detect,
    parameters_replicated.detect,
    gathers_saved.detect,
    full_gather.detect,
    output_replicated.detect,
)


def detect(record: Record) -> Iterator[Diagnosis]:
    need, unsharded = record["memory"]["per_device_bytes"], record["memory"]["unsharded_bytes"]
    leaves, total = sharded_inputs(record), sum(leaf["bytes"] for leaf in record["inputs"] or [])
    sharded = sum(leaf["bytes"] for leaf in leaves)
    if record["devices"] == 1 or need is None or unsharded is None or 2 * sharded <= total:
        return
    # Replicated weights and their gradients can outweigh a sharded batch. That is no fault while its share shows.
    due = sharded - sum(map(shard_bytes, leaves))
    if need < _SAME_MEMORY * unsharded or unsharded - need >= due / 2 or need - unsharded + due <= total - sharded:
        return
    causes = tuple(cause for detect_cause in _CAUSES for cause in detect_cause(record))
    # A pattern's buffers can outweigh a small model, but do not grow with the number of its layers.
    buffers = sum(c["result_bytes"] or 0 for c in record["collectives"] or [] if c["pattern"])
    temporary = next((part for part in record["memory"]["at_peak"] or [] if part["what"] == "temporary"), None)
    if causes:
        advice = f"The cause is {causes[0].code} at {subject(record, causes[0].source)}."
    elif buffers >= due / 2:
        return
    elif temporary:
        advice = f"It holds {part_in_words(temporary)}; shard them with jax.lax.with_sharding_constraint."
    else:
        advice = "Remove what it gathers or returns replicated."
    what = (
        f"{subject(record)} needs {format_bytes(need)} on each of {record['devices']} devices, where one device alone "
        f"needs {format_bytes(unsharded)}, so more devices will not hold a larger problem."
    )
    cost = None if causes else costs.of_memory(need - unsharded // record["devices"], record)
    diagnosis = advised("no_memory_saving", record["source"], what, {}, advice, record)
    yield dataclasses.replace(diagnosis, cost=cost, causes=causes)
