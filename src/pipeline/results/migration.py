"""Bringing stored files to the current format as they are read. No other module knows an earlier one."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.results.axes import PLAIN_AXES, Axes, Role
from pipeline.results.records import Record

# For each part of a record, the fields that were added to it, with what stands for them in a record from before.
# A field that is missing and not listed here is damage.
_ARRAY: dict[str, object] = {"multiplied": None, "parameter": None, "scope": None, "donation": None}
_ORIGIN: dict[str, object] = {"stack": [], "scope": None}
ADDED: dict[str, dict[str, object]] = {
    "": {
        "params": {},
        "asked_mesh": {},
        "env": {},
        **dict.fromkeys(("location", "excuse", "not_finite", "fingerprints", "traffic", "throughput", "predicted")),
        **dict.fromkeys(("profile", "trace", "layout", "recompiles", "callback_shapes", "remedies", "step")),
        **dict.fromkeys(("loops", "sought", "command", "waste", "source_lines")),
    },
    "step": {"note": None},
    "layout": {"code": None, "constraints": []},
    "memory": {"host_bytes": None, "at_peak": None},
    "location": {"suspects": [], "edges": None},
    "location.parting.difference": {"edges": None},
    "memory.at_peak": _ORIGIN,
    "traffic": {"scope": None, "iteration_bytes": None},
    "check": {
        "widened_from": [],
        "varied": [],
        **dict.fromkeys(("precision", "resolution", "upcast_resolution", "note", "compared")),
    },
    "inputs": _ARRAY,
    "outputs": _ARRAY,
    "collectives": {
        "pattern": None,
        "use": None,
        "part_of_input": None,
        "rebuilds_axis": False,
        "parts": [],
        "per_iteration": None,
        "counted": None,
        "excess": None,
        "needed": None,
        **_ORIGIN,
    },
    "findings": {"remedy": None, "cost": None, "facts": [], "advice": None, "edits": [], **_ORIGIN},
}
_LARGE = 0.45  # of the largest sharded input


def upgraded_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A record names no format, so this leaves a current one as it is."""
    record = dict(stored)
    for collective in _parts(record, "collectives"):
        if "use" not in collective:
            collective["use"] = _use_by_shape(collective, record)
    for path, added in ADDED.items():
        for part in _parts(record, path):
            part |= {name: copy.copy(empty) for name, empty in added.items() if name not in part}
    return record


def upgraded_sweep(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of format 1. Keys that its config lacks have their defaults in `sections`."""
    config = stored["config"]
    return {**stored, "config": config | {"target": {"measured": None} | config["target"]}}


def upgraded_manifest(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of format 1, in which `env` held the variables themselves."""
    points = [{"variables": point.get("env", {}), **point} for point in stored["points"]]
    return {**stored, "sweep": upgraded_sweep(stored["sweep"]), "points": points}


class Relabelling:
    """Format 1 had secrets among a point's axes, and so in its id and in the names of its files."""

    def __init__(self, stored: Sequence[Axes], labelled: Sequence[Axes]) -> None:
        self._points = {old.id: new for old, new in zip(stored, labelled, strict=True) if old.id != new.id}
        self._endings = {
            old.file_name(roles, without=PLAIN_AXES): new.file_name(roles, without=PLAIN_AXES)
            for old, new in zip(stored, labelled, strict=True)
            for roles in (None, Role.BATCH)
            if old.key(roles) != new.key(roles)
        }
        self._former_ids = {new.id: old_id for old_id, new in self._points.items()}

    def former_id(self, point_id: str) -> str:
        return self._former_ids.get(point_id, point_id)

    def name(self, former: str) -> str:
        for old, new in self._endings.items():
            former = former.replace(old, new)
        return former

    def record(self, stored: Record) -> Record:
        if (point := self._points.get(stored["id"])) is None:
            return stored
        record = copy.deepcopy(stored)
        record["id"], record["params"], record["env"] = point.id, point.params, point.env
        record["trace"] = record["trace"] and self.name(record["trace"])
        if time := record["time"]:
            time["turn_group"] = self.name(time["turn_group"])
        if failure := record["failure"]:
            failure["log"] = failure["log"] and self.name(failure["log"])
        if layout := record["layout"]:
            layout["file"] = layout["file"] and self.name(layout["file"])
        return record


def _parts(node: object, path: str) -> Iterator[dict[str, Any]]:
    """The mappings at a dotted path, which passes through lists."""
    if isinstance(node, list):
        for item in node:
            yield from _parts(item, path)
    elif isinstance(node, dict):
        name, _, rest = path.partition(".")
        yield from _parts(node.get(name), rest) if name else [node]


def _use_by_shape(collective: Mapping[str, Any], record: Mapping[str, Any]) -> str:
    """The earliest records say nothing of uses. This is as much as their shapes tell."""
    inputs, shapes = record["inputs"] or [], collective["result_shapes"]
    sharded = [leaf for leaf in inputs if leaf["shard_shape"] not in (None, leaf["shape"])]
    replicated = [leaf["shape"] for leaf in inputs if leaf["shard_shape"] == leaf["shape"]]
    sized = [leaf["shape"] for leaf in sharded if leaf["shape"].count(record["size"]) == 1]
    adds_up = collective["kind"] == "all-reduce" and any(each in sized and each not in replicated for each in shapes)
    elements = [math.prod(shape) for shape in shapes] or [1]
    largest_bytes = (collective["result_bytes"] or 0) * max(elements) // max(1, sum(elements))
    is_large = bool(sharded) and largest_bytes >= _LARGE * max(leaf["bytes"] for leaf in sharded)
    if is_large and (adds_up or collective["kind"] == "all-gather"):
        return "rebuilding"
    return "repeating" if collective["in_loop"] and collective["executions"] != 1 else "unknown"
