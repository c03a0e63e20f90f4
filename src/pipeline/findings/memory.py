"""Memory that a device holds and need not."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from pipeline.findings import inputs
from pipeline.findings.advice import advised, line_of
from pipeline.findings.diagnosis import Diagnosis, subject
from pipeline.findings.twins import replicated_state, spare_bytes
from pipeline.results.records import ArrayInfo, MemoryPart, Record, fits, needed_bytes
from pipeline.wording import counted, format_bytes

_SAME_MEMORY = 0.8
_WORTH_DONATING = 0.1  # of what a device holds of the inputs; a batch that is donated in passing is less


def wont_fit(record: Record, others: Sequence[Diagnosis]) -> Iterator[Diagnosis]:
    if fits(record) is False:
        need, limit = format_bytes(needed_bytes(record) or 0), format_bytes(record["memory"]["limit_bytes"] or 0)
        what = f"needs {need} per device on {counted(record['devices'], 'device')}, and each has {limit} to give."
    elif record["failure"] and record["failure"]["stage"] == "fitting":
        what = f"does not fit. {record['reason']}"
    else:
        return
    what, held = f"{subject(record)} {what}", record["memory"]["at_peak"]
    otherwise = "Use more devices, split the inputs that are replicated, or donate those that are updated."
    if record["memory"]["unplaced_bytes"]:
        otherwise = "The first device holds the inputs whole; place each piece on its own device."
    elif held and fits(record) is False:
        what, otherwise = f"{what} The largest part is {_named(held[0])}.", _relief(held[0], others, record)
    yield advised("wont_fit", record["source"], what, otherwise, record)


def _named(part: MemoryPart) -> str:
    if part["what"] != "temporary":
        return f"{format_bytes(part['bytes'])} of {'the input ' if part['what'] == 'input' else ''}{part['name']}"
    where = f" at {part['source']}" if part["source"] else ""
    return f"{format_bytes(part['bytes'])} of temporaries{where} ({part['name']})"


def _relief(part: MemoryPart, others: Sequence[Diagnosis], record: Record) -> str:
    causes = {"input": ["state_replicated"], "output": ["output_replicated", "donation_unused", "state_replicated"]}
    for other in others:
        at_its_line = other.code == "gathers_saved" or (other.code == "full_gather" and other.source == part["source"])
        if other.code in causes.get(part["what"], []) or (part["what"] == "temporary" and at_its_line):
            return f"Start with {other.code} at {other.source or subject(record)}."
    if part["what"] == "output":
        return "Return less, or use more devices."
    if part["what"] == "input":
        leaves = [leaf for leaf in record["inputs"] or [] if leaf["path"].startswith(part["name"])]
        spread = sum(leaf["bytes"] for leaf in leaves) / max(1, sum(map(inputs.shard_bytes, leaves)))
        if record["devices"] > 1 and spread < record["devices"] / 1.5:
            return "Split it over more of the mesh."
        return "Use more devices, or a narrower type."
    less = "give each device fewer rows at a time, with more devices or with micro-batches."
    if part["kept"]:
        return f"Compute it again with jax.checkpoint round its layer. If the layer has one, {less}"
    return f"Split it with jax.lax.with_sharding_constraint, compute it in blocks, or {less}"


def state_replicated(record: Record) -> Iterator[Diagnosis]:
    if pairs := replicated_state(record):
        state, weights = max(pairs, key=lambda pair: spare_bytes(*pair))
        source, spare = line_of("state_replicated", record), sum(spare_bytes(*pair) for pair in pairs)
        how = "whole on every device" if state["shard_shape"] == state["shape"] else "less split"
        what = (
            f"{source or subject(record)} leaves {state['path']}{_more(pairs, 'array')} {how}, though "
            f"{weights['path']}, of the same shape, is split. That costs each device {format_bytes(spare)}."
        )
        yield advised("state_replicated", source, what, "Give the state the specs of the weights, in and out.", record)


def whole_outputs(record: Record) -> list[ArrayInfo]:
    """Those that could be split."""
    collectives = record["collectives"] or []
    sums = [shape for c in collectives if c["kind"] == "all-reduce" for shape in c["result_shapes"]]
    meant = [s for c in collectives if c["pattern"] in ("tensor_parallel", "by_hand") for s in c["result_shapes"]]
    split = [leaf["shape"] for leaf in inputs.split_inputs(record)]
    rows = record["size"] or inputs.longest_split_axis(record)
    return [
        leaf
        for leaf in record["outputs"] or []
        if leaf["spec"] is not None
        and leaf["shard_shape"] == leaf["shape"]
        and (inputs.is_large(leaf["bytes"], record) or (leaf["shape"] in split and len(leaf["shape"]) > 1))
        and not inputs.is_trifle(leaf["bytes"], record)
        and not inputs.like_replicated(leaf["shape"], record)
        and math.prod(leaf["shape"]) not in map(math.prod, meant)
        # A sum over the split axis is large only beside a small input, and does not grow with it.
        and not (leaf["shape"] in sums and all(length < rows for length in leaf["shape"]))
        and math.prod(leaf["shape"]) > record["devices"]
    ]


def output_replicated(record: Record, others: Sequence[Diagnosis]) -> Iterator[Diagnosis]:
    if not (whole := whole_outputs(record)):
        return
    largest, source = max(whole, key=lambda leaf: leaf["bytes"]), line_of("output_replicated", record)
    what = (
        f"{source or subject(record)} returns all {format_bytes(largest['bytes'])} of {largest['path']}"
        f"{_more(whole, 'output')} on each of {record['devices']} devices, although its inputs are split."
    )
    causes = tuple(other for other in others if (other.code, other.source) == ("full_gather", source))
    otherwise = "Split it with OUT_SPECS (out_shardings in jax.jit), on an axis that the device count divides."
    found = advised("output_replicated", source, what, "The cause is its full_gather." if causes else otherwise, record)
    yield dataclasses.replace(found, causes=causes)


def unused_donations(record: Record) -> list[ArrayInfo]:
    unused = [leaf for leaf in record["inputs"] or [] if leaf.get("donation") == "unused"]
    return unused if sum(map(inputs.shard_bytes, unused)) >= _WORTH_DONATING * inputs.held_bytes(record) else []


def successor(donated: ArrayInfo, record: Record) -> ArrayInfo | None:
    """The output that was most likely meant to take a donated input's place, and differs from it."""
    alike = [leaf for leaf in record["outputs"] or [] if leaf["shape"] == donated["shape"]]
    differing = [o for o in alike if (o["dtype"], o["shard_shape"]) != (donated["dtype"], donated["shard_shape"])]
    return min(differing, key=lambda leaf: leaf["dtype"] != donated["dtype"], default=None)


