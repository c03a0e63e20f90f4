"""What can end a point, and how it is put to the user."""

import re
import sysconfig
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline import resources

# The compiler's errors quote the stack at which the operation was traced.
_XLA_FRAME = re.compile(r"^ +(\S.*):(\d+):\d+ \[.*\]$", re.M)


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
    first = next((number for number, frame in enumerate(report.stack) if is_users(frame.filename)), None)
    if first is not None:  # else the fault may be ours, and our frames are what there is to see
        report.stack = traceback.StackSummary.from_list(report.stack[first:])
    lines = "".join(report.format()).splitlines(keepends=True)
    text = "".join(line for line in lines if not (frame := _XLA_FRAME.match(line)) or is_users(frame[1]))
    reason = f"{f'Rank {rank}' if several else 'It'} {raised(error, stage)}"
    return Trouble("failed", reason, stage, rank, time.time(), text)


def raised(error: BaseException, stage: str) -> str:
    """'raised ValueError at my.py:12 while compiling: its message.'"""
    innermost_first = [(frame.filename, frame.lineno) for frame in reversed(traceback.extract_tb(error.__traceback__))]
    innermost_first += _XLA_FRAME.findall(str(error))
    place = next((f" at {Path(file).name}:{line}" for file, line in innermost_first if is_users(file)), "")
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
