"""Charts as SVG.

Margins and legends are placed by arithmetic, and logarithms are taken here and drawn on linear axes, because
Matplotlib's layout engines and logarithmic locators would cost more than all the rest of a report.
"""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon, Rectangle

from pipeline.report.shapes import Bars, Chart, Curve, Lines, Mark
from pipeline.report.ticks import FORMATS, data_ticks, round_ticks
from pipeline.wording import format_bytes, printable

# Lengths are in points.
_PANEL_WIDTH, _PANEL_HEIGHT, _PANEL_GAP, _TICK_ROOM = 196, 160, 14, 56
_CHART_WIDTH, _ROW, _CHARACTER = 400, 15, 5.4
# Equal curves would hide each other, so at each device count they stand this far apart.
_SHIFT = 3.0
_CROWDED = 16  # marks on one curve
_INK, _FAINT, _GRID, _WRONG = "#1f2328", "#59636e", "#e4e7eb", "#c00000"
_DASHES = ("-", (0, (4, 2)), (0, (1, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (8, 2)), (0, (4, 1.5, 1, 1.5, 1, 1.5)))
_GUIDE: dict[str, Any] = {"color": _INK, "linewidth": 0.8, "linestyle": (0, (2, 2))}
_STATUS_LOOKS: dict[str, dict[str, Any]] = {
    "wrong": {"linestyle": "", "marker": "x", "color": _WRONG, "markersize": 9, "markeredgewidth": 1.6},
    "unchecked": {"linestyle": "", "marker": "o", "color": _FAINT, "markersize": 10, "markerfacecolor": "none"},
}
_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": _INK,
}


