"""One flat row for each point."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.sweep.records import Record, Results, fits, sent_bytes
from pipeline.wording import printable

Value = str | int | float | None

# A spreadsheet runs a cell that starts like a formula, and in many locales a semicolon starts a cell.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')


def _field(*path: str) -> Callable[[Record], Any]:
    def read(record: Record) -> Any:
        value: Any = record
        for key in path:
            value = value[key] if isinstance(value, Mapping) else None
        return value

    return read


def _fits(record: Record) -> str | None:
    return {True: "yes", False: "no", None: None}[fits(record)]


def _codes(record: Record, *, expected: bool) -> str | None:
    return " ".join(sorted({f["code"] for f in record["findings"] if f["expected"] == expected})) or None


_AXES = ("id", "workload", "strategy", "devices", "processes", "nodes", "size", "xla_flags", "scaling", "platform")
_COLUMNS: dict[str, Callable[[Record], Value]] = {
    **{name: _field(name) for name in (*_AXES, "status")},
    **{name: _field("time", name) for name in ("median_s", "ci_low_s", "ci_high_s")},
    "samples": lambda record: len(record["time"]["samples_s"]) if record["time"] else None,
    **{name: _field("time", name) for name in ("compile_s", "placement_s")},
    **{
        f"{name}_bytes": _field("memory", f"{name}_bytes")
        for name in ("per_device", "temporary", "unplaced", "unsharded", "peak", "limit")
    },
    "fits": _fits,
    "collectives": lambda record: None if record["collectives"] is None else len(record["collectives"]),
    "sent_bytes": sent_bytes,
    **{name: _field("bandwidth", name) for name in ("message_bytes", "algorithm_bytes_per_s", "bus_bytes_per_s")},
    "check_size": _field("check", "size"),
    **{name: _field("check", name) for name in ("max_abs_error", "tolerance")},
    "findings": lambda record: _codes(record, expected=False),
    "expected_findings": lambda record: _codes(record, expected=True),
    "device_kind": _field("environment", "device_kind"),
    "reason": _field("reason"),
}


def rows(results: Results) -> list[dict[str, Value]]:
    return [{name: read(record) for name, read in _COLUMNS.items()} for record in results["points"]]


def results_csv(results: Results) -> str:
    """The rows as CSV, to be written as UTF-8. What was not measured is an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows([_inert(value) for value in row.values()] for row in rows(results))
    text = output.getvalue()
    # Excel garbles accents without a byte order mark; other readers are spared it where nothing needs it.
    return text if text.isascii() else "\ufeff" + text


def _inert(value: Value) -> Value:
    if not isinstance(value, str):
        return value
    return _FORMULA_START.sub(r"\1'", printable(value).replace("\n", " "))
