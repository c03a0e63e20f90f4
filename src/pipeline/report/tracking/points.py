"""A point as a run."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.report.colours import strategy_colours
from pipeline.report.tracking import markdown
from pipeline.report.tracking.runs import (
    COLOUR,
    DESCRIPTION,
    KIND,
    ORDER,
    PARENT,
    PROBLEM,
    RunStatus,
    Series,
    WantedRun,
    fingerprint,
    measured,
)
from pipeline.sweep.records import Record, Results, fits, needed_bytes, sent_bytes
from pipeline.wording import format_bytes

AXES = ("workload", "strategy", "devices", "processes", "size", "xla_flags")
ALARM_COLOUR = "#FF0000"  # no strategy has it


def point_runs(results: Results, folder: Path, parent_run_id: str) -> Iterator[WantedRun]:
    colours = strategy_colours(results)
    several_workloads = len({record["workload"] for record in results["points"]}) > 1
    for place, record in enumerate(sorted(results["points"], key=_table_order)):
        problem = problem_of(record)
        tags = _tags(record) | {
            KIND: "point",
            PARENT: parent_run_id,
            # Params are sorted as text, which puts 16 before 2.
            ORDER: f"{1 if problem else 2}.{place:06}",
            COLOUR: ALARM_COLOUR if problem else colours[record["strategy"]],
        }
        artifacts: dict[str, bytes | Path] = {"record.json": json.dumps(record, indent=2).encode()}
        if (program := folder / "programs" / f"{record['id']}.txt").is_file():
            artifacts["program.txt"] = program
        status: RunStatus = "FAILED" if problem else "SCHEDULED" if record["status"] == "pending" else "FINISHED"
        name = _name(record, several_workloads)
        yield WantedRun(
            fingerprint(record["id"]), name, status, _params(record), tags, point_metrics(record), artifacts
        )


def problem_of(record: Record) -> str | None:
    if record["status"] in ("wrong", "failed"):
        return record["status"]
    return "does not fit" if fits(record) is False else None


def point_metrics(record: Record) -> dict[str, Series]:
    def fields(part: Mapping[str, object] | None, *names: str) -> dict[str, float | None]:
        return {name: value for name in names if isinstance(value := (part or {}).get(name), int | float)}

    time, needed = record["time"], needed_bytes(record)
    return measured(
        fields(time, "median_s", "ci_low_s", "ci_high_s", "compile_s", "placement_s")
        | fields(record["memory"], *record["memory"])
        | fields(record["check"], "max_abs_error", "tolerance")
        | fields(record["bandwidth"], "algorithm_bytes_per_s", "bus_bytes_per_s")
        | {
            "sent_bytes": sent_bytes(record),
            # The UI shows bare numbers, which are easier to read in these units and with few digits.
            "time_ms": _rounded(time["median_s"] * 1e3) if time else None,
            "memory_MiB": None if needed is None else _rounded(needed / 2**20),
        }
    )


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def short_size(size: int) -> str:
    """As a sweep would spell it, and exactly."""
    for suffix, unit in (("G", 10**9), ("Gi", 2**30), ("M", 10**6), ("Mi", 2**20), ("k", 10**3), ("Ki", 2**10)):
        if size >= unit and size % unit == 0:
            return f"{size // unit}{suffix}"
    return str(size)


def _table_order(record: Record) -> tuple[object, ...]:
    """Rivals are neighbours, and the largest size comes first, since the UI loads only 100 runs."""
    return (
        record["workload"],
        -record["size"],
        record["devices"],
        record["processes"],
        record["xla_flags"] or "",
        record["strategy"],
    )


def _name(record: Record, several_workloads: bool) -> str:
    """Charts cut names short, so what tells neighbours apart comes first."""
    state = "too big" if problem_of(record) == "does not fit" else record["status"]
    words = [
        "" if state in ("ok", "planned") else state.upper(),
        record["strategy"],
        f"{record['devices']}d" + (f"/{record['processes']}p" if record["processes"] > 1 else ""),
        short_size(record["size"]),
        record["xla_flags"] or "",
        record["workload"] if several_workloads else "",
    ]
    return " ".join(filter(None, words))


def _params(record: Record) -> dict[str, str]:
    values: Mapping[str, object] = record
    return {name: str(values[name] or "") for name in (*AXES, "nodes", "scaling")}


def _tags(record: Record) -> dict[str, str]:
    intended = {f["code"] for f in record["findings"] if f["expected"]}
    unintended = {f["code"] for f in record["findings"] if not f["expected"]}
    environment, check = record["environment"], record["check"]
    tags = {
        "point_id": record["id"],
        "status": record["status"],
        PROBLEM: problem_of(record),
        "reason": record["reason"],
        "findings": " ".join(sorted(unintended)),
        "expected_findings": " ".join(sorted(intended)),
        **{f"finding.{code}": "expected" for code in intended},
        **{f"finding.{code}": "true" for code in unintended},
        "checked_at_size": str(check["size"]) if check and check["size"] != record["size"] else None,
        "platform": record["platform"],
        "device_kind": environment["device_kind"] if environment else None,
        "virtual_devices": "true" if environment and environment["virtual_devices"] else None,
        DESCRIPTION: _description(record),
    }
    return {name: value for name, value in tags.items() if value}


def _description(record: Record) -> str:
    paragraphs = []
    if record["reason"]:
        paragraphs.append(f"**{record['status'].capitalize()}.** {markdown.text(record['reason'])}")
    elif record["status"] == "pending":
        paragraphs.append("**Pending.** This point had not run when the sweep was last logged.")
    needed, limit = needed_bytes(record), record["memory"]["limit_bytes"]
    if needed is not None and limit is not None and needed > limit:
        paragraphs.append(f"**Does not fit.** A device needs {format_bytes(needed)} and has {format_bytes(limit)}.")
    if (check := record["check"]) and check["size"] != record["size"]:
        paragraphs.append(
            f"Checked at size {check['size']:,}, since the reference does not fit one device at this size."
        )
    for finding in record["findings"]:
        label = markdown.text(finding["code"]) + (" (expected)" if finding["expected"] else "")
        paragraphs.append(f"**{label}:** {markdown.text(finding['message'])}")
        if finding["source_text"]:
            paragraphs.append(markdown.code(finding["source_text"]))
    if failure := record["failure"]:
        rank = "" if failure["rank"] is None else f", rank {failure['rank']}"
        log = f" The log is {failure['log']} in the sweep folder." if failure["log"] else ""
        paragraphs.append(markdown.text(f"Stage: {failure['stage']}{rank}.{log}"))
        if failure["traceback"]:
            paragraphs.append(markdown.code(failure["traceback"]))
    return markdown.description(paragraphs)
