"""What a search's driver and its worker agree on."""

from dataclasses import replace
from typing import Any, TypedDict

from pipeline.results.points import Point

LAYOUTS = "layouts.py"


class Request(TypedDict):
    point: dict[str, Any]  # the cell, as a point of the strategy `jit`
    own: list[str]  # ids of the points of the workload's own layouts, to be planned beside
    file: str  # for the layouts, in the sweep folder
    deadline: float | None  # by time.time()
    avoid: list[str]  # the sentences of layouts on which the compiler may have crashed


def found_point(cell: Point, rank: int) -> Point:
    return replace(cell, strategy=f"found_{rank}", asked_mesh={})
