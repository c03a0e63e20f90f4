"""A large sharded array is gathered onto every device."""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs, traffic
from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, fix_for, out_specs_setting, subject
from pipeline.findings.inputs import LARGE, compiled_bytes, like_replicated, sharded_inputs
from pipeline.findings.rules import collective_in_loop, state_replicated
from pipeline.results.records import Collective, Record

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench
    from pipeline.hlo.purposes import Purpose

_MORE_MEMORY = 1.5  # that a fix may cost, for sending less; the advice shows both
_LESS_MEMORY = 0.9
# These have a fix, so they count beside a much larger input too: from this part of it on.
_WORTH_A_FIX = dict.fromkeys(
    ("cumulative", "top_k", "fft", "update", "callback", "kernel", "split_again", "stepping"), 0.01
)
_WORTH_A_FIX["constraint"] = 0.0

_ANOTHER_DIMENSION = "Shard a dimension that this line does not work along, or write it per shard with jax.shard_map."
# For each use of a gathered array: why it is gathered, and what to do where no code can be given.
_USES = {
    "cumulative": (
        "cumulative reduction along a sharded dimension",
        f"For a sum, use pipeline.ops.cumsum. {_ANOTHER_DIMENSION}",
    ),
    "top_k": ("top_k of a sharded array", "Use pipeline.ops.top_k."),
    "fft": ("FFT of a sharded array", "Use pipeline.ops.fftn."),
    "sort": (
        "sort of a sharded array",
        "Shard a dimension that is not sorted; for the first few, use pipeline.ops.top_k.",
    ),
    "update": ("update of a slice of a sharded array", "Use pipeline.ops.at or pipeline.ops.update_slice."),
    "lookup": ("indexing along a sharded dimension", "Shard another dimension."),
    "scattered": (
        "a scatter's indices or updates, since XLA cannot tell that each device writes only into its own shard",
        "Use pipeline.ops.update_slice, which takes a start for each row, or write it per shard with jax.shard_map.",
    ),
    "interior": (
        "update of most of a sharded array, with values that are sharded too",
        "Compute new values for the whole array, as pipeline.ops.stencil does, and keep the old ones at its boundary "
        "with jnp.where.",
    ),
    "kernel": (
        "XLA cannot partition a custom kernel, so every device runs all of it",
        "Call the function that launches it under jax.shard_map, with check_vma=False, along a dimension whose "
        "elements it treats independently.",
    ),
    "concatenate": ("concatenation of a sharded array", "Use pipeline.ops.concatenate."),
    "callback": ("callback to the host", "Remove the callback, or call it inside jax.shard_map."),
    "constraint": ("a sharding constraint replicates it, though nothing needs that", "Remove the constraint."),
    "split_again": (
        'resharding by way of a replicated copy, XLA\'s "involuntary full rematerialization"',
        "Give both sides one sharding, or move one mesh axis at a time with jax.lax.with_sharding_constraint.",
    ),
    "stepping": ("a loop steps along a sharded dimension", "Shard another dimension."),
    "batch": (
        "XLA keeps the weights sharded and replicates the batch, though the batch is the larger",
        "Keep the activations sharded with jax.lax.with_sharding_constraint.",
    ),
    "output": ("the output is replicated", "Shard it with {}, along a dimension that the device count divides."),
}
_LEADS = {
    "ops": "With `from pipeline import ops`",
    "padded": "JAX cannot shard a dimension unevenly, so pad it, and go on with the result's `data` and `mask`",
    "per_shard": "Run it on each shard",
    "callback": "Remove the callback, or call it on each shard",
    "no_constraint": "Leave it sharded",
    "stages": "Move one mesh axis at a time",
    "pin": "So that XLA gathers the weights instead, constrain the result of each matmul to the batch's sharding",
    "loop_per_shard": "Move the loop inside `shard_map`",
    "other_axis": "Shard another dimension",
    "whole": "Every device needs all of it, so replicate it",
    "split_outputs": "Shard the outputs",
}


def collectives(record: Record) -> list[Collective]:
    others = {id(each) for each in (*collective_in_loop.collectives(record), *state_replicated.collectives(record))}
    return [each for each in traffic.unexplained(record) if id(each) not in others and _rebuilds(each, record)]


