"""What a search's driver and its worker agree on."""

from dataclasses import dataclass, replace

from pipeline.results.points import Point, WorkloadInfo

LAYOUTS = "layouts.py"


@dataclass(frozen=True)
class SearchOrder:
    """It holds secrets, and so travels through a file that has no name."""

    point: Point  # the cell, as a point of the strategy `jit`
    workload: WorkloadInfo
    own: list[Point]  # of the workload's own layouts, to be planned beside
    file: str  # for the layouts, in the sweep folder
    keep: int
    deadline: float | None  # by time.time()
    avoid: list[str]  # the sentences of layouts on which the compiler may have crashed
    channel: int = -1  # an open pipe, for news


def found_point(cell: Point, rank: int) -> Point:
    return replace(cell, strategy=f"found_{rank}", asked_mesh={})
