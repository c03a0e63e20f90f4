"""Large parameters are replicated beside sharded ones, as when a sharding rule matches nothing."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, Proposal, advised, line_of, subject
from pipeline.findings.inputs import held_bytes, is_trifle, name_of, shard_bytes
from pipeline.results.records import ArrayInfo, Record
from pipeline.wording import first_few

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench

_LEAST_OF_PARAMETERS, _LEAST_OF_INPUTS = 0.25, 0.25
_LEADS = {"split_inputs": "Shard them"}


def detect(record: Record) -> Iterator[Diagnosis]:
    parameters, _, spare = _replicated(record)
    if parameters:
        source = line_of("parameters_replicated", record)
        share = sum(leaf["bytes"] for leaf in parameters) / sum(leaf["bytes"] for leaf in _parameters(record))
        names = first_few(list(map(name_of, parameters)), 3)
        what = f"{subject(record, source)} shards some parameters, but leaves {share:.0%} of them replicated: {names}."
        otherwise = "Shard them too. If a rule goes by their names, see whether it matches."
        yield advised("parameters_replicated", source, what, _LEADS, otherwise, record, costs.of_memory(spare, record))


def propose(bench: "Workbench") -> Iterator[Proposal]:
    from pipeline.findings.fixes.spelling import as_spec

    record, inputs = bench.record, bench.record["inputs"] or []
    if held := _replicated(record)[1]:
        sharded = (bench.reading.arguments[inputs.index(leaf)] for leaf in _parameters(record))
        axes = {axis for argument in sharded for axis in argument.mesh_axes}
        layouts = {
            inputs.index(leaf): bench.specs.finer(leaf["shape"], ((),) * len(leaf["shape"]), axes) for leaf in held
        }
        fix = bench.specs.with_inputs("split_inputs", {n: as_spec(layout) for n, layout in layouts.items()})
        yield Proposal(bench.definitions.line_of("in_specs") or record["source"], [fix])


def _parameters(record: Record) -> list[ArrayInfo]:
    return [leaf for leaf in record["inputs"] or [] if leaf["parameter"] and leaf["shard_shape"]]


def _replicated(record: Record) -> tuple[list[ArrayInfo], list[ArrayInfo], int]:
    """The parameters, largest first; those with their optimizer state; and what sharding them would save a device."""
    every = _parameters(record)
    sharded = [leaf for leaf in every if leaf["shard_shape"] != leaf["shape"]]
    if not sharded:
        return [], [], 0
    ways = max(1, round(sum(leaf["bytes"] for leaf in sharded) / max(1, sum(map(shard_bytes, sharded)))))
    divisible = (leaf for leaf in every if len(leaf["shape"]) > 1 and math.prod(leaf["shape"]) % ways == 0)
    parameters = sorted((leaf for leaf in divisible if leaf["shard_shape"] == leaf["shape"]), key=lambda x: -x["bytes"])
    shapes = [leaf["shape"] for leaf in parameters]
    held = [leaf for leaf in record["inputs"] or [] if leaf["shard_shape"] == leaf["shape"] and leaf["shape"] in shapes]
    spare = round(sum(leaf["bytes"] for leaf in held) * (1 - 1 / ways))
    is_much = sum(leaf["bytes"] for leaf in parameters) >= _LEAST_OF_PARAMETERS * sum(leaf["bytes"] for leaf in every)
    matters = is_much and spare >= _LEAST_OF_INPUTS * held_bytes(record) and not is_trifle(spare, record)
    return (parameters, held, spare) if matters else ([], [], 0)
