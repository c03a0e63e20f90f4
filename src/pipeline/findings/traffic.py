"""Communication that can be avoided. A collective that belongs to a pattern is never a finding."""

import math
import re
from collections.abc import Iterator

from pipeline.analysis.selection import grouped
from pipeline.findings.advice import advised
from pipeline.findings.diagnosis import Diagnosis, subject
from pipeline.findings.inputs import LARGE, is_trifle, like_replicated, split_inputs
from pipeline.findings.twins import replicated_state
from pipeline.results.records import Collective, Record
from pipeline.wording import format_bytes, listed

_ANOTHER_AXIS = "Split an axis that this line does not work along, or write it for one shard with jax.shard_map."
# For each use of a gathered array: the end of the sentence, and what to do where no code can be given.
_GATHERED = {
    "cumulative": (", to accumulate along a split axis", f"For a sum, use pipeline.ops.cumsum. {_ANOTHER_AXIS}"),
    "top_k": (", for top_k", "Use pipeline.ops.top_k."),
    "fft": (", for an FFT", "Use pipeline.ops.fftn."),
    "sort": (", to sort it", "Split an axis that is not sorted; for the first few, use pipeline.ops.top_k."),
    "update": (", to write into a part of it", "Use pipeline.ops.at or pipeline.ops.update_slice."),
    "lookup": (", to index along its split axis", "Split another axis."),
    "concatenate": (", to join it to another", "Use pipeline.ops.concatenate."),
    "callback": (", for a callback to the host", "Remove the callback, or call it inside jax.shard_map."),
    "constraint": (", as its sharding constraint asks, though nothing needs it whole", "Remove the constraint."),
    "split_again": (
        ', only to split it another way: XLA\'s "involuntary full rematerialization"',
        "Give both sides one layout, or move one mesh axis at a time with jax.lax.with_sharding_constraint.",
    ),
    "stepping": (", because a loop steps along its split axis", "Split another axis."),
    "batch": (
        ": XLA keeps the weights split and the batch whole, though the batch is the larger",
        "Keep them split with jax.lax.with_sharding_constraint.",
    ),
    "output": (", to return it whole", "Split the output with OUT_SPECS, on an axis that the device count divides."),
}
# These have a remedy, so they count beside a much larger input too: from this part of it on.
_WORTH_A_REMEDY = dict.fromkeys(("cumulative", "top_k", "fft", "update", "callback", "split_again", "stepping"), 0.01)
_WORTH_A_REMEDY["constraint"] = 0.0
_IN_LOOP = {
    "accumulated": (
        ", and the loop only adds up or collects the results",
        "Put the loop inside jax.shard_map, and sum once after it.",
    ),
    "vote": (", only to agree on when to stop", "Put the loop inside jax.shard_map, so that each device stops alone."),
    "stepping": (", to fetch each step's part of a split axis", "Split an axis that the loop does not step along."),
}
# Uses of which nothing more is known.
_DECIDING: dict[str | None, str | None] = {
    "rebuilding": "full_gather",
    "repeating": "collective_in_loop",
    "unknown": None,
}
_ANY_LOOP = "Put the loop inside jax.shard_map and communicate once after it, unless every step needs the result."


