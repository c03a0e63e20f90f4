"""Scaling curves: runs whose metrics' steps are device counts, which the UI draws as lines."""

from pipeline.analysis.points import eligible, grouped, nominal_size
from pipeline.analysis.scaling import Step, scaling_series
from pipeline.report.colours import strategy_colours
from pipeline.report.tracking import markdown
from pipeline.report.tracking.points import VIRTUAL_DEVICES, short_size
from pipeline.report.tracking.runs import COLOUR, DESCRIPTION, KIND, ORDER, Series, WantedRun, fingerprint, measured
from pipeline.sweep.records import Record, Results, needed_bytes
from pipeline.wording import counted

# Workload, scaling mode, and the size, which is per device under weak scaling.
_Family = tuple[str, str, int]


def curve_runs(results: Results) -> list[WantedRun]:
    """One for each strategy, size and set of flags. Only correct points count, and in a plan all that compiled."""
    records = results["points"]
    usable = [*eligible(records), *(record for record in records if record["status"] == "planned")]
    series = {(s.workload, str(s.mode), s.size): s for s in scaling_series(records)}
    colours = strategy_colours(results)
    several_workloads = len({record["workload"] for record in records}) > 1
    runs: list[WantedRun] = []
    for family, members in _families(usable).items():
        workload, mode, size = family
        base = series[family].base if family in series else None
        steps = {step.record["id"]: step for step in series[family].steps} if base else {}
        curves = grouped(members, lambda record: (record["strategy"], record["xla_flags"] or ""))
        for (strategy, flags), points in sorted(curves.items()):
            shown_size = short_size(size) + ("/device" if mode == "weak" else "")
            name = " ".join(filter(None, [strategy, shown_size, flags, workload if several_workloads else ""]))
            params = {
                "workload": workload,
                "strategy": strategy,
                "size": str(size),
                "xla_flags": flags,
                "scaling": mode,
            }
            tags = {
                KIND: "curve",
                ORDER: f"3.{len(runs):06}",
                COLOUR: colours[strategy],
                DESCRIPTION: _description(points, base, mode),
            }
            runs.append(WantedRun(fingerprint(params), name, "FINISHED", params, tags, _metrics(points, steps)))
    return runs


def _families(records: list[Record]) -> dict[_Family, list[Record]]:
    """Those that span several device counts. A point on one device belongs to both scaling modes."""
    alone = grouped((r for r in records if r["devices"] == 1), lambda r: (r["workload"], r["size"]))
    spread: dict[_Family, list[Record]] = grouped(
        (r for r in records if r["devices"] > 1), lambda r: (r["workload"], r["scaling"], nominal_size(r))
    )
    families = {key: [*alone.get((key[0], key[2]), []), *spread[key]] for key in sorted(spread)}
    return {key: members for key, members in families.items() if len({r["devices"] for r in members}) > 1}


def _metrics(points: list[Record], steps: dict[str, Step]) -> dict[str, Series]:
    metrics: dict[str, Series] = {}
    for devices, layouts in sorted(grouped(points, lambda record: record["devices"]).items()):
        record = min(layouts, key=lambda r: r["time"]["median_s"] if r["time"] else 0)
        needed = needed_bytes(record)
        # Not the points' names, or the UI would draw the points' charts as lines too.
        values = {
            "curve_time_ms": record["time"]["median_s"] * 1e3 if record["time"] else None,
            "curve_memory_MiB": None if needed is None else needed / 2**20,
        }
        if step := steps.get(record["id"]):
            for name, ratio in (("speedup", step.speedup), ("efficiency", step.efficiency)):
                values |= {name: ratio.value, f"{name}_low": ratio.low, f"{name}_high": ratio.high}
        for name, series in measured(values, devices).items():
            metrics.setdefault(name, {}).update(series)
    return metrics


def _description(points: list[Record], base: Record | None, mode: str) -> str:
    sentences = ["A metric's step is the number of devices."]
    if mode == "weak":
        sentences.append("The size is per device.")
    if base:
        sentences.append(
            f"Speed-up and efficiency are against {markdown.text(base['strategy'])} on "
            f"{counted(base['devices'], 'device')}. Device counts ran in separate batches, not interleaved."
        )
    if len({record["devices"] for record in points}) < len(points) and points[0]["time"]:
        sentences.append("Where a device count ran with several process counts, this is the fastest.")
    if any(r["time"] and r["environment"] and r["environment"]["virtual_devices"] for r in points):
        sentences.append(VIRTUAL_DEVICES)
    return " ".join(sentences)
