"""Diagnoses, derived from a record's measurements. docs/findings.md shows each with its fix."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pipeline.analysis.points import grouped
from pipeline.sweep.records import Collective, Finding, Leaf, Record, fits, needed_bytes
from pipeline.wording import counted, format_bytes

# "Large" is relative to the largest split input, so that a small size shows what a big one would suffer. It is a
# little under half, to take in half of an array less a row.
_LARGE = 0.45
_SAME_MEMORY = 0.8

_GATHER_REMEDIES = {
    "dynamic_update": "Use pipeline.ops.update_slice.",
    ".at[": "Use pipeline.ops.at.",
    "scatter": "Use pipeline.ops.at.",
    "concatenate": "Use pipeline.ops.concatenate.",
    "pad(": "Keep the split axis a multiple of the device count; pipeline.ops.shard pads and masks.",
}
_GATHER_REMEDY = "Split an axis that this line does not work along, or write it for one shard with jax.shard_map."

SourceText = Callable[[str], str | None]


@dataclass(frozen=True)
class _Diagnosis:
    code: str
    message: str
    source: str | None


def findings(record: Record, source_text: SourceText) -> list[Finding]:
    found = [*_wrong(record), *_wont_fit(record)]
    if record["devices"] > 1 and record["inputs"]:
        found += [*_gathers(record, source_text), *_replicated_outputs(record), *_loops(record)]
        found += [*_no_saving(record), *_transfers(record)]
    return [
        Finding(
            code=diagnosis.code,
            message=diagnosis.message,
            source=diagnosis.source,
            source_text=source_text(diagnosis.source) if diagnosis.source else None,
            expected=diagnosis.code in record["expected"],
        )
        for diagnosis in found
    ]


def _wrong(record: Record) -> Iterator[_Diagnosis]:
    if record["status"] != "wrong":
        return
    reason = record["reason"] or ""
    message = f"{_subject(record)} gives a wrong result: {reason[:1].lower()}{reason[1:]} {_remedy_for_wrong(record)}"
    yield _Diagnosis("wrong_result", message, record["source"])
    if record["check"] and record["check"]["replicas_differ"]:
        message = (
            f"{_subject(record)} returns a value as replicated, but its {record['devices']} devices hold different "
            "ones, and printing it shows only the first. Combine them with psum, pmean or pmax before returning."
        )
        yield _Diagnosis("replicas_differ", message, record["source"])


def _remedy_for_wrong(record: Record) -> str:
    if record["check"] and record["check"]["tolerance"] is None:
        return "Return the same leaves, shapes and dtypes as the reference."
    if record["devices"] == 1:
        return "Nothing is split here, so compare the function itself with the reference."
    return (
        "The usual causes: dividing before the psum; summing a gradient that shard_map has already summed; a traced "
        "index beyond the end of a split axis, which pipeline.ops.update_slice gets right."
    )


def _wont_fit(record: Record) -> Iterator[_Diagnosis]:
    remedy = "Use more devices, split the inputs that are replicated, or donate those that are updated."
    if record["memory"]["unplaced_bytes"]:
        remedy = "The first device holds the inputs whole; place each piece on its own device."
    if fits(record) is False:
        need, limit = format_bytes(needed_bytes(record) or 0), format_bytes(record["memory"]["limit_bytes"] or 0)
        message = f"{_subject(record)} needs {need} per device on {counted(record['devices'], 'device')}"
        yield _Diagnosis("wont_fit", f"{message}, and each has {limit} to give. {remedy}", record["source"])
    elif record["failure"] and record["failure"]["stage"] == "fitting":
        yield _Diagnosis("wont_fit", f"{_subject(record)} does not fit. {record['reason']} {remedy}", record["source"])


def _gathers(record: Record, source_text: SourceText) -> Iterator[_Diagnosis]:
    gathers = [collective for collective in record["collectives"] or [] if _rebuilds(collective, record)]
    for source, same_line in _by_source(gathers).items():
        largest = max(same_line, key=_largest_array_bytes)
        line = (source_text(source) if source else None) or ""
        remedy = next((remedy for sign, remedy in _GATHER_REMEDIES.items() if sign in line), _GATHER_REMEDY)
        amount, group = format_bytes(_largest_array_bytes(largest)), largest["group_size"]
        if group in (record["devices"], None):
            what = f"all of {_a(amount)} array onto each of {record['devices']} devices"
        else:
            what = f"{amount} of a split array onto each of {record['devices']} devices, in groups of {group}"
        yield _Diagnosis("full_gather", f"{source or _subject(record)} gathers {what}. {remedy}", source)


def _rebuilds(collective: Collective, record: Record) -> bool:
    if collective["executions"] == 0 or collective["group_size"] == 1:
        return False
    if not _is_large(_largest_array_bytes(collective), record):
        return False
    if collective["kind"] == "all-reduce":
        # XLA also gathers by adding up copies in which each device has filled in only its own part.
        split = [leaf["shape"] for leaf in _split_inputs(record) if record["size"] in leaf["shape"]]
        whole = [shape for shape in split if shape.count(record["size"]) == 1 and not _like_replicated(shape, record)]
        return any(shape in whole for shape in collective["result_shapes"])
    return collective["kind"] == "all-gather"


def _replicated_outputs(record: Record) -> Iterator[_Diagnosis]:
    sums = [shape for c in record["collectives"] or [] if c["kind"] == "all-reduce" for shape in c["result_shapes"]]
    whole = [
        leaf
        for leaf in record["outputs"] or []
        if leaf["spec"] is not None
        and leaf["shard_shape"] == leaf["shape"]
        and _is_large(leaf["bytes"], record)
        and not _like_replicated(leaf["shape"], record)
        # A sum over the split axis is large only beside a small input, and does not grow with it.
        and not (leaf["shape"] in sums and all(length < record["size"] for length in leaf["shape"]))
        and math.prod(leaf["shape"]) > record["devices"]
    ]
    if whole:
        largest = max(whole, key=lambda leaf: leaf["bytes"])
        more = f" (and {counted(len(whole) - 1, 'more output')})" if len(whole) > 1 else ""
        message = (
            f"{_subject(record)} returns all {format_bytes(largest['bytes'])} of {largest['path']}{more} on each of "
            f"{record['devices']} devices, although its inputs are split. Split it with OUT_SPECS (out_shardings in "
            "jax.jit), on an axis that the device count divides."
        )
        yield _Diagnosis("output_replicated", message, record["source"])


def _loops(record: Record) -> Iterator[_Diagnosis]:
    repeated = [
        collective
        for collective in record["collectives"] or []
        if collective["in_loop"] and collective["executions"] not in (0, 1) and collective["group_size"] != 1
    ]
    for source, same_line in _by_source(repeated).items():
        worst = max(
            same_line, key=lambda collective: (collective["result_bytes"] or 0) * (collective["executions"] or 1)
        )
        amount = "" if worst["result_bytes"] is None else f" of {format_bytes(worst['result_bytes'])}"
        times = f"{worst['executions']:,} times a call" if worst["executions"] else "as often as the data decides"
        message = (
            f"{source or _subject(record)} runs {_a(worst['kind'])}{amount} "
            f"inside a loop, {times}. Put the loop inside jax.shard_map and communicate once after it; if every "
            "step needs it, list it in EXPECTED."
        )
        yield _Diagnosis("collective_in_loop", message, source)


def _no_saving(record: Record) -> Iterator[_Diagnosis]:
    need, unsharded = record["memory"]["per_device_bytes"], record["memory"]["unsharded_bytes"]
    split = _split_inputs(record)
    split_bytes = sum(leaf["bytes"] for leaf in split)
    if need is None or unsharded is None or 2 * split_bytes <= sum(leaf["bytes"] for leaf in record["inputs"] or []):
        return
    # Replicated weights and their gradients can outweigh a split batch. That is no fault while the batch's share shows.
    due = split_bytes - sum(_shard_bytes(leaf) for leaf in split)
    if (
        need >= _SAME_MEMORY * unsharded
        and unsharded - need < due / 2
        and need - unsharded + due > _replicated_bytes(record)
    ):
        message = (
            f"{_subject(record)} needs {format_bytes(need)} on each of {record['devices']} devices, where one device "
            f"alone needs {format_bytes(unsharded)}. Remove what it gathers or returns whole, and more devices will "
            "hold a larger problem."
        )
        yield _Diagnosis("no_memory_saving", message, record["source"])


def _transfers(record: Record) -> Iterator[_Diagnosis]:
    moved = sum((transfer["bytes"] or 0) * transfer["count"] for transfer in record["transfers"] or [])
    largest = max(leaf["bytes"] for leaf in _split_inputs(record) or record["inputs"] or [])
    if moved and moved >= _LARGE * largest / record["processes"]:  # each process reports its own copies
        message = (
            f"{_subject(record)} copies {format_bytes(moved)} to the devices at every call. Place the inputs once, "
            "with jax.device_put and the sharding that the function needs; pipeline.ops.assemble joins pieces in place."
        )
        yield _Diagnosis("transfer_per_call", message, record["source"])


def _subject(record: Record) -> str:
    return record["source"] or record["workload"]


def _a(noun: str) -> str:
    return f"{'an' if re.match(r'[aeiou8]|1[18][ .]', noun) else 'a'} {noun}"


def _split_inputs(record: Record) -> list[Leaf]:
    return [leaf for leaf in record["inputs"] or [] if leaf["shard_shape"] not in (None, leaf["shape"])]


def _replicated_bytes(record: Record) -> int:
    return sum(leaf["bytes"] for leaf in record["inputs"] or [] if leaf["shard_shape"] == leaf["shape"])


def _like_replicated(shape: list[int], record: Record) -> bool:
    """Weights, their gradients and their optimiser state are whole on every device by design."""
    return any(leaf["shape"] == leaf["shard_shape"] == shape for leaf in record["inputs"] or [])


def _is_large(count: int, record: Record) -> bool:
    split = _split_inputs(record)
    return bool(split) and count >= _LARGE * max(leaf["bytes"] for leaf in split)


def _shard_bytes(leaf: Leaf) -> int:
    return leaf["bytes"] * math.prod(leaf["shard_shape"] or leaf["shape"]) // max(1, math.prod(leaf["shape"]))


def _largest_array_bytes(collective: Collective) -> int:
    """XLA merges collectives, and many small arrays are not one large one."""
    elements = [math.prod(shape) for shape in collective["result_shapes"]] or [1]
    return (collective["result_bytes"] or 0) * max(elements) // max(1, sum(elements))


def _by_source(collectives: list[Collective]) -> dict[str | None, list[Collective]]:
    return grouped(collectives, lambda collective: collective["source"])
