"""A device needs more memory than it has."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, part_in_words, subject
from pipeline.findings.inputs import compiled_bytes, shard_bytes
from pipeline.findings.rules import (
    attention_scores,
    donation_unused,
    full_gather,
    gathers_saved,
    output_replicated,
    parameters_replicated,
    state_replicated,
)
from pipeline.results.origins import lines_of
from pipeline.results.records import CLOSED_OVER, MemoryPart, Record, fits, needed_bytes
from pipeline.wording import counted, format_bytes

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench

_LESS_MEMORY = 0.9  # for a fix that does not make it fit
_WORTH_SHARDING = 0.01  # of the inputs' bytes on a device
_CAUSES = {
    "input": (state_replicated.detect, parameters_replicated.detect),
    "output": (donation_unused.detect, state_replicated.detect, output_replicated.detect),
    "temporary": (gathers_saved.detect, full_gather.detect, attention_scores.detect),
}
_LEADS = {
    "recompute": "Rematerialize them in the backward pass",
    "split_inputs": "Shard the inputs that are replicated",
    "donate": "Donate the inputs that the outputs replace",
}


def detect(record: Record) -> Iterator[Diagnosis]:
    if fits(record) is False:
        need, limit = format_bytes(needed_bytes(record) or 0), format_bytes(record["memory"]["limit_bytes"] or 0)
        what = f"needs {need} per device on {counted(record['devices'], 'device')}, and each has {limit} to give."
    elif record["failure"] and record["failure"]["stage"] == "fitting":
        what = f"does not fit. {record['reason']}"
    else:
        return
    what, held = f"{subject(record)} {what}", record["memory"]["at_peak"]
    otherwise = "Use more devices, shard the inputs that are replicated, or donate those that are updated."
    if record["memory"]["unplaced_bytes"]:
        otherwise = "The first device holds all of the inputs; place each shard on its own device."
    elif held and fits(record) is False:
        what, otherwise = f"{what} The largest part is {part_in_words(held[0])}.", _advice(held[0], record)
    yield advised("wont_fit", record["source"], what, _LEADS, otherwise, record)


def _advice(part: MemoryPart, record: Record) -> str:
    if part["name"] == CLOSED_OVER:
        return "Pass them as arguments, which can be sharded."
    for cause in (cause for detect_cause in _CAUSES[part["what"]] for cause in detect_cause(record)):
        if cause.code != "full_gather" or cause.source == part["source"]:
            return f"Start with {cause.code} at {subject(record, cause.source)}."
    if part["what"] == "output":
        return "Return less, or use more devices."
    if part["what"] == "input":
        leaves = [leaf for leaf in record["inputs"] or [] if leaf["path"].startswith(part["name"])]
        shards = sum(leaf["bytes"] for leaf in leaves) / max(1, sum(map(shard_bytes, leaves)))
        if record["devices"] > 1 and shards < record["devices"] / 1.5:
            return "Shard it over more of the mesh."
        return "Use more devices, or lower precision."
    less = "give each device fewer rows at a time, with more devices or with micro-batches."
    if part["kept"]:
        return f"Rematerialize it, with jax.checkpoint around its layer. If the layer has one, {less}"
    return f"Shard it with jax.lax.with_sharding_constraint, compute it in chunks, or {less}"


def propose(bench: "Workbench") -> Iterator[Proposal]:
    def suffices(after: Record) -> bool:
        return bool(fits(after))

    def helps(after: Record) -> bool:
        return suffices(after) or compiled_bytes(after) <= _LESS_MEMORY * compiled_bytes(bench.record)

    if fits(bench.record) is False:
        fixes = itertools.chain(_rematerialized(bench), _sharded_or_donated(bench))
        yield Proposal(bench.record["source"], fixes, helps, suffices)


def _rematerialized(bench: "Workbench") -> Iterator[Fix]:
    """For the largest part of the memory, if a scan keeps it for the backward pass and has no checkpoint yet."""
    from pipeline.findings.fixes.calls import with_checkpoint
    from pipeline.program.bodies import equations

    largest, traced = next(iter(bench.record["memory"]["at_peak"] or []), None), bench.reading.equations
    if largest is None or not largest["kept"] or traced.named("remat2"):
        return
    for scan in reversed(traced.named("scan")):  # inner loops first
        spans = map(traced.span_of, equations(scan.eqn.params["jaxpr"]))
        if {scan.source, *(span.source for span in spans if span)}.intersection(lines_of(largest)):
            yield from with_checkpoint(scan, "recompute")


def _sharded_or_donated(bench: "Workbench") -> Iterator[Fix]:
    """What follows from the largest part of the memory if that is enough, and else all that specs can do."""
    from pipeline.findings.fixes.spelling import as_spec

    arguments, specs = bench.reading.arguments, bench.specs
    held, inputs = bench.record["memory"], bench.record["inputs"] or []
    if not held["at_peak"] or len(arguments) != len(inputs):
        return
    largest, excess = held["at_peak"][0], (held["per_device_bytes"] or 0) - (held["limit_bytes"] or 0)
    least = _WORTH_SHARDING * sum(argument.shard_bytes for argument in arguments)
    finer = {n: specs.finer(a.shape, a.layout) for n, a in enumerate(arguments) if a.shard_bytes >= least}
    sharded = {n: as_spec(layout) for n, layout in finer.items() if layout != arguments[n].layout}
    shapes = (str(list(arguments[n].shard_shape)).replace(" ", "") for n in sharded)
    if largest["what"] == "temporary" and not any(shape in largest["name"] for shape in shapes):
        return  # no gradient of replicated weights, so nothing that follows an input's spec
    owners = bench.reading.executable.program.argument_positions
    donated = {owner for owner, argument in zip(owners, arguments, strict=True) if argument.donated}
    undonated = [n for n in specs.successors if arguments[n].shard_bytes >= least and not arguments[n].donated]
    donate = tuple(sorted({*donated, *(owners[n] for n in undonated)})) if undonated else None
    named = {n: spec for n, spec in sharded.items() if inputs[n]["path"].startswith(largest["name"])}
    shares = {n: specs.ways(sum(arguments[n].layout, ())) / specs.ways(sum(finer[n], ())) for n in named}
    if named and sum(arguments[n].shard_bytes * (1 - share) for n, share in shares.items()) >= excess:
        yield specs.with_inputs("split_inputs", named)
    elif donate and not named and (not sharded or sum(arguments[n].shard_bytes for n in undonated) >= excess):
        yield specs.changed("donate", {}, {}, donate)
    if sharded:
        yield specs.with_inputs("split_inputs", sharded, donate)
