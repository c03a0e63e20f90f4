"""What a sweep's saved views are made from. The parent run keeps it, so that a pruned view can be made again."""

import itertools
import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Literal

from pipeline.analysis.points import on_virtual_devices
from pipeline.report.tracking.curves import Curves
from pipeline.report.tracking.points import AXES, point_metrics, problem_of
from pipeline.report.tracking.runs import fitted
from pipeline.sweep.records import Results

View = Literal["points", "scaling", "problems"]

_HEADLINE_METRICS = ("time_ms", "memory_MiB", "sent_bytes", "bus_bytes_per_s")
# A view must fit in a tag. The UI makes plainer sections for the rest.
_MOST_CHART_SECTIONS = 8


@dataclass(frozen=True)
class Layout:
    sweep_id: str
    name: str
    created_ms: int
    points: int
    axes: list[str]
    metrics: list[str]
    curves: dict[str, list[str]]
    problems: bool
    virtual_devices: bool

    @property
    def views(self) -> list[View]:
        present: dict[View, bool] = {"points": True, "scaling": bool(self.curves), "problems": self.problems}
        return [view for view, wanted in present.items() if wanted]

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def layout_of(results: Results, curves: Curves) -> Layout:
    sweep, points = results["sweep"], results["points"]
    created = datetime.fromisoformat(sweep["created"])
    dull = {
        "workload": len({record["workload"] for record in points}) == 1,
        "processes": all(record["processes"] == 1 for record in points),
        "xla_flags": all(record["xla_flags"] is None for record in points),
    }
    logged = {name for record in points for name in point_metrics(record)}
    return Layout(
        sweep_id=sweep["id"],
        name=fitted(sweep["name"], 80),
        created_ms=int(created.replace(tzinfo=created.tzinfo or UTC).timestamp() * 1000),
        points=len(points),
        axes=[axis for axis in AXES if not dull.get(axis)],
        metrics=[name for name in _HEADLINE_METRICS if name in logged],
        curves=dict(itertools.islice(curves.charts.items(), _MOST_CHART_SECTIONS)),
        problems=any(map(problem_of, points)),
        virtual_devices=on_virtual_devices(record for record in points if record["time"]),
    )
