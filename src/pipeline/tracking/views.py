"""Saved views. Without one the UI shows no param or metric, and hides child runs.

Their format is undocumented; the tests open them in a browser. Whether a view opens on its charts is part of its link,
and cannot be saved. So a view of charts is saved without a name, which keeps it out of the UI's menu.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pipeline.tracking.curves import DEVICES, INTERVALS, Charts
from pipeline.tracking.outline import Outline
from pipeline.tracking.runs import KIND, NOTE, ORDER, PROBLEM, SWEEP_LABEL, fingerprint, of_sweep
from pipeline.tracking.store import Store

_VIEWS = "mlflow.sharedViewState."
_OURS = f"{_VIEWS}shardsweep-"
# The UI refuses to save a 41st view, and some room should be left for the user's own.
MOST_VIEWS = 30
ALL_SWEEPS = "all"

_OTHER_METRICS = "Model metrics"  # the UI's name for the section that it fills with every further metric
_CONDITIONS = {
    "points": f"tags.{KIND} != 'curve'",  # with the parent run, which holds the advice
    "problems": f"tags.{PROBLEM} LIKE '%'",
}
# Pixels. Columns that are not listed get room for their heading.
_WIDTHS = {"status": 85, "rank": 90, SWEEP_LABEL: 230, PROBLEM: 100, NOTE: 700, "reason": 900}
_NAME, _CREATED = "tags.`mlflow.runName`", "runDateAndNestInfo"


def route(experiment_id: str, sweep_id: str, view: str = "points") -> str:
    charts = "&compareRunsMode=CHART" if view.startswith("scaling") else ""
    # Without workflowType the UI opens on its GenAI pages.
    query = f"viewStateShareKey={_tag(sweep_id, view).removeprefix(_VIEWS)}&workflowType=machine_learning{charts}"
    return f"#/experiments/{experiment_id}/runs?{query}"


def scaling_views(outline: Outline) -> dict[str, Charts]:
    return {f"scaling{number or ''}": charts for number, charts in enumerate(outline.charts)}


def save_views(store: Store, experiment_id: str, outline: Outline) -> None:
    """Also prunes our oldest views. The user's own are never touched."""
    saved = store.call(store.client.get_experiment, experiment_id).tags
    views = {view: _table(outline, view) for view in outline.columns}
    views[ALL_SWEEPS] = _all_sweeps(outline)
    views |= {view: _charts(outline, charts) for view, charts in scaling_views(outline).items()}
    wanted = {_tag(outline.sweep_id, view): json.dumps(value) for view, value in views.items()}
    for name, value in wanted.items():
        if saved.get(name) != value:
            store.call(store.client.set_experiment_tag, experiment_id, name, value)
    for name in _surplus(saved, wanted):
        store.call(_delete_view, store, experiment_id, name)


def _surplus(saved: Mapping[str, str], wanted: Mapping[str, str]) -> list[str]:
    """This sweep's views that it no longer has, and all of the oldest sweeps', until the menu is short enough."""
    views = {name: _fields(value) for name, value in {**saved, **wanted}.items() if name.startswith(_VIEWS)}
    ours = sorted((name for name in views if name.startswith(_OURS)), key=lambda n: (views[n].get("createdAt", 0), n))
    current, *_ = map(_sweep_of, wanted)
    surplus = [name for name in ours if _sweep_of(name) == current and name not in wanted]
    for sweep in dict.fromkeys(map(_sweep_of, ours)):
        listed = [name for name in views if name not in surplus and ("name" in views[name] or name not in ours)]
        if sweep != current and len(listed) > MOST_VIEWS:
            surplus += [name for name in ours if _sweep_of(name) == sweep]
    return surplus


def _sweep_of(tag: str) -> str:
    return tag.rpartition("-")[0]


def _fields(value: str) -> dict[str, Any]:
    try:
        fields = json.loads(value)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _delete_view(store: Store, experiment_id: str, name: str) -> None:
    from mlflow.exceptions import MlflowException

    try:
        store.client.delete_experiment_tag(experiment_id, name)
    except MlflowException as error:
        # Another sweep pruned it first, or this user or this server cannot delete tags: none of it harms the runs.
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED", "ENDPOINT_NOT_FOUND"):
            raise


def _tag(sweep_id: str, view: str) -> str:
    return f"{_OURS}{fingerprint(sweep_id)[:12]}-{view}"


def _table(outline: Outline, view: str) -> dict[str, Any]:
    created, columns = datetime.fromtimestamp(outline.created_ms / 1000, UTC), outline.columns[view]
    headings = {column: column.partition(".")[2].strip("`") for column in columns}
    letters = {column: max(len(heading), outline.longest_cells.get(heading, 0)) for column, heading in headings.items()}
    widths = {column: _WIDTHS.get(headings[column], 28 + round(7.3 * count)) for column, count in letters.items()}
    # The date is the same in every row, so only the icon before it gets room.
    widths = {_NAME: 66 + round(7 * outline.longest_name), _CREATED: 36} | widths
    state = _runs(outline, _CONDITIONS[view])
    state |= {"selectedColumns": columns, "columnOrder": list(widths), "columnWidths": widths}
    name = f"{view.capitalize()} of {outline.name}, {created:%Y-%m-%d %H:%M} UTC"
    # Servers from before views had names read the same keys at the top.
    return state | {"name": name, "createdAt": outline.created_ms, "state": json.dumps(state)}


def _all_sweeps(outline: Outline) -> dict[str, Any]:
    """The same point of each sweep side by side, to tick and compare. It has no name, and so is in no menu."""
    columns = [f"tags.`{SWEEP_LABEL}`", *outline.columns["points"]]
    state = _table(replace(outline, columns={"points": columns}), "points")
    order = {"searchFilter": f"tags.{KIND} = 'point'", "orderByKey": "tags.`point_id`", "orderByAsc": True}
    return {key: value for key, value in state.items() if key not in ("name", "state")} | order


def _charts(outline: Outline, charts: Charts) -> dict[str, Any]:
    # The UI cuts headings near 40 characters.
    heading = charts.heading + " (virtual devices)" * outline.virtual_devices
    sections = [_section("curves", heading) | {"display": True, "cardHeight": 400}]
    sections += [_section(name, name) for name in (INTERVALS, _OTHER_METRICS)]
    return _runs(outline, charts.condition) | {
        "createdAt": outline.created_ms,
        "runsHiddenMode": "SHOW_ALL",
        "compareRunSections": sections,
        "compareRunCharts": list(map(_line_chart, charts.metrics)),
        "isAccordionReordered": True,
    }


def _runs(outline: Outline, condition: str) -> dict[str, Any]:
    search = f"{of_sweep(outline.sweep_id)} and {condition}"
    return {"searchFilter": search, "orderByKey": f"tags.`{ORDER}`", "orderByAsc": True}


def _section(uuid: str, heading: str) -> dict[str, Any]:
    return {
        "uuid": uuid,
        "name": heading,
        "display": False,
        "isReordered": True,
        "deleted": False,
        "isGenerated": False,
    }


def _line_chart(metric: str) -> dict[str, Any]:
    return {
        "uuid": metric.partition("/")[0],
        "type": "LINE",
        "metricKey": metric,
        "metricSectionId": "curves",
        "isGenerated": False,
        "deleted": False,
        "runsCountToCompare": 100,
        "xAxisKey": "metric",
        "selectedXAxisMetricKey": DEVICES,
        "useGlobalXaxisKey": False,
        "displayPoints": True,
        "lineSmoothness": 0,  # left out, the UI draws a moving average instead of the measurements
    }
