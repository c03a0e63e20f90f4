"""Charts as data: what `charts` selects and `drawing` draws."""

from dataclasses import dataclass
from typing import Literal

from pipeline.report.colours import Style

AxisUnit = Literal["count", "seconds", "bytes", "rate"]


@dataclass(frozen=True)
class Mark:
    value: float
    status: str  # the point's, or "too big" or "lower bound"
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class ChartCurve:
    label: str
    style: Style
    variant: int  # tells apart curves of one strategy, such as meshes
    marks: list[tuple[float, Mark]]


@dataclass(frozen=True)
class Guide:
    """A line to judge the data by: ideal scaling, or a memory limit."""

    label: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Panel:
    title: str
    curves: list[ChartCurve]
    guide: Guide | None = None
    x_limit: float | None = None  # bytes


@dataclass(frozen=True)
class Lines:
    """Panels that share their logarithmic scales."""

    x_label: str
    x_unit: AxisUnit
    unit: AxisUnit
    panels: list[Panel]


@dataclass(frozen=True)
class Bar:
    label: str
    style: Style
    mark: Mark
    text: str
    part: float = 0  # the length of its hatched end


@dataclass(frozen=True)
class Bars:
    subtitle: str
    unit: AxisUnit
    bars: list[Bar]
    limit: float | None = None
    part: str | None = None  # what the hatched ends are


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    body: Lines | list[Bars]
    notes: list[str]
