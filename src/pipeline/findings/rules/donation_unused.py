"""An input is donated, and no output reuses its buffer."""

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, and_more, line_of, subject
from pipeline.findings.inputs import held_bytes, shard_bytes
from pipeline.results.records import ArrayInfo, Record

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench
    from pipeline.program.equations import Equation

_WORTH_DONATING = 0.1  # of what a device holds of the inputs; a batch that is donated in passing is less
_LEADS = {
    "cast": "Keep the state in the dtype that you return, or return the dtype that came in",
    "split_outputs": "Shard the outputs like the inputs that they replace",
}


def detect(record: Record) -> Iterator[Diagnosis]:
    if not (unused := _unused(record)):
        return
    largest, source = max(unused, key=shard_bytes), line_of("donation_unused", record)
    output = _successor(largest, record)
    if output is None or _has_a_free_twin(largest, record):
        why, otherwise = (
            "it is never read, so JAX does not hand it over",
            "Delete it before the call, and do not pass it.",
        )
    elif output["dtype"] != largest["dtype"]:
        why, otherwise = f"it is {largest['dtype']} and {output['path']} is {output['dtype']}", "Give both one dtype."
    else:
        why, otherwise = f"{output['path']} is sharded differently", "Give both one sharding."
    what = (
        f"{subject(record, source)} reuses nothing of the donated {largest['path']}{and_more(unused, 'input')}, "
        f"because {why}."
    )
    cost = costs.of_memory(sum(map(shard_bytes, unused)), record)
    yield advised("donation_unused", source, what, _LEADS, otherwise, record, cost)


def propose(bench: "Workbench") -> Iterator[Proposal]:
    if not (unused := _unused(bench.record)):
        return
    donated = max(unused, key=lambda leaf: leaf["bytes"])
    output = _successor(donated, bench.record)
    maker = bench.maker_of(output) if output else None
    is_cast = output is not None and output["dtype"] != donated["dtype"]
    fixes = _cast(maker, donated["dtype"]) if is_cast else _like_the_inputs(bench, unused)
    yield Proposal((maker and maker.source) or bench.record["source"], fixes)


def _unused(record: Record) -> list[ArrayInfo]:
    """Where no output is left that could take its buffer, nothing is lost."""
    unused = [leaf for leaf in record["inputs"] or [] if leaf.get("donation") == "unused"]
    unused = [leaf for leaf in unused if _successor(leaf, record) or _has_a_free_twin(leaf, record)]
    return unused if sum(map(shard_bytes, unused)) >= _WORTH_DONATING * held_bytes(record) else []


def _has_a_free_twin(donated: ArrayInfo, record: Record) -> bool:
    """Whether an output of that type and sharding has no input's buffer."""

    def is_twin(leaf: ArrayInfo) -> bool:
        return (leaf["shape"], leaf["dtype"], leaf["spec"]) == (donated["shape"], donated["dtype"], donated["spec"])

    taken = sum(is_twin(leaf) for leaf in record["inputs"] or [] if leaf["donation"] == "reused")
    return sum(map(is_twin, record["outputs"] or [])) > taken


def _successor(donated: ArrayInfo, record: Record) -> ArrayInfo | None:
    """The output that was most likely meant to take a donated input's place, and differs from it."""
    alike = [leaf for leaf in record["outputs"] or [] if leaf["shape"] == donated["shape"]]
    differing = [o for o in alike if (o["dtype"], o["shard_shape"]) != (donated["dtype"], donated["shard_shape"])]
    free = [output for output in differing if _has_a_free_twin(output, record)]
    return min(free, key=lambda leaf: leaf["dtype"] != donated["dtype"], default=None)


def _like_the_inputs(bench: "Workbench", unused: list[ArrayInfo]) -> Iterator[Fix]:
    positions, specs = set(map((bench.record["inputs"] or []).index, unused)), bench.reading.executable.specs
    if any(_successor(leaf, bench.record) for leaf in unused):
        outputs = {n: specs[position] for position, n in bench.specs.successors.items() if position in positions}
        yield bench.specs.changed("split_outputs", {}, outputs)


def _cast(maker: "Equation | None", dtype: str) -> Iterator[Fix]:
    from pipeline.findings.fixes.calls import call_of, replacing

    if maker is None or (node := maker.expression) is None:
        return
    call = call_of(maker, "astype")
    if call and len(call.arguments) == 2:
        yield Fix("cast", [call.replaced(f"jnp.{dtype}", call.arguments[1])])
    elif isinstance(node, ast.BinOp):
        yield Fix("cast", [replacing(maker, node, f"({ast.unparse(node)}).astype(jnp.{dtype})")])
