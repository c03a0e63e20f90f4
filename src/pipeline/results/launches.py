"""The files through which a job's ranks, their shepherds and the submitting process tell each other what happened.

A launch is one start of a job's ranks. When a point kills them, the next launch runs the rest in the same job.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from pipeline.results.files import names_in, read_json, write_json
from pipeline.results.records import FailureInfo, Record
from pipeline.results.validation import read_as

START = "starting"  # the stage before any point
IMPORT = "importing"  # the stage that a workload's points share
WAIT = "waiting"  # of a rank that has done its part of a step
HEADING = re.compile(r"rank \d+( of \d+ on |: )")  # a rank prints one as it starts, and one for each point
STORAGE_EXIT = 74  # a rank could not write to the sweep folder (EX_IOERR)


class Activity(TypedDict):
    point: str
    stage: str


class RankFault(TypedDict):
    """An exception that a rank could not share with the others."""

    time: float
    point: str | None
    stage: str
    status: Literal["failed", "skipped"]
    reason: str
    traceback: str | None
    secondary: bool  # another rank was already gone


class Exit(TypedDict):
    time: float
    code: int | None  # negative for a signal; None if the shepherd ended it because another rank had failed
    reason: str | None  # set if the shepherd ended it for a reason of its own


class LaunchOutcome(TypedDict):
    """Why a job gave up with points left, none of which is to blame."""

    kind: Literal["cannot_start", "storage", "lost"]
    reason: str  # a sentence for cannot_start, else a clause
    failure: FailureInfo


@dataclass(frozen=True)
class Launch:
    path: Path

    @classmethod
    def numbered(cls, job_folder: Path, restart: int, number: int) -> "Launch":
        # A requeued job keeps its id, and must not meet the address that its earlier self published.
        return cls(job_folder / f"launch-{restart:02}-{number:04}")

    @classmethod
    def last_in(cls, job_folder: Path) -> "Launch | None":
        """The last launch that had points to run."""
        return next((launch for launch in cls._newest_first(job_folder) if launch.point_ids() != []), None)

    @classmethod
    def newest_in(cls, job_folder: Path) -> "Launch | None":
        return next(iter(cls._newest_first(job_folder)), None)

    @classmethod
    def has_finished(cls, job_folder: Path) -> bool:
        """A job ends in order by beginning a launch with no points."""
        return (newest := cls.newest_in(job_folder)) is not None and newest.point_ids() == []

    @classmethod
    def has_given_up(cls, job_folder: Path) -> bool:
        return (newest := cls.newest_in(job_folder)) is not None and newest.has("outcome.json")

    @classmethod
    def _newest_first(cls, job_folder: Path) -> "list[Launch]":
        names = sorted((name for name in names_in(job_folder) if name.startswith("launch-")), reverse=True)
        return [cls(job_folder / name) for name in names]

    @property
    def restart(self) -> int:
        """How often SLURM had requeued the job."""
        return int(self.path.name.split("-")[1])

    @property
    def number(self) -> int:
        return int(self.path.name.split("-")[2])

    def has(self, name: str) -> bool:
        return self.path.name in names_in(self.path.parent) and name in names_in(self.path)

    def point_ids(self) -> list[str] | None:
        return read_as(self.path / "points.json", list[str]) if self.has("points.json") else None

    def begin(self, point_ids: list[str]) -> None:
        write_json(self.path / "points.json", point_ids)

    def activity(self) -> Activity | None:
        return read_as(self.path / "activity.json", Activity)

    def announce(self, activity: Activity) -> None:
        """In place, in one write: replacing the file would take a millisecond from each block of timed calls."""
        with os.fdopen(os.open(self.path / "activity.json", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(json.dumps(activity).encode().ljust(os.fstat(file.fileno()).st_size))

    def verdict(self) -> Record | None:
        record: Record | None = read_json(self.path / "verdict.json")
        return record

    def keep_verdict(self, record: Record) -> None:
        """Of a wrong point, which stays wrong if the launch dies while it looks for the line."""
        write_json(self.path / "verdict.json", record, mode=0o600)

    def ask_for_fresh_start(self) -> None:
        """The ranks are about to leave of their own accord, and no point is to blame."""
        write_json(self.path / "fresh-start.json", True)

    def wants_fresh_start(self) -> bool:
        return self.has("fresh-start.json")

    def fault(self, rank: int) -> RankFault | None:
        return read_as(self.path / f"fault-{rank}.json", RankFault)

    def write_fault(self, rank: int, fault: RankFault) -> None:
        write_json(self.path / f"fault-{rank}.json", fault, mode=0o600)

    def script_log(self, rank: int) -> Path:
        """A script has a launch of its own for each point, and its output goes here."""
        return self.path / f"script-{rank}.log"

    def log(self, job: str, rank: int) -> Path:
        return self.script_log(rank) if self.has(self.script_log(rank).name) else log_path(self.path.parent, job, rank)

    def stack_path(self, rank: int) -> Path:
        """Empty, unless the rank ran out of time: then it holds where each thread was."""
        return self.path / f"stack-{rank}.txt"

    def exits(self) -> dict[int, Exit]:
        ranks = [int(name[5:-5]) for name in names_in(self.path) if name.startswith("exit-")]
        found = {rank: read_as(self.path / f"exit-{rank}.json", Exit) for rank in sorted(ranks)}
        return {rank: ended for rank, ended in found.items() if ended}

    def write_exit(self, rank: int, ended: Exit) -> None:
        write_json(self.path / f"exit-{rank}.json", ended)

    def has_exit(self) -> bool:
        """Whatever its status, one rank's exit is the end of the launch."""
        return any(name.startswith("exit-") for name in names_in(self.path))

    def outcome(self) -> LaunchOutcome | None:
        return read_as(self.path / "outcome.json", LaunchOutcome) if self.has("outcome.json") else None

    def write_outcome(self, outcome: LaunchOutcome) -> None:
        write_json(self.path / "outcome.json", outcome, mode=0o600)


def log_path(job_folder: Path, job: str, rank: int) -> Path:
    """Where submitit puts a rank's output."""
    return job_folder / f"{job}_{rank}_log.out"


def tail(log: Path, lines: int) -> list[str]:
    """The last lines that are not blank; none if the file cannot be read."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 65536))
            return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()][-lines:]
    except OSError:
        return []
