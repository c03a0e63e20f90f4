"""What a sweep's saved views are made from. The parent run keeps it, so that a pruned view can be made again."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from pipeline.analysis.selection import on_virtual_devices
from pipeline.results.records import Results
from pipeline.tracking.curves import Charts, Curves
from pipeline.tracking.runs import KIND, NOTE, PROBLEM, WantedRun, fitted

_MOST_CHARTS = 6
_PROBLEM_COLUMNS = [f"tags.`{name}`" for name in (PROBLEM, "line", "reason")]


@dataclass(frozen=True)
class Outline:
    sweep_id: str
    name: str
    created_ms: int
    columns: dict[str, list[str]]  # of each view that is a table
    charts: list[Charts]
    virtual_devices: bool
    longest_name: int = 26
    longest_cells: dict[str, int] = field(default_factory=dict)  # of the tags that must not be cut short

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Outline":
        fields = json.loads(text)
        if "columns" not in fields:
            return _of_first_release(fields)
        return cls(**fields | {"charts": [Charts(**charts) for charts in fields["charts"]]})


def outline_of(results: Results, points: Sequence[WantedRun], curves: Curves) -> Outline:
    sweep = results["sweep"]
    created = datetime.fromisoformat(sweep["created"])
    columns = {"points": _columns(points)}
    if any(PROBLEM in run.tags for run in points):
        columns["problems"] = _PROBLEM_COLUMNS
    return Outline(
        sweep_id=sweep["id"],
        name=fitted(sweep["name"], 80),
        created_ms=int(created.replace(tzinfo=created.tzinfo or UTC).timestamp() * 1000),
        columns=columns,
        charts=curves.charts[:_MOST_CHARTS],
        virtual_devices=on_virtual_devices(record for record in results["points"] if record["time"]),
        longest_cells={name: max([4, *(len(run.tags.get(name, "")) for run in points)]) for name in ("line", "mesh")},
        longest_name=min(max([20, *(len(run.name) for run in points)]), 36),
    )


def _columns(points: Sequence[WantedRun]) -> list[str]:
    """Figures are metrics, since the UI sorts those as numbers."""
    is_plan = any(run.tags["status"] == "planned" for run in points)
    metrics = {name for run in points for name in run.metrics}
    rates = sorted(name for name in metrics if name.endswith("_per_s") and "algorithm" not in name)[:1]
    is_search = any("layout" in run.tags for run in points)  # whose note needs the room, and starts with the mesh
    rates = [] if is_search else rates
    figures = ["fits", "predicted_time_ms", *rates, "memory_GiB"] if is_plan else ["time_ms", *rates, "memory_MiB"]
    # Names and notes tell of the points that were not planned, or did not fit when they ran.
    words = ["mesh"] * (not is_search) if is_plan else ["status", "rank"]
    return [
        *(f"tags.`{name}`" for name in words if any(name in run.tags for run in points)),
        *(f"metrics.`{name}`" for name in figures if name in metrics),
        f"tags.`{NOTE}`",
        *["metrics.`sent_MiB`"] * ("sent_MiB" in metrics),
    ]


def _of_first_release(fields: dict[str, Any]) -> Outline:
    """Its runs have no tags but these."""
    figures = [f"metrics.`{name}`" for name in fields["metrics"]]
    columns = {"points": ["tags.`status`", *figures, "tags.`findings`"]}
    columns |= {"problems": [f"tags.`{PROBLEM}`", "tags.`reason`"]} if fields["problems"] else {}
    charts = [
        Charts(
            heading, f"tags.{KIND} = 'curve' and metrics.`{names[0]}/{heading}` >= 0", [f"{n}/{heading}" for n in names]
        )
        for heading, names in fields["curves"].items()
        if names
    ]
    return Outline(
        fields["sweep_id"], fields["name"], fields["created_ms"], columns, charts[:1], fields["virtual_devices"]
    )
