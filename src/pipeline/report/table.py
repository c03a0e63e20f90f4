"""One flat row for each point."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.analysis.predictions import is_bound
from pipeline.report.cells import family_axes, finding_codes, fits_text, whole_mesh_text
from pipeline.results.axes import spelt
from pipeline.results.records import Record, Results, sent_bytes
from pipeline.wording import printable

CsvValue = str | int | float | None

# A spreadsheet runs a cell that starts like a formula, and in many locales a semicolon starts a cell.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')


def _field(*path: str) -> Callable[[Record], Any]:
    def read(record: Record) -> Any:
        value: Any = record
        for key in path:
            value = value[key] if isinstance(value, Mapping) else None
        return value

    return read


# Scripts may count columns, so those of the first release stay as they are, and further ones go last.
_AXES = ("id", "workload", "strategy", "devices", "processes", "nodes", "size", "xla_flags", "scaling", "platform")
_COLUMNS: dict[str, Callable[[Record], CsvValue]] = {
    **{name: _field(name) for name in (*_AXES, "status")},
    **{name: _field("time", name) for name in ("median_s", "ci_low_s", "ci_high_s")},
    "samples": lambda record: len(record["time"]["samples_s"]) if record["time"] else None,
    **{name: _field("time", name) for name in ("compile_s", "placement_s")},
    **{
        f"{name}_bytes": _field("memory", f"{name}_bytes")
        for name in ("per_device", "temporary", "unplaced", "unsharded", "peak", "limit")
    },
    "fits": fits_text,
    "collectives": lambda record: None if record["collectives"] is None else len(record["collectives"]),
    "sent_bytes": sent_bytes,
    **{name: _field("bandwidth", name) for name in ("message_bytes", "algorithm_bytes_per_s", "bus_bytes_per_s")},
    "check_size": _field("check", "size"),
    **{name: _field("check", name) for name in ("max_abs_error", "tolerance")},
    "findings": finding_codes,
    "expected_findings": lambda record: finding_codes(record, expected=True),
    "device_kind": _field("environment", "device_kind"),
    "reason": _field("reason"),
    "mesh": whole_mesh_text,
    **{name: _field("check", name) for name in ("precision", "resolution")},
    **{f"throughput_{name}": _field("throughput", name) for name in ("unit", "per_call", "per_s")},
    **{
        f"predicted_{name}": _field("predicted", name)
        for name in ("time_s", "compute_s", "communication_s", "exposed_s", "utilization")
    },
    "predicted_lower_bound": lambda record: record["predicted"] and ("yes" if is_bound(record) else "no"),
    "layout": _field("layout", "sentence"),
}


def rows(results: Results) -> list[dict[str, CsvValue]]:
    """Each ends with the sweep's `params.*`, `mesh.*` and `env.*`."""
    axes = [family_axes(record) for record in results["points"]]
    names = sorted({name for own in axes for name in own})
    return [
        {name: read(record) for name, read in _COLUMNS.items()}
        | {name: _plain(own[name]) if name in own else None for name in names}
        for record, own in zip(results["points"], axes, strict=True)
    ]


def _plain(value: Any) -> CsvValue:
    return value if type(value) in (int, float) else spelt(value)


def results_csv(results: Results) -> str:
    """The rows as CSV, to be written as UTF-8. What was not measured is an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    table = rows(results)
    writer.writerow(map(_inert, table[0] if table else _COLUMNS))
    writer.writerows(map(_inert, row.values()) for row in table)
    text = output.getvalue()
    # Excel garbles accents without a byte order mark; other readers are spared it where nothing needs it.
    return text if text.isascii() else "\ufeff" + text


def _inert(value: CsvValue) -> CsvValue:
    if not isinstance(value, str):
        return value
    return _FORMULA_START.sub(r"\1'", printable(value).replace("\n", " "))