def donation_unused(record: Record) -> Iterator[Diagnosis]:
    if not (unused := unused_donations(record)):
        return
    largest, source = max(unused, key=inputs.shard_bytes), line_of("donation_unused", record)
    output = successor(largest, record)
    if output is None:
        why, otherwise = "no output of its shape and type is left for it", "Return its new value, or do not donate it."
    elif output["dtype"] != largest["dtype"]:
        why, otherwise = f"it is {largest['dtype']} and {output['path']} is {output['dtype']}", "Give both one type."
    else:
        why, otherwise = f"{output['path']} is split another way", "Give both one spec."
    what = (
        f"{source or subject(record)} reuses nothing of the donated {largest['path']}{_more(unused, 'input')}, "
        f"{format_bytes(sum(map(inputs.shard_bytes, unused)))} on each device, because {why}."
    )
    yield advised("donation_unused", source, what, otherwise, record)


def no_saving(record: Record, others: Sequence[Diagnosis]) -> Iterator[Diagnosis]:
    need, unsharded = record["memory"]["per_device_bytes"], record["memory"]["unsharded_bytes"]
    split, total = inputs.split_inputs(record), sum(leaf["bytes"] for leaf in record["inputs"] or [])
    split_bytes = sum(leaf["bytes"] for leaf in split)
    if need is None or unsharded is None or 2 * split_bytes <= total:
        return
    # Replicated weights and their gradients can outweigh a split batch. That is no fault while the batch's share shows.
    due = split_bytes - sum(map(inputs.shard_bytes, split))
    if need < _SAME_MEMORY * unsharded or unsharded - need >= due / 2 or need - unsharded + due <= total - split_bytes:
        return
    causes = tuple(other for other in others if other.code not in ("collective_in_loop", "needless_sum"))
    # A pattern's buffers can outweigh a small model, but do not grow with the number of its layers.
    buffers = sum(c["result_bytes"] or 0 for c in record["collectives"] or [] if c["pattern"])
    temporary = next((part for part in record["memory"]["at_peak"] or [] if part["what"] == "temporary"), None)
    if causes:
        advice = f"The cause is {causes[0].code} at {causes[0].source or subject(record)}."
    elif buffers >= due / 2:
        return
    elif temporary:
        advice = f"It holds {_named(temporary)}; split them with jax.lax.with_sharding_constraint."
    else:
        advice = "Remove what it gathers or returns whole."
    message = (
        f"{subject(record)} needs {format_bytes(need)} on each of {record['devices']} devices, where one device alone "
        f"needs {format_bytes(unsharded)}, so more devices will not hold a larger problem. {advice}"
    )
    yield Diagnosis("no_memory_saving", message, record["source"], causes=causes)


def _more(found: Sequence[object], noun: str) -> str:
    return f" (and {counted(len(found) - 1, f'more {noun}')})" if len(found) > 1 else ""
