"""Charts as data: what `charts` selects and `drawing` draws."""

from dataclasses import dataclass
from typing import Literal

from pipeline.report.colours import Style
from pipeline.sweep.records import Status

Unit = Literal["count", "seconds", "bytes", "rate"]


@dataclass(frozen=True)
class Mark:
    value: float
    status: Status
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Curve:
    label: str
    style: Style
    variant: int  # tells apart curves of one strategy, such as sets of flags
    marks: list[tuple[float, Mark]]


@dataclass(frozen=True)
class Guide:
    """A line to judge the data by: ideal scaling, or a memory limit."""

    label: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Panel:
    title: str
    curves: list[Curve]
    guide: Guide | None = None


@dataclass(frozen=True)
class Lines:
    """Panels side by side, on logarithmic axes with one vertical scale."""

    x_label: str
    x_unit: Unit
    unit: Unit
    panels: list[Panel]


@dataclass(frozen=True)
class Bar:
    label: str
    style: Style
    mark: Mark
    text: str


@dataclass(frozen=True)
class Bars:
    subtitle: str
    bars: list[Bar]
    limit: float | None = None


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    body: Lines | Bars
    notes: list[str]
