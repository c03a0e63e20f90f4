"""What a rank needs to know of its job. A script's rank runs in the user's Python, which cannot read the manifest."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.results.launches import Launch
from pipeline.results.points import Point
from pipeline.results.searches import SearchOrder
from pipeline.results.writer import RecordWriter


@dataclass(frozen=True)
class RankSettings:
    job: str
    rank: int
    local_rank: int
    platform: str
    device_memory: int | None
    startup_timeout_s: float
    profiles: bool
    vary_inputs: bool


@dataclass(frozen=True)
class PlanSettings:
    target: dict[str, object]  # its keys
    limit_bytes: int | None  # of one device
    on_slurm: bool  # so that a point's nodes are the cluster's, and not the target's


@dataclass(frozen=True)
class Assignment:
    """One point of a script. It holds secrets, and so travels through a file that has no name."""

    point: Point
    settings: RankSettings
    address: str  # this rank's, for the others
    launch: Launch
    writer: RecordWriter
    plan: PlanSettings | None = None
    search: SearchOrder | None = None

    @property
    def folder(self) -> Path:
        return self.writer.path
