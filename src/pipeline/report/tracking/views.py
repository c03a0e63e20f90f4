"""Saved views. Without one the UI shows no param or metric, and hides child runs.

Their format is undocumented; the tests open them in a browser.
"""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal

from pipeline.report.tracking.runs import KIND, ORDER, PROBLEM, fingerprint, fitted, of_sweep
from pipeline.report.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Experiment

View = Literal["points", "scaling", "problems"]

_VIEWS = "mlflow.sharedViewState."
_OURS = f"{_VIEWS}shardsweep-"
# The UI refuses to save a 41st view, and some room should be left for the user's own.
MOST_VIEWS = 30

_BARS = {
    "time_ms": "Median time of a call (ms)",
    "memory_MiB": "Memory on the fullest device (MiB)",
    "sent_bytes": "Bytes that a device sends in a call",
    "bus_bytes_per_s": "Bus bandwidth (bytes/s)",
}
_LINES = {
    "curve_time_ms": "Median time (ms) by devices",
    "speedup": "Speed-up by devices",
    "efficiency": "Efficiency by devices",
    "curve_memory_MiB": "Memory per device (MiB) by devices",
}


@dataclass(frozen=True)
class Layout:
    """All that a sweep's views are made from. The parent run keeps it, so that a pruned view can be made again."""

    sweep_id: str
    title: str
    created_ms: int
    axes: list[str]
    metrics: list[str]
    curve_metrics: list[str]
    problems: bool
    virtual_devices: bool

    @property
    def views(self) -> list[View]:
        present: dict[View, bool] = {"points": True, "scaling": bool(self.curve_metrics), "problems": self.problems}
        return [view for view, wanted in present.items() if wanted]

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def route(experiment_id: str, sweep_id: str, view: View = "points") -> str:
    charts = "&compareRunsMode=CHART" if view == "scaling" else ""
    # Without workflowType the UI opens on its GenAI pages.
    query = f"viewStateShareKey={_tag(sweep_id, view).removeprefix(_VIEWS)}&workflowType=machine_learning{charts}"
    return f"#/experiments/{experiment_id}/runs?{query}"


def save_views(store: Store, experiment_id: str, layout: Layout) -> None:
    """Also prunes our oldest views. The user's own are never touched."""
    experiment = store.call(store.client.get_experiment, experiment_id)
    wanted = {_tag(layout.sweep_id, view): _saved(layout, view) for view in layout.views}
    changed = {name: value for name, value in wanted.items() if experiment.tags.get(name) != value}
    for name, value in changed.items():
        store.call(store.client.set_experiment_tag, experiment_id, name, value)
    for name in _surplus(experiment, wanted, layout.sweep_id):
        store.call(_delete_view, store, experiment_id, name)


def _surplus(experiment: "Experiment", wanted: dict[str, str], sweep_id: str) -> list[str]:
    saved = {name: value for name, value in experiment.tags.items() if name.startswith(_VIEWS) and name not in wanted}
    outdated = [name for name in saved if name in (_tag(sweep_id, "scaling"), _tag(sweep_id, "problems"))]
    ours = [name for name in saved if name.startswith(_OURS) and name not in outdated]
    ours.sort(key=lambda name: (_saved_at(saved[name]), name))
    return outdated + ours[: max(0, len(saved) - len(outdated) + len(wanted) - MOST_VIEWS)]


def _delete_view(store: Store, experiment_id: str, name: str) -> None:
    from mlflow.exceptions import MlflowException

    try:
        store.client.delete_experiment_tag(experiment_id, name)
    except MlflowException as error:
        # Another sweep pruned it first, or this user or this server cannot delete tags: none of it harms the runs.
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED", "ENDPOINT_NOT_FOUND"):
            raise


def _saved_at(value: str) -> float:
    try:
        return float(json.loads(value)["createdAt"])
    except (ValueError, TypeError, KeyError):
        return 0


def _tag(sweep_id: str, view: View) -> str:
    return f"{_OURS}{fingerprint(sweep_id)[:12]}-{view}"


def _saved(layout: Layout, view: View) -> str:
    name = f"{fitted(layout.title, 80)}: {view}"
    return json.dumps({"name": name, "createdAt": layout.created_ms, "state": json.dumps(_state(layout, view))})


def _state(layout: Layout, view: View) -> dict[str, Any]:
    conditions = {
        "points": f"tags.{KIND} != 'curve'",  # with the parent run, which is the way to the verdict
        "scaling": f"tags.{KIND} = 'curve'",
        "problems": f"tags.{PROBLEM} LIKE '%'",
    }
    params = [f"params.`{axis}`" for axis in layout.axes if view != "scaling" or axis not in ("devices", "processes")]
    bars = [metric for metric in _BARS if metric in layout.metrics]
    if view == "scaling":
        columns = params
        charts = [_line(metric) for metric in _LINES if metric in layout.curve_metrics]
    else:
        numbers = [f"metrics.`{metric}`" for metric in bars] if view == "points" else []
        columns = [*params, "tags.`status`", *numbers, "tags.`findings`" if view == "points" else "tags.`reason`"]
        charts = [_chart("BAR", metric, _BARS[metric]) for metric in bars]
    section = "Scaling" if view == "scaling" else "Points"
    if layout.virtual_devices:
        section += " on virtual CPU devices, whose times say nothing about scaling"
    return {
        "searchFilter": f"{of_sweep(layout.sweep_id)} and {conditions[view]}",
        "orderByKey": f"tags.`{ORDER}`",
        "orderByAsc": True,
        "selectedColumns": columns,
        "columnOrder": columns,
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": [
            {
                "uuid": "shardsweep",
                "name": section,
                "display": True,
                "isReordered": True,
                "deleted": False,
                "isGenerated": False,
            }
        ],
        "compareRunCharts": charts,
        "isAccordionReordered": True,
    }


def _line(metric: str) -> dict[str, Any]:
    return _chart("LINE", metric, _LINES[metric]) | {
        "selectedMetricKeys": [metric],
        "xAxisKey": "step",
        "xAxisScaleType": "linear",
        "scaleType": "linear",
        "lineSmoothness": 0,
        "displayPoints": True,
    }


def _chart(kind: str, metric: str, title: str) -> dict[str, Any]:
    return {
        "uuid": metric,
        "type": kind,
        "metricKey": metric,
        "displayName": title,
        "metricSectionId": "shardsweep",
        "isGenerated": False,
        "deleted": False,
        "runsCountToCompare": 100,
    }