class Faults:
    """Which finding each of a record's collectives is."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._state_sizes = {math.prod(state["shard_shape"] or []) for state, _ in replicated_state(record)}

    def code_of(self, collective: Collective) -> str | None:
        use, record = collective["use"], self._record
        if collective["executions"] == 0 or collective["group_size"] == 1 or collective["pattern"]:
            return None
        is_repeated = collective["in_loop"] and collective["executions"] != 1
        if use in _DECIDING:
            return _DECIDING[use]
        if is_repeated and use in _IN_LOOP and collective["kind"] == "all-reduce":
            return "collective_in_loop"
        if is_trifle(largest_array_bytes(collective) * (collective["executions"] or 1), record):
            return None
        if use in ("saved", "copies"):
            return "gathers_saved" if use == "saved" else "needless_sum"
        if use in ("output", "other") and self._state_sizes & set(map(math.prod, collective["result_shapes"])):
            return "state_replicated"
        return "full_gather" if self._rebuilds(collective) else None

    def _rebuilds(self, collective: Collective) -> bool:
        if collective["kind"] != "all-gather":
            return collective["use"] == "batch" or self._adds_up_an_input(collective)
        use, part = collective["use"] or "", collective["part_of_input"] or 0.0
        least = _WORTH_A_REMEDY.get(use, LARGE) if collective["rebuilds_axis"] else LARGE
        return use == "batch" or (part > 0 and part >= least)

    def _adds_up_an_input(self, collective: Collective) -> bool:
        """XLA also gathers by adding up copies in which each device has filled in only its own part."""
        record = self._record
        whole = [leaf["shape"] for leaf in split_inputs(record) if not like_replicated(leaf["shape"], record)]
        return collective["kind"] == "all-reduce" and any(shape in whole for shape in collective["result_shapes"])


def at_fault(record: Record) -> dict[tuple[str, str | None], list[Collective]]:
    """By code and line."""
    code_of = Faults(record).code_of
    faults = grouped(record["collectives"] or [], lambda collective: (code_of(collective), collective["source"]))
    return {(code, source): found for (code, source), found in faults.items() if code not in (None, "state_replicated")}


def diagnoses(record: Record) -> Iterator[Diagnosis]:
    tellers = {"full_gather": _gather, "gathers_saved": _saved, "needless_sum": _copies, "collective_in_loop": _loop}
    for (code, source), collectives in at_fault(record).items():
        what, otherwise = tellers[code](collectives, record)
        yield advised(code, source, f"{source or subject(record)} {what}.", otherwise, record)


def largest_array_bytes(collective: Collective) -> int:
    """XLA merges collectives, and many small arrays are not one large one."""
    elements = [math.prod(shape) for shape in collective["result_shapes"]] or [1]
    return (collective["result_bytes"] or 0) * max(elements) // max(1, sum(elements))


def _gather(collectives: list[Collective], record: Record) -> tuple[str, str]:
    largest = max(collectives, key=largest_array_bytes)
    amount, devices = format_bytes(largest_array_bytes(largest)), record["devices"]
    axes = {axis for collective in collectives for axis in collective["mesh_axes"] or []}
    group = max(largest["group_size"] or devices, math.prod((record["mesh"] or {}).get(axis, 1) for axis in axes))
    if group == devices:
        what = f"all of {_a(amount)} array onto each of {devices} devices"
    else:
        what = f"{amount} of a split array onto each of {devices} devices, in groups of {group}"
    purpose, otherwise = _GATHERED.get(largest["use"] or "", ("", _ANOTHER_AXIS))
    times = "" if largest["executions"] == 1 or not largest["in_loop"] else f", {_times(largest)}"
    return f"gathers {what}{times}{purpose}", otherwise


def _saved(collectives: list[Collective], record: Record) -> tuple[str, str]:
    kept = format_bytes(sum((c["result_bytes"] or 0) * (c["executions"] or 1) for c in collectives))
    what = f"gathers each layer's weights, and the loop keeps them all for the backward pass: {kept} on every device"
    return what, "Put jax.checkpoint round the layer, with the gather inside it."


def _copies(collectives: list[Collective], record: Record) -> tuple[str, str]:
    largest = max(collectives, key=largest_array_bytes)
    axes = listed(f"'{axis}'" for axis in largest["mesh_axes"] or []) or "the mesh"
    what = (
        f"sums {format_bytes(largest_array_bytes(largest))} over {axes} in the backward pass, though the devices "
        "there hold the same values. A shard_map with check_vma=False must assume that they differ"
    )
    return what, "Turn the check on."


def _loop(collectives: list[Collective], record: Record) -> tuple[str, str]:
    worst = max(collectives, key=lambda c: (c["result_bytes"] or 0) * (c["executions"] or 1))
    amount = "" if worst["result_bytes"] is None else f" of {format_bytes(worst['result_bytes'])}"
    purpose, otherwise = _IN_LOOP.get(worst["use"] or "", ("", _ANY_LOOP))
    return f"runs {_a(worst['kind'])}{amount} inside a loop, {_times(worst)}{purpose}", otherwise


def _times(collective: Collective) -> str:
    return f"{collective['executions']:,} times a call" if collective["executions"] else "as often as the data decides"


def _a(noun: str) -> str:
    return f"{'an' if re.match(r'[aeiou8]|1[18][ .]', noun) else 'a'} {noun}"