def svg_of(chart: Chart, workload: str) -> str:
    """The same text for the same chart, whatever the user's matplotlibrc says."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # Text stays text, so the browser finds a font for what Matplotlib's lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS | {"svg.hashsalt": ascii((workload, chart.name))})
        figure = _lines(chart.body) if isinstance(chart.body, Lines) else _bars(chart.body)
        _write(figure, 8, figure.get_figheight() * 72 - 12, f"{_short(workload, 24)}: {chart.title.lower()}", size=11)
        output = io.StringIO()
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = output.getvalue()
    # Groups are numbered from 1 in every chart, and ids must be unique within the page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def _lines(body: Lines) -> Figure:
    width = max(_CHART_WIDTH, _TICK_ROOM + len(body.panels) * (_PANEL_WIDTH + _PANEL_GAP))
    panel_width = (width - _TICK_ROOM) / len(body.panels) - _PANEL_GAP
    legend = _legend_entries(body)
    places = _flow([len(label) * _CHARACTER + 38 for label in legend], width - 12)
    bottom = (places[-1][1] + 1) * _ROW + 38
    figure = Figure((width / 72, (bottom + _PANEL_HEIGHT + 42) / 72), dpi=72)
    for (label, look), (left, row) in zip(legend.items(), places, strict=True):
        height = bottom - 42 - row * _ROW
        sample = Line2D([(12 + left + x) / 72 for x in (0, 11, 22)], [height / 72] * 3, markevery=[1], **look)
        sample.set_transform(figure.dpi_scale_trans)
        figure.add_artist(sample)
        _write(figure, left + 38, height, label)

    marks = [pair for panel in body.panels for curve in panel.curves for pair in curve.marks]
    guides = [point for panel in body.panels if panel.guide for point in panel.guide.points]
    heights = [y for _, mark in marks for y in (mark.value, mark.low, mark.high) if y] + [y for _, y in guides]
    x_limits, y_limits = _padded([x for x, _ in marks], 0.1), _padded(heights, 0.06)
    x_ticks = data_ticks({x for x, _ in marks}, body.x_unit, int(panel_width * 0.86 / _CHARACTER))
    y_ticks = round_ticks(math.exp(y_limits[0]), math.exp(y_limits[1]), body.unit)
    for index, panel in enumerate(body.panels):
        left = _TICK_ROOM + index * (panel_width + _PANEL_GAP)
        axes = _axes(figure, left, bottom, panel_width, _PANEL_HEIGHT, x_limits, y_limits)
        _grid(axes, x_ticks, y_ticks, FORMATS[body.x_unit], FORMATS[body.unit] if index == 0 else None)
        _write(figure, left + panel_width / 2, bottom + _PANEL_HEIGHT + 9, panel.title, ha="center")
        _write(figure, left + panel_width / 2, bottom - 23, body.x_label, ha="center", color=_FAINT)
        if panel.guide:
            _trace(axes, panel.guide.points, **_GUIDE)
        # Along a size axis the curves are steep, and a shift would read as a difference in speed.
        gap = min(_SHIFT, 12 / len(panel.curves)) if body.x_label == "devices" else 0
        step = gap * (x_limits[1] - x_limits[0]) / panel_width
        for position, curve in enumerate(panel.curves):
            offset = position - (len(panel.curves) - 1) / 2
            _curve(axes, curve, math.exp(offset * step), 1 if gap else 1 - 0.8 * offset / len(panel.curves))
    return figure


def _legend_entries(body: Lines) -> dict[str, dict[str, Any]]:
    curves = {curve.label: curve for panel in body.panels for curve in panel.curves}
    entries: dict[str, dict[str, Any]] = {}
    for label, curve in curves.items():
        entries[_distinct(_short(label, 44), entries)] = _look(curve)
    for label in dict.fromkeys(panel.guide.label for panel in body.panels if panel.guide):
        entries[_distinct(label, entries)] = _GUIDE
    statuses = {mark.status for panel in body.panels for curve in panel.curves for _, mark in curve.marks}
    for status in sorted(statuses & _STATUS_LOOKS.keys()):
        entries[_distinct(status, entries)] = _STATUS_LOOKS[status]
    return entries


def _distinct(label: str, taken: dict[str, Any]) -> str:
    return _distinct(label + " ", taken) if label in taken else label


def _flow(widths: list[float], room: float) -> list[tuple[float, int]]:
    """The left edge and row of each item, wrapped like words."""
    places, left, row = [], 0.0, 0
    for width in widths:
        if left and left + width > room:
            left, row = 0.0, row + 1
        places.append((left, row))
        left += width
    return places


def _look(curve: Curve) -> dict[str, Any]:
    return {
        "color": curve.style.colour,
        "marker": curve.style.marker,
        "markersize": 5 if len(curve.marks) <= _CROWDED else 2.5,
        "markerfacecolor": "white" if curve.variant % 2 else curve.style.colour,
        "linewidth": 1.3,
        "linestyle": _DASHES[curve.variant % len(_DASHES)],
    }


def _curve(axes: Axes, curve: Curve, shift: float, weight: float) -> None:
    look = _look(curve)
    look |= {name: look[name] * weight for name in ("markersize", "linewidth")}
    marks = [(x * shift, mark) for x, mark in curve.marks]
    _trace(axes, [(x, mark.value) for x, mark in marks], **look)
    bounded = [(x, mark.low, mark.high) for x, mark in marks if mark.low and mark.high]
    if len(bounded) > _CROWDED:  # whiskers would merge into a block that hides the other curves
        outline = [(x, low) for x, low, _ in bounded] + [(x, high) for x, _, high in reversed(bounded)]
        corners = [(math.log(x), math.log(y)) for x, y in outline]
        axes.add_artist(Polygon(corners, facecolor=curve.style.colour, alpha=0.2, linewidth=0))
    else:
        whiskers = [(x, y) for x, low, high in bounded for y in (low, high, math.nan)]
        _trace(axes, whiskers, color=curve.style.colour, linewidth=0.9, marker="_", markersize=4)
    for status, overlay in _STATUS_LOOKS.items():
        _trace(axes, [(x, mark.value) for x, mark in marks if mark.status == status], zorder=3, **overlay)


def _trace(axes: Axes, points: Sequence[tuple[float, float]], **look: Any) -> None:
    if points:
        axes.add_line(Line2D([math.log(x) for x, _ in points], [math.log(y) for _, y in points], **look))


def _padded(values: list[float], share: float) -> tuple[float, float]:
    """Limits, as logarithms, that span at least a factor of two, so that noise is not blown up into a trend."""
    low, high = math.log(min(values)), math.log(max(values))
    margin = max((high - low) * share, (math.log(2.1) - (high - low)) / 2)
    return low - margin, high + margin


def _grid(
    axes: Axes,
    x_ticks: list[float],
    y_ticks: list[float],
    x_format: Callable[[float], str],
    y_format: Callable[[float], str] | None,
) -> None:
    (left, right), (bottom, top) = map(math.exp, axes.get_xlim()), map(math.exp, axes.get_ylim())
    rules = [(x, y) for x in x_ticks for y in (bottom, top, math.nan)]
    rules += [(x, y) for y in y_ticks for x in (left, right, math.nan)]
    _trace(axes, rules, color=_GRID, linewidth=0.7, zorder=0)
    _trace(axes, [(left, top), (left, bottom), (right, bottom)], color=_FAINT, linewidth=0.7, clip_on=False)
    for x in x_ticks:
        axes.text(math.log(x), -0.08, x_format(x), transform=axes.get_xaxis_transform(), ha="center", color=_FAINT)
    if y_format:
        beside = axes.get_yaxis_transform()
        for y in y_ticks:
            axes.text(-0.025, math.log(y), y_format(y), transform=beside, ha="right", va="center", color=_FAINT)


def _bars(body: Bars) -> Figure:
    labels = [_short(bar.label, 44) for bar in body.bars]
    left, room = max(map(len, labels)) * _CHARACTER + 18, 170
    width, rows = max(left + room + 110, 330), len(labels)
    bottom = 22 if body.limit else 8
    figure = Figure((width / 72, (bottom + rows * (_ROW + 3) + 42) / 72), dpi=72)
    longest = max(body.limit or 0, *(bar.mark.high or bar.mark.value for bar in body.bars)) or 1
    axes = _axes(figure, left, bottom, room, rows * (_ROW + 3), (0, longest), (rows - 0.5, -0.5))
    _write(figure, 8, bottom + rows * (_ROW + 3) + 13, body.subtitle, color=_FAINT)
    for row, (label, bar) in enumerate(zip(labels, body.bars, strict=True)):
        axes.add_artist(Rectangle((0, row - 0.35), bar.mark.value, 0.7, facecolor=bar.style.colour, clip_on=False))
        axes.text(-longest * 0.04, row, label, ha="right", va="center")
        _bar_end(axes, row, bar.mark, bar.text, longest * 0.04)
    if body.limit:
        axes.add_line(Line2D([body.limit] * 2, [-0.5, rows - 0.5], clip_on=False, **_GUIDE))
        axes.text(body.limit, rows, f"limit, {format_bytes(body.limit)}", ha="center", va="center", color=_FAINT)
    return figure


def _bar_end(axes: Axes, row: int, mark: Mark, text: str, gap: float) -> None:
    if mark.low is not None and mark.high is not None:
        axes.add_line(Line2D([mark.low, mark.high], [row, row], color=_INK, linewidth=0.9, marker="|", clip_on=False))
    remark = f" ({mark.status})" if mark.status in ("wrong", "unchecked", "failed") else ""
    colour = _WRONG if mark.status == "wrong" else _INK
    axes.text((mark.high or mark.value) + gap, row, text + remark, va="center", color=colour)


def _axes(
    figure: Figure,
    left: float,
    bottom: float,
    width: float,
    height: float,
    x_limits: tuple[float, float],
    y_limits: tuple[float, float],
) -> Axes:
    across, up = figure.get_size_inches() * 72
    axes = figure.add_axes((left / across, bottom / up, width / across, height / up), xlim=x_limits, ylim=y_limits)
    axes.set_axis_off()
    return axes


def _write(figure: Figure, x: float, y: float, text: str, **look: Any) -> None:
    figure.text(x / 72, y / 72, text, transform=figure.dpi_scale_trans, va="center", **look)


def _short(text: str, most: int) -> str:
    """One printable line. Names often differ only at their ends, so the middle gives way."""
    line = printable(text).replace("\n", " ")
    return line if len(line) <= most else f"{line[: most // 2]}…{line[-(most // 2 - 1) :]}"
