"""A point as a run."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pipeline.analysis.predictions import is_bound
from pipeline.analysis.selection import by_workload, contests, min_difference, varying
from pipeline.analysis.standings import Standing, standings
from pipeline.report import cells
from pipeline.report.colours import point_styles
from pipeline.report.details import cost, usable
from pipeline.results.axes import Axes, Role
from pipeline.results.records import Record, Results, fits, needed_bytes, sent_bytes
from pipeline.tracking.descriptions import point_description, shortfall
from pipeline.tracking.runs import (
    COLOUR,
    DESCRIPTION,
    KIND,
    NOTE,
    ORDER,
    PROBLEM,
    SWEEP_LABEL,
    MetricHistory,
    RunStatus,
    WantedRun,
    as_key,
    as_params,
    fingerprint,
    measured,
    short_settings,
    sweep_label,
)
from pipeline.wording import short_size

ALARM_COLOUR = "#FF0000"  # no strategy has it


def point_runs(results: Results, folder: Path) -> Iterator[WantedRun]:
    styles, places = point_styles(results), standings(results["points"], min_difference(results))
    workloads, place = by_workload(results["points"]), 0
    label = sweep_label(results["sweep"])
    for workload, points in workloads.items():
        varied = varying(map(cells.family_axes, points))
        for record in _in_table_order(points):
            problem, place = problem_of(record), place + 1
            tags = _tags(record, places.get(record["id"])) | {
                KIND: "point",
                SWEEP_LABEL: label,
                # Params are sorted as text, which puts 16 before 2.
                ORDER: f"{1 if record['status'] in ('wrong', 'failed') else 2}.{place:06}",
                COLOUR: ALARM_COLOUR if problem else styles[record["id"]].colour,
            }
            status: RunStatus = "FAILED" if problem else "SCHEDULED" if record["status"] == "pending" else "FINISHED"
            name = " ".join([*_name(record, varied), *[workload] * (len(workloads) > 1)])
            metrics, artifacts = _metrics(record), _artifacts(record, folder)
            yield WantedRun(
                fingerprint(record["id"]),
                name,
                status,
                _params(record) | {SWEEP_LABEL: label},
                tags,
                metrics,
                artifacts,
            )


def problem_of(record: Record) -> str | None:
    if record["status"] in ("wrong", "failed"):
        return record["status"]
    return "does not fit" if fits(record) is False else None


def _in_table_order(points: Sequence[Record]) -> list[Record]:
    """Rivals are neighbours, and the largest case comes first, since the UI loads only 100 runs."""
    ordered = sorted(points, key=lambda point: (-(point["size"] or 0), -point["devices"], point["processes"]))
    return [point for rivals in contests(ordered) for point in sorted(rivals, key=lambda p: (not usable(p), cost(p)))]


def _name(record: Record, varied: list[str]) -> Iterator[str]:
    """Columns cut names short, so what tells neighbours apart comes first."""
    state = "too big" if problem_of(record) == "does not fit" else record["status"]
    if state not in ("ok", "planned"):
        yield state.upper()
    yield from short_settings(record, Role.CONTENDER, varied)
    yield f"{record['devices']}d" + (f"/{record['processes']}p" if record["processes"] > 1 else "")
    if record["size"] is not None:
        yield short_size(record["size"])
    yield from short_settings(record, Role.PROBLEM, varied)[1 if record["size"] is None else 2 :]  # the params


def _params(record: Record) -> dict[str, str]:
    axes, families = Axes.of(record).flat(), cells.family_axes(record)
    plain = {name: value for name, value in axes.items() if name not in families}
    if record["size"] is None:
        plain.pop("size", None)
    if step := record["step"]:
        plain["step"] = step["name"]
    return as_params(plain | {"nodes": record["nodes"], "scaling": record["scaling"]} | families)


def _metrics(record: Record) -> dict[str, MetricHistory]:
    def numbers(part: Mapping[str, object] | None, *names: str, prefix: str = "") -> dict[str, float | None]:
        found = {name: (part or {}).get(name) for name in names or part or ()}
        return {prefix + name: value for name, value in found.items() if isinstance(value, int | float)}

    time, predicted, work, needed = record["time"], record["predicted"], record["throughput"], needed_bytes(record)
    # The UI shows bare numbers, which are easier to read in these units and with few digits. Compare plots the first.
    values = {
        "time_ms": _rounded(time["median_s"] * 1e3) if time else None,
        "predicted_time_ms": _rounded(predicted["time_s"] * 1e3) if predicted else None,
    } | (
        numbers(time, "median_s", "ci_low_s", "ci_high_s", "compile_s", "placement_s")
        | numbers(record["memory"])
        | numbers(record["check"], "max_abs_error", "tolerance", "resolution")
        | numbers(record["bandwidth"], "algorithm_bytes_per_s", "bus_bytes_per_s")
        | numbers(predicted, prefix="predicted_")
        | {
            "sent_bytes": sent_bytes(record),
            "memory_MiB": None if needed is None else _rounded(needed / 2**20),
            "memory_GiB": None if needed is None or record["status"] != "planned" else _rounded(needed / 2**30),
            "fits": fits(record),
            "sent_MiB": None if (sent := sent_bytes(record)) is None else _rounded(sent / 2**20),
        }
    )
    if work and work["per_s"]:
        values[f"{'predicted_' * bool(predicted)}{as_key(work['unit'])}_per_s"] = _rounded(work["per_s"])
    return measured(values)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _tags(record: Record, standing: Standing | None) -> dict[str, str]:
    environment, check = record["environment"], record["check"]
    unintended, intended = cells.finding_codes(record), cells.finding_codes(record, expected=True)
    reason = record["reason"] or shortfall(record)
    layout = record["layout"] and record["layout"]["sentence"]
    short = layout and layout.removeprefix("mesh ").replace(" sharded on ", " on ").replace('"', "")  # for a column
    tags = {
        "point_id": record["id"],
        "status": record["status"],
        "rank": "\N{BLACK STAR} " * bool(standing and standing.best) + (cells.rank_text(standing) or ""),
        "fits": cells.fits_text(record),
        # Unlike metrics, these can say that they are bounds.
        "predicted": cells.predicted_text("time_s", record),
        **{
            f"predicted {as_key(unit)}/s": cells.throughput_text(unit, record)
            for unit in cells.work_units([record] if record["predicted"] else [])
        },
        "memory": cells.memory_text(record),
        "sent": cells.sent_text(record),
        "mesh": cells.whole_mesh_text(record),
        PROBLEM: problem_of(record),
        "line": problem_of(record) and _line(record),
        "reason": reason,
        NOTE: reason or "; ".join(filter(None, [short, "at least that time" * is_bound(record), unintended])),
        "layout": layout,
        "findings": unintended,
        "expected_findings": intended,
        **{f"finding.{code}": "expected" for code in (intended or "").split()},
        **{f"finding.{code}": "true" for code in (unintended or "").split()},
        "precision": check and check["precision"],
        "checked_at_size": str(check["size"]) if check and check["size"] != record["size"] else None,
        "step_source": record["step"] and record["step"]["source"],
        "platform": record["platform"],
        "device_kind": environment["device_kind"] if environment else None,
        "virtual_devices": "true" if environment and environment["virtual_devices"] else None,
        DESCRIPTION: point_description(record),
    }
    return {name: value for name, value in tags.items() if value}


def _line(record: Record) -> str | None:
    """The one at fault: a finding's, or the last of the workload's file in a traceback, or the function's own."""
    if sources := [f["source"] for f in record["findings"] if f["source"] and not f["expected"]]:
        return sources[0]
    file = (record["source"] or "").rpartition(":")[0]
    traceback = (record["failure"] and record["failure"]["traceback"]) or ""
    lines = re.findall(rf'[/"]{re.escape(file)}", line (\d+)', traceback) if file else []
    return f"{file}:{lines[-1]}" if lines else record["source"]


def _artifacts(record: Record, folder: Path) -> dict[str, bytes | Path]:
    files = {"program.txt": folder / "programs" / f"{record['id']}.txt"}
    files |= {"trace.json.gz": folder / record["trace"]} if record["trace"] else {}
    texts = {"record.json": json.dumps(record), "layout.txt": record["layout"] and record["layout"]["code"]}
    return {name: text.encode(errors="replace") for name, text in texts.items() if text} | {
        **{n: path for n, path in files.items() if path.is_file()}
    }
