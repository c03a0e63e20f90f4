"""The charts of a saved view, in the UI's undocumented format."""

from typing import Any

from pipeline.report.tracking.curves import DEVICES, INTERVALS

_OTHER_METRICS = "Model metrics"  # the UI's name for the section that it fills with every further metric
_VIRTUAL = " (virtual: not real scaling)"  # the UI cuts headings near 40 characters


def bar_charts(metrics: list[str], points: int, virtual_devices: bool) -> dict[str, Any]:
    heading = "In list order" + _VIRTUAL * virtual_devices
    sections = [_section("points", heading) | {"cardHeight": min(max(360, 150 + 14 * points), 1200)}]
    return _state(sections, [_chart("BAR", "points", metric) for metric in metrics], [_OTHER_METRICS])


def line_charts(by_heading: dict[str, list[str]], virtual_devices: bool) -> dict[str, Any]:
    sections, charts = [], []
    for index, (heading, metrics) in enumerate(by_heading.items()):
        sections.append(_section(f"s{index}", heading + _VIRTUAL * virtual_devices) | {"cardHeight": 400})
        for metric in metrics:
            axes = {
                "xAxisKey": "metric",
                "selectedXAxisMetricKey": DEVICES,
                "useGlobalXaxisKey": False,
                "displayPoints": True,
                "lineSmoothness": 0,  # left out, the UI draws a moving average instead of the measurements
            }
            charts.append(_chart("LINE", f"s{index}", f"{metric}/{heading}") | axes)
    timed = any("time_ms" in metrics for metrics in by_heading.values())
    return _state(sections, charts, [INTERVALS] * timed + [_OTHER_METRICS])


def _state(sections: list[dict[str, Any]], charts: list[dict[str, Any]], folded: list[str]) -> dict[str, Any]:
    sections = sections + [_section(name, name) | {"display": False} for name in folded]
    return {"compareRunSections": sections, "compareRunCharts": charts, "isAccordionReordered": True}


def _section(uuid: str, heading: str) -> dict[str, Any]:
    return {"uuid": uuid, "name": heading, "display": True, "isReordered": True, "deleted": False, "isGenerated": False}


def _chart(kind: str, section: str, metric: str) -> dict[str, Any]:
    return {
        "uuid": f"{section}-{metric.partition('/')[0]}",
        "type": kind,
        "metricKey": metric,
        "metricSectionId": section,
        "isGenerated": False,
        "deleted": False,
        "runsCountToCompare": 100,
    }