def with_their_like(record: Record) -> list[Collective]:
    return [*collectives(record), *traffic.with_excess(record, "batch")]


def _rebuilds(collective: Collective, record: Record) -> bool:
    use, part = collective["use"] or "", collective["part_of_input"] or 0.0
    if use in ("rebuilding", "unknown"):  # a migrated record knows no more
        return use == "rebuilding"
    if use in ("saved", "copies") or traffic.sends_a_trifle(collective, record):
        return False
    if use == "batch":
        return True
    if collective["kind"] == "all-gather":
        return part > 0 and part >= (_WORTH_A_FIX.get(use, LARGE) if collective["rebuilds_axis"] else LARGE)
    # XLA also gathers by adding up copies in which each device has filled in only its own shard.
    shapes = [leaf["shape"] for leaf in sharded_inputs(record) if not like_replicated(leaf["shape"], record)]
    return collective["kind"] == "all-reduce" and any(shape in shapes for shape in collective["result_shapes"])


def detect(record: Record) -> Iterator[Diagnosis]:
    for source, gathers in traffic.by_line(collectives(record)).items():
        largest = max(gathers, key=traffic.largest_array_bytes)
        why, otherwise = _USES.get(largest["use"] or "", ("a sharded array is rebuilt", _ANOTHER_DIMENSION))
        times = f", {traffic.how_often(largest)}" if largest["in_loop"] and largest["executions"] != 1 else ""
        gather = traffic.largest_in_words(gathers, record)
        what = f"{subject(record, source)}: {gather}{times}: {_cumsum(source, record) or why}."
        alike = traffic.with_excess(record, "batch") if largest["use"] == "batch" else []  # it stands for them all
        otherwise, cost = otherwise.format(out_specs_setting(record)), costs.of_traffic([*gathers, *alike], record)
        yield advised("full_gather", source, what, _LEADS, otherwise, record, cost)


def _cumsum(source: str | None, record: Record) -> str | None:
    """A collective does not say which cumulative reduction takes it, or along what; a fix has that from the trace."""
    fix = fix_for("full_gather", source, record)
    found = fix and fix["edits"] and re.match(r"ops\.cumsum\(.*, axis=(\d+),", fix["edits"][0]["new"])
    return f"cumsum along sharded dimension {found[1]}" if found else None


def propose(bench: "Workbench") -> Iterator[Proposal]:
    for source, use, purpose in bench.largest_by_line(collectives(bench.record)):
        helps = functools.partial(_helps, source, bench.record)
        yield Proposal(source, _fixes(bench, purpose, use, source), helps)


def _fixes(bench: "Workbench", purpose: "Purpose", use: str | None, source: str | None) -> Iterator[Fix]:
    from pipeline.findings.rules.full_gather import constraints, rewrites

    if use in ("accumulated", "vote"):
        yield from collective_in_loop.in_shard_map(bench)
        return
    if use in ("kernel", "scattered", "interior"):  # another sharding would only move the gather
        return
    yield from rewrites.for_gather(bench.reading, purpose, source)
    yield from constraints.for_gather(bench.reading, purpose, use)
    yield from bench.specs.resharding_inputs(purpose) if purpose.use != "output" else _sharded_output(bench, purpose)
    if use == "output":
        yield from constraints.padded(bench.reading, purpose)


def _sharded_output(bench: "Workbench", purpose: "Purpose") -> Iterator[Fix]:
    if purpose.taking and len(bench.reading.arguments) == len(bench.record["inputs"] or []):
        outputs, returned = bench.record["outputs"] or [], purpose.taking.gathered.dimensions
        yield from bench.specs.sharding_outputs([leaf for leaf in outputs if leaf["shard_shape"] == returned])


def _helps(source: str | None, before: Record, after: Record) -> bool:
    """The gather must be gone, and not just have moved to another line or become a sum."""
    old, new = (traffic.by_line(collectives(record)) for record in (before, after))
    most_bytes = compiled_bytes(before) * (_MORE_MEMORY if traffic.saves(old[source], before, after) else _LESS_MEMORY)
    return source not in new and len(new) < len(old) and compiled_bytes(after) <= most_bytes
