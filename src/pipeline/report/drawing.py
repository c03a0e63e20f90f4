"""Charts as SVG. Each panel is a figure of its own, so that a narrow page stacks them and does not shrink them."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, MultipleLocator, NullLocator

from pipeline.report.shapes import AxisUnit, Bar, Bars, Chart, ChartCurve, Lines, Panel
from pipeline.wording import format_bytes, format_count, format_rate, format_seconds, printable

_PANEL_INCHES, _BARS_INCHES, _LINE_INCHES = (3.3, 2.7), 4.2, 0.17
_LETTER_INCHES = 0.072
_SVG_DPI = 72
_OUTLIER = 6  # times the next longest bar
_SAME_PLACE = 1.08  # the ratio within which one mark hides another
_CROWDED = 16  # marks on one curve
_INK, _FAINT, _GRID, _WRONG = "#1f2328", "#59636e", "#e4e7eb", "#c00000"
_DASHES = ("-", (0, (4, 2)), (0, (1, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (8, 2)), (0, (4, 1.5, 1, 1.5, 1, 1.5)))
_MARKERS = "pPh<>*"  # for further curves of one strategy
_GUIDE: dict[str, Any] = {"color": _INK, "linewidth": 0.8, "linestyle": (0, (2, 2))}
_STATUS_LOOKS: dict[str, dict[str, Any]] = {
    "wrong": {"marker": "x", "color": _WRONG, "markersize": 9, "markeredgewidth": 1.6},
    "unchecked": {"marker": "o", "color": _FAINT, "markersize": 10, "markerfacecolor": "none"},
    "too big": {"marker": "s", "color": _WRONG, "markersize": 10, "markerfacecolor": "none"},
    "lower bound": {"marker": "D", "color": _FAINT, "markersize": 9, "markerfacecolor": "none"},
}
_FORMATS: dict[AxisUnit, Callable[[float], str]] = {
    "count": format_count,
    "seconds": format_seconds,
    "bytes": format_bytes,
    "rate": format_rate,
}
_SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": _INK,
    "figure.titlesize": 10,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # or it is searched for at every drawing
    "axes.edgecolor": _FAINT,
    "axes.labelcolor": _FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "grid.color": _GRID,
    "legend.frameon": False,
    "legend.labelspacing": 0.3,
}


def svgs_of(chart: Chart, workload: str) -> list[str]:
    """One for each panel. The same text for the same chart, whatever the user's matplotlibrc says."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # Text stays text, so the browser finds a font for what Matplotlib's lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        body = chart.body
        figures = [_panel(body, panel) for panel in body.panels] if isinstance(body, Lines) else _bar_panels(body)
        return [_svg(figure, chart.title, ascii((workload, chart.name, n))) for n, figure in enumerate(figures)]


def load_fonts_and_backend() -> None:
    """Matplotlib would do so during the first chart."""
    figure = Figure(layout="constrained")
    figure.add_subplot()
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        _svg(figure, "title", "")


