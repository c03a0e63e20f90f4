"""Stored data against the types in `model/`: once, as it is read."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pipeline.results.files import read_json
from pipeline.results.records import Record, completed

T = TypeVar("T")

# Every release has written these. A record may lack the others.
_FIRST_FIELDS = (
    *("id", "workload", "strategy", "devices", "processes", "nodes", "size", "xla_flags", "scaling", "platform"),
    *("status", "reason", "check", "mesh", "inputs", "outputs", "time", "memory", "transfers", "collectives"),
    *("bandwidth", "findings", "expected", "source", "failure", "environment"),
)
_FIRST_PARTS = {
    "memory": ("per_device_bytes", "temporary_bytes", "unplaced_bytes", "unsharded_bytes", "limit_bytes", "peak_bytes"),
    "check": ("size", "max_abs_error", "tolerance", "replicas_differ"),
}


class DamagedError(ValueError):
    """The text says what is wrong, and where in the file."""


def converted(content: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise DamagedError(str(error)[:200]) from None


def read_as(path: Path, kind: type[T]) -> T | None:
    """None if the file is missing or damaged."""
    try:
        return converted(read_json(path), kind)
    except DamagedError:
        return None


def valid_record(content: Any) -> Record:
    """Fields that a later release added are kept."""
    fields = converted(content, dict[str, Any])
    missing = [name for name in _FIRST_FIELDS if name not in fields]
    for part, names in _FIRST_PARTS.items():
        if fields.get(part) is not None or (part == "memory" and part in fields):
            missing += [f"{part}.{name}" for name in names if name not in converted(fields[part], dict[str, Any])]
    if missing:
        raise DamagedError(f"it lacks `{missing[0]}`")
    record = completed(fields)
    converted(record, Record)
    if record["status"] == "ok" and not (record["time"] and record["time"]["samples_s"]):
        raise DamagedError("it is ok, but has no time")
    return record
