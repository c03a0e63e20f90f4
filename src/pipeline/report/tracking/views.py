"""Saved views. Without one the UI shows no param or metric, and hides child runs.

Their format is undocumented; the tests open them in a browser.
"""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pipeline.report.tracking.charts import bar_charts, line_charts
from pipeline.report.tracking.layout import Layout, View
from pipeline.report.tracking.runs import KIND, ORDER, PROBLEM, fingerprint, of_sweep
from pipeline.report.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Experiment

_VIEWS = "mlflow.sharedViewState."
_OURS = f"{_VIEWS}shardsweep-"
# The UI refuses to save a 41st view, and some room should be left for the user's own.
MOST_VIEWS = 30

_WIDTHS = {
    "tags.`mlflow.runName`": 240,
    "params.`workload`": 110,
    "params.`strategy`": 120,
    "params.`devices`": 75,
    "params.`processes`": 85,
    "params.`size`": 85,
    "metrics.`time_ms`": 90,
    "metrics.`memory_MiB`": 110,
    "metrics.`sent_bytes`": 100,
    "tags.`status`": 130,
    "tags.`findings`": 240,
    "tags.`reason`": 700,
}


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
    created = datetime.fromtimestamp(layout.created_ms / 1000, UTC)
    name = f"{view.capitalize()} of {layout.name}, {created:%Y-%m-%d %H:%M} UTC"
    return json.dumps({"name": name, "createdAt": layout.created_ms, "state": json.dumps(_state(layout, view))})


def _state(layout: Layout, view: View) -> dict[str, Any]:
    conditions = {
        "points": f"tags.{KIND} != 'curve'",  # with the parent run, which is the way to the verdict
        "scaling": f"tags.{KIND} = 'curve'",
        "problems": f"tags.{PROBLEM} LIKE '%'",
    }
    params = [f"params.`{axis}`" for axis in layout.axes]
    columns = {
        "points": [*params, *(f"metrics.`{name}`" for name in layout.metrics), "tags.`status`", "tags.`findings`"],
        "scaling": [f"params.`{axis}`" for axis in layout.axes if axis in ("workload", "strategy", "xla_flags")],
        "problems": [*params, f"tags.`{PROBLEM}`", "tags.`findings`", "tags.`reason`"],
    }[view]
    if view == "scaling":
        charts = line_charts(layout.curves, layout.virtual_devices)
    else:
        charts = bar_charts(layout.metrics, layout.points if view == "points" else 0, layout.virtual_devices)
    return {
        "searchFilter": f"{of_sweep(layout.sweep_id)} and {conditions[view]}",
        "orderByKey": f"tags.`{ORDER}`",
        "orderByAsc": True,
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": _WIDTHS,
        "runsHiddenMode": "SHOW_ALL",
    } | charts