def _svg(figure: Figure, title: str, salt: str) -> str:
    matplotlib.rcParams["svg.hashsalt"] = salt
    figure.suptitle(_wrapped(title, 40), fontweight="bold")
    # Laid out here, since savefig would draw the whole figure twice for that.
    FigureCanvasSVG(figure)
    figure.set_dpi(_SVG_DPI)
    if figure.get_layout_engine():
        ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    output = io.StringIO()
    figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = output.getvalue()
    # Groups are numbered from 1 in every chart, and ids must be unique within the page.
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def _panel(body: Lines, panel: Panel) -> Figure:
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(title=_wrapped(panel.title, 36), xlabel=body.x_label, xscale="log", yscale="log")
    covered = [sum(_overlap(curve, later) for later in panel.curves[n + 1 :]) for n, curve in enumerate(panel.curves)]
    legend = [(_curve(axes, curve, count), curve.label) for curve, count in zip(panel.curves, covered, strict=True)]
    if panel.guide and len(set(panel.guide.points)) > 1:
        legend.append((axes.plot(*zip(*panel.guide.points, strict=True), zorder=4, **_GUIDE)[0], panel.guide.label))
    if panel.x_limit:
        legend.append((axes.axvline(panel.x_limit, **_GUIDE), f"limit, {format_bytes(panel.x_limit)}"))
    for status, look in _STATUS_LOOKS.items():
        if marked := [(x, mark.value) for curve in panel.curves for x, mark in curve.marks if mark.status == status]:
            legend.append((axes.plot(*zip(*marked, strict=True), linestyle="", zorder=3, **look)[0], status))

    marks = [pair for each in body.panels for curve in each.curves for pair in curve.marks]
    heights = [y for _, mark in marks for y in (mark.value, mark.low, mark.high) if y]
    heights += [y for each in body.panels if each.guide for _, y in each.guide.points]
    widths = [x for x, _ in marks] + [each.x_limit for each in body.panels if each.x_limit]
    axes.set(xlim=_scale(axes.xaxis, widths, body.x_unit, 4), ylim=_scale(axes.yaxis, heights, body.unit, 6))
    axes.grid()

    labels = [_wrapped(label, 36) for _, label in legend]
    columns = 2 if max(map(len, labels)) <= 16 else 1
    figure.legend([handle for handle, _ in legend], labels, loc="outside lower center", ncols=columns)
    lines = sum(label.count("\n") + 1 for label in labels) / columns + axes.get_title().count("\n")
    figure.set_size_inches(_PANEL_INCHES[0], _PANEL_INCHES[1] + _LINE_INCHES * lines)
    return figure


def _scale(axis: Axis, values: list[float], unit: AxisUnit, most_ticks: int) -> tuple[float, float]:
    """Limits that the panels of a chart share. They span a factor of two, so that noise is not blown up to a trend."""
    low, high = min(values), max(values)
    margin = max((high / low) ** 0.08, (2.1 * low / high) ** 0.5)
    if unit == "bytes" or (
        unit == "count" and all(value % 1 == 0 == int(value) & (int(value) - 1) for value in values)
    ):
        locator = LogLocator(2, (1, 1.5) if unit == "bytes" and high < 2 * low else (1,), numticks=most_ticks + 1)
    else:
        locator = LogLocator(subs=(1, 2, 5) if high / low < 2**most_ticks / 2 else (1,), numticks=most_ticks + 1)
    axis.set_major_locator(locator)
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _FORMATS[unit](value)))
    return low / margin, high * margin


def _overlap(one: ChartCurve, other: ChartCurve) -> bool:
    heights = {x: mark.value for x, mark in other.marks}
    ratios = (mark.value / heights[x] for x, mark in one.marks if heights.get(x))
    return 2 * sum(1 / _SAME_PLACE < ratio < _SAME_PLACE for ratio in ratios) >= len(one.marks)


