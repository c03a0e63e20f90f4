"""Stored data against our types: once, as it is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from pipeline.results.files import read_json
from pipeline.results.migration import upgraded_record
from pipeline.results.records import Record

T = TypeVar("T")


class DamagedError(ValueError):
    """The text says what is wrong, and where in the file."""


def converted(content: object, kind: type[T]) -> T:
    import msgspec  # here, since a script's rank only writes, and runs in a Python that may not have it

    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise DamagedError(str(error)[:200]) from None


def migrated(content: object, migration: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    """A migration meets the content before its types are checked."""
    try:
        return migration(converted(content, dict[str, Any]))
    except KeyError as error:
        raise DamagedError(f"it lacks `{error.args[0]}`") from None
    except (TypeError, AttributeError):
        raise DamagedError("a field has the wrong type") from None


def read_as(path: Path, kind: type[T]) -> T | None:
    """None if the file is missing or damaged."""
    try:
        return converted(read_json(path), kind)
    except DamagedError:
        return None


def valid_record(content: object) -> Record:
    """Fields that a later release added are kept."""
    record = cast(Record, migrated(content, upgraded_record))
    converted(record, Record)
    if record["status"] == "ok" and not (record["time"] and record["time"]["samples_s"]):
        raise DamagedError("it is ok, but has no time")
    return record
