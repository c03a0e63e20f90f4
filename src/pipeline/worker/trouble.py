"""What can end a point, and how it is put to the user."""

import sysconfig
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline import resources


class PointError(Exception):
    """Ends a point with this very sentence as its reason, and no traceback."""

    status: Literal["failed", "skipped"] = "failed"


class NotApplicableError(PointError):
    """The strategy cannot apply to this point."""

    status = "skipped"


class ContractError(PointError):
    """The workload's file breaks the contract. `problem` continues a sentence that starts with the file's name."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"The workload {problem}")
        self.problem = problem


@dataclass(frozen=True)
class Trouble:
    """An error in a form that can travel between ranks."""

    status: Literal["failed", "skipped"]
    reason: str
    stage: str
    rank: int
    time: float
    traceback: str | None


class PointEndedError(Exception):
    """Raised on every rank alike, once they agree on the trouble."""

    def __init__(self, trouble: Trouble) -> None:
        super().__init__(trouble.reason)
        self.trouble = trouble


def describe_error(error: BaseException, stage: str, rank: int, *, several: bool = False) -> Trouble:
    if isinstance(error, PointError):
        return Trouble(error.status, str(error), stage, rank, time.time(), None)
    report = traceback.TracebackException.from_exception(error)
    own = [frame for frame in report.stack if not _is_ours(frame.filename)]
    if own:  # else the fault may be ours, and our frames are what there is to see
        report.stack = traceback.StackSummary.from_list(own)
    reason = f"{f'Rank {rank}' if several else 'It'} {raised(error, stage)}"
    return Trouble("failed", reason, stage, rank, time.time(), "".join(report.format()))


def raised(error: BaseException, stage: str) -> str:
    """'raised ValueError at my.py:12 while compiling: its message.'"""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"raised {type(error).__name__}{place} while {stage}: {first_line(error)}".rstrip(":. ") + "."


def is_users(filename: str) -> bool:
    path = Path(filename)
    if path.is_relative_to(resources.JOBS):
        return True
    library = "-packages" in filename or path.is_relative_to(sysconfig.get_path("stdlib"))
    return path.is_absolute() and not library and not path.is_relative_to(resources.PACKAGE)


def first_line(error: BaseException, limit: int = 300) -> str:
    line = (str(error).strip().splitlines() or [""])[0].strip()
    return line if len(line) <= limit else line[:limit] + "..."


def _is_ours(filename: str) -> bool:
    return filename.startswith("<frozen ") or Path(filename).is_relative_to(resources.PACKAGE / "worker")