def _curve(axes: Axes, curve: ChartCurve, covered: int) -> Artist:
    """One that later curves cover is drawn wider, so that it shows around them."""
    wider = min(covered, 3)
    colour, crowded = curve.style.colour, len(curve.marks) > _CROWDED
    bounded = [(x, mark.low, mark.high) for x, mark in curve.marks if mark.low and mark.high]
    if bounded and crowded:  # whiskers would merge into a block that hides the other curves
        xs, lows, highs = zip(*bounded, strict=True)
        axes.fill_between(xs, lows, highs, color=colour, alpha=0.2, linewidth=0)
    elif bounded:
        axes.vlines(*zip(*bounded, strict=True), color=colour, linewidth=0.9)
    return axes.plot(
        [x for x, _ in curve.marks],
        [mark.value for _, mark in curve.marks],
        color=colour,
        marker=_MARKERS[(curve.variant // 2 - 1) % len(_MARKERS)] if curve.variant > 1 else curve.style.marker,
        markersize=(2.5 if crowded else 5) + 2.5 * wider,
        markerfacecolor="white" if curve.variant % 2 else colour,
        linewidth=1.3 + 1.6 * wider,
        linestyle=_DASHES[curve.variant % len(_DASHES)] if len(curve.marks) > 1 else "",
    )[0]


def _bar_panels(panels: list[Bars]) -> list[Figure]:
    """On one scale. A bar that would flatten all others is cut off, and says its value."""
    ends = sorted((bar.mark.high or bar.mark.value for panel in panels for bar in panel.bars), reverse=True)
    outliers = [
        n for n in range(1, len(ends) // 2 + 1) if ends[n] and ends[n - 1] > _OUTLIER * ends[n] and ends[n + 1 :]
    ]
    longest = max(1.5 * ends[outliers[-1]] if outliers else ends[0], *(panel.limit or 0 for panel in panels))
    width = max(len(line) for panel in panels for bar in panel.bars for line in _wrapped(bar.label, 24).split("\n"))
    return [_bars(panel, longest or 1, width) for panel in panels]


def _bars(body: Bars, longest: float, label_width: int) -> Figure:
    labels = [_wrapped(bar.label, 24) for bar in body.bars]
    row = _LINE_INCHES * max(label.count("\n") + 1.4 for label in labels)
    height = 1.3 + row * len(labels) + 0.25 * bool(body.part or body.limit)
    figure, left = Figure((_BARS_INCHES + 0.4, height)), 0.15 + _LETTER_INCHES * label_width
    # Placed by hand, so that an inch means the same in every panel.
    place = left, 0.65, _BARS_INCHES - left - 0.75, row * len(labels) + 0.15
    axes = figure.add_axes(tuple(np.divide(place, [*figure.get_size_inches()] * 2)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _FORMATS[body.unit](value) if value else "0"))
    step = 2.0 ** math.floor(math.log2(longest)) if body.unit == "bytes" else None
    axes.xaxis.set_major_locator(MultipleLocator(step / (1 + (longest < 1.5 * step))) if step else MaxNLocator(3))
    figure.supxlabel(_wrapped(body.subtitle, 56), fontsize=9, color=_FAINT)
    rows, values = range(len(labels)), [min(bar.mark.value, longest) for bar in body.bars]
    axes.barh(rows, values, 0.7, color=[bar.style.colour for bar in body.bars], tick_label=labels)
    axes.tick_params(left=False, labelcolor=_INK)
    has_parts = body.part and any(bar.part for bar in body.bars)
    if has_parts:
        parts = [bar.part * value / (bar.mark.value or 1) for bar, value in zip(body.bars, values, strict=True)]
        starts = [value - part for value, part in zip(values, parts, strict=True)]
        axes.barh(rows, parts, 0.7, starts, color="white", edgecolor=_INK, linewidth=0.5, hatch="////", label=body.part)
    for number, bar in enumerate(body.bars):
        _bar_end(axes, number, bar, longest)
    if body.limit:
        axes.axvline(body.limit, label=f"limit, {format_bytes(body.limit)}", **_GUIDE)
    if has_parts or body.limit:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    axes.set(xlim=(0, 1.02 * longest), ylim=(len(labels) - 0.5, -0.5))
    return figure


def _bar_end(axes: Axes, row: int, bar: Bar, longest: float) -> None:
    mark = bar.mark
    if mark.value > longest:
        axes.plot([0.9 * longest], [row], marker=(2, 0, -25), markersize=16, markeredgewidth=4, color="white")
    elif mark.low is not None and mark.high is not None:
        axes.plot([mark.low, mark.high], [row, row], color=_INK, linewidth=0.9, marker="|")
    text = bar.text + (f" ({mark.status})" if mark.status not in ("ok", "planned") else "")
    colour = _WRONG if mark.status in ("wrong", "too big") else _INK
    axes.annotate(
        text,
        (min(mark.high or mark.value, longest), row),
        (4, 0),
        textcoords="offset points",
        va="center",
        color=colour,
    )


def _wrapped(text: str, width: int) -> str:
    """At most three printable lines. Names often differ only at their ends, so the middle gives way."""
    line, most = printable(text).replace("\n", " "), 5 * width // 2
    return textwrap.fill(line if len(line) <= most else f"{line[: most // 2]}…{line[-(most // 2) :]}", width)
