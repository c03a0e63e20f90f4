"""A large output is replicated, although the inputs are sharded."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs, inputs
from pipeline.findings.diagnosis import Diagnosis, Proposal, advised, and_more, line_of, out_specs_setting, subject
from pipeline.findings.rules import full_gather
from pipeline.results.origins import lines_of, origin_at
from pipeline.results.records import ArrayInfo, Record
from pipeline.wording import format_bytes

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench

_LEADS = {"split_outputs": "Shard the outputs"}


def detect(record: Record) -> Iterator[Diagnosis]:
    if not (replicated := _shardable(record)):
        return
    largest, source = max(replicated, key=lambda leaf: leaf["bytes"]), line_of("output_replicated", record)
    what = (
        f"{subject(record, source)} returns {largest['path']}{and_more(replicated, 'output')} replicated, "
        f"{format_bytes(largest['bytes'])} on each of {record['devices']} devices, although its inputs are sharded."
    )
    otherwise = f"Shard it with {out_specs_setting(record)}, along a dimension that the device count divides."
    gathers = full_gather.detect(record)
    if causes := tuple(each for each in gathers if source in (each.source, *lines_of(origin_at(record, each.source)))):
        otherwise = "The cause is its full_gather."
    spare = sum(leaf["bytes"] - leaf["bytes"] // record["devices"] for leaf in replicated)
    cost = None if causes else costs.of_memory(spare, record)
    diagnosis = advised("output_replicated", source, what, _LEADS, otherwise, record, cost)
    yield dataclasses.replace(diagnosis, causes=causes)


def propose(bench: "Workbench") -> Iterator[Proposal]:
    if replicated := _shardable(bench.record):
        maker = bench.maker_of(max(replicated, key=lambda leaf: leaf["bytes"]))
        yield Proposal((maker and maker.source) or bench.record["source"], bench.specs.sharding_outputs(replicated))


def _shardable(record: Record) -> list[ArrayInfo]:
    """The replicated outputs that need not be."""
    collectives = record["collectives"] or []
    sums = [shape for c in collectives if c["kind"] == "all-reduce" for shape in c["result_shapes"]]
    meant = [s for c in collectives if c["pattern"] in ("tensor_parallel", "by_hand") for s in c["result_shapes"]]
    sharded = [leaf["shape"] for leaf in inputs.sharded_inputs(record)]
    rows = record["size"] or inputs.longest_sharded_dimension(record)
    return [
        leaf
        for leaf in record["outputs"] or []
        if leaf["spec"] is not None
        and leaf["shard_shape"] == leaf["shape"]
        and (inputs.is_large(leaf["bytes"], record) or (leaf["shape"] in sharded and len(leaf["shape"]) > 1))
        and not inputs.is_trifle(leaf["bytes"], record)
        and not inputs.like_replicated(leaf["shape"], record)
        and math.prod(leaf["shape"]) not in map(math.prod, meant)
        # A sum over the sharded dimension is large only beside a small input, and does not grow with it.
        and not (leaf["shape"] in sums and all(length < rows for length in leaf["shape"]))
        and math.prod(leaf["shape"]) > record["devices"]
    ]
