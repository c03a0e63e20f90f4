"""Optimizer state is less sharded than the weights that it belongs to."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, Proposal, advised, and_more, line_of, subject
from pipeline.findings.optimizer_state import replicated_state, spare_bytes
from pipeline.findings.traffic import costly
from pipeline.results.records import Collective, Record

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench

_LEADS = {"like_weights": "Shard the state like the weights"}


def detect(record: Record) -> Iterator[Diagnosis]:
    if pairs := replicated_state(record):
        state, weights = max(pairs, key=lambda pair: spare_bytes(*pair))
        source, spare = line_of("state_replicated", record), sum(spare_bytes(*pair) for pair in pairs)
        how = "replicated" if state["shard_shape"] == state["shape"] else "partly replicated"
        what = (
            f"{subject(record, source)} leaves {state['path']}{and_more(pairs, 'array')} {how}, though "
            f"{weights['path']}, of the same shape, is sharded."
        )
        otherwise = "Give the state the shardings of the weights, in and out."
        yield advised("state_replicated", source, what, _LEADS, otherwise, record, costs.of_memory(spare, record))


def collectives(record: Record) -> list[Collective]:
    """Those that gather the state's new values."""
    if not (gathers := costly(record, "output", "other")):
        return []
    sizes = {math.prod(state["shard_shape"] or []) for state, _ in replicated_state(record)}
    return [gather for gather in gathers if sizes & set(map(math.prod, gather["result_shapes"]))]


def propose(bench: "Workbench") -> Iterator[Proposal]:
    record, specs = bench.record, bench.reading.executable.specs
    if pairs := replicated_state(record):
        position = {leaf["path"]: number for number, leaf in enumerate(record["inputs"] or [])}
        inputs = {position[state["path"]]: specs[position[weights["path"]]] for state, weights in pairs}
        source = bench.definitions.line_of("in_specs") or record["source"]
        yield Proposal(source, [bench.specs.with_inputs("like_weights", inputs)])
