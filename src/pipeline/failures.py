"""What can end a point, and how it is put to the user."""

import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.ownership import is_installed_model, is_library, place
from pipeline.results.records import FailureInfo, Record

# The compiler's errors quote the stack at which the operation was traced.
_XLA_FRAME = re.compile(r"^ +(\S.*):(\d+):\d+ \[.*\]$", re.M)
_XLA_BROKEN = re.compile(r"hlo verifier|RET_CHECK|Check failed")
_JAX_POSTSCRIPT = "\n--------------------\n"
_PARTITIONER = re.compile(r"spmd|shardy|sharding_propagation", re.I)


class PointError(Exception):
    """Ends a point with this very sentence as its reason, and no traceback."""

    status: Literal["failed", "skipped"] = "failed"

    def __init__(self, reason: str, details: str | None = None) -> None:
        """`details` take the place of one."""
        super().__init__(reason)
        self.details = details


class NotApplicableError(PointError):
    """The strategy cannot apply to this point."""

    status = "skipped"


class ContractError(PointError):
    """The workload's file breaks the contract. `problem` continues a sentence that starts with the file's name."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"The workload {problem}")
        self.problem = problem

    @property
    def in_a_call(self) -> str:
        """The same in the words of the library, whose keywords are in lower case."""
        return re.sub(r"\b(IN_SPECS|OUT_SPECS|DONATE|EXPECTED|TOLERANCE)\b", lambda name: name[0].lower(), self.problem)


@dataclass(frozen=True)
class Failure:
    """An error in a form that can travel between ranks."""

    status: Literal["failed", "skipped"]
    reason: str
    stage: str
    rank: int
    time: float
    traceback: str | None

    def added_to(self, record: Record, log_of: Callable[[int], str | None] = lambda rank: None) -> Record:
        where = FailureInfo(stage=self.stage, rank=self.rank, log=log_of(self.rank), traceback=self.traceback)
        return record | {
            "status": self.status,
            "reason": self.reason,
            "failure": where if self.status == "failed" else None,
        }


class PointEndedError(Exception):
    """Raised on every rank alike, once they agree on the failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


def describe_error(error: BaseException, stage: str, rank: int, *, several: bool = False) -> Failure:
    if isinstance(error, PointError):
        return Failure(error.status, str(error), stage, rank, time.time(), error.details)
    report = traceback.TracebackException.from_exception(error)
    first = next((number for number, frame in enumerate(report.stack) if is_users(frame.filename)), None)
    if first is not None:  # else the fault may be ours, and our frames are what there is to see
        report.stack = traceback.StackSummary.from_list(report.stack[first:])
    lines = "".join(report.format()).splitlines(keepends=True)
    text = "".join(line for line in lines if not (frame := _XLA_FRAME.match(line)) or is_users(frame[1]))
    reason = f"{f'Rank {rank}' if several else 'It'} {raised(error, stage)}"
    return Failure("failed", reason, stage, rank, time.time(), text)


def raised(error: BaseException, stage: str | None, *, whole: bool = False) -> str:
    """'raised ValueError at my.py:12 while compiling: its message.'"""
    innermost_first = [(frame.filename, frame.lineno) for frame in reversed(traceback.extract_tb(error.__traceback__))]
    innermost_first += _XLA_FRAME.findall(str(error))
    # A script that is installed, and run with -m, has no file of the user's own.
    lines = [frame for counts in (is_users, is_installed_model) for frame in innermost_first if counts(frame[0])]
    where = f" at {place(lines[0][0], int(lines[0][1] or 0))}" if lines else ""
    text, when = str(error), f" while {stage}" if stage else ""
    # When a program runs, XLA also calls a callback's error INTERNAL.
    is_internal = _XLA_BROKEN.search(text) or (text.startswith("INTERNAL") and str(stage).startswith("compiling"))
    if type(error).__name__ == "JaxRuntimeError" and is_internal:
        return f"met an error inside XLA{where}{when}: {first_line(error).rstrip(':. ')}.{about_xla(text)}"
    message = " ".join(text.partition(_JAX_POSTSCRIPT)[0].split()) if whole else first_line(error)
    return f"raised {type(error).__name__}{where}{when}: {message}".rstrip(":. ") + "."


def about_xla(report: str) -> str:
    """What XLA's own words show about its error, as further sentences."""
    if not _XLA_BROKEN.search(report):
        return ""
    around = (
        " It arose in partitioning the program; to get around it, replicate the arrays that the operation works on, "
        "with jax.lax.with_sharding_constraint(..., P())."
    )
    return f" That is a fault of the compiler, not of the program.{around if _PARTITIONER.search(report) else ''}"


def is_users(filename: str) -> bool:
    path = Path(filename)
    return path.is_absolute() and not is_library(path)


def first_line(error: BaseException, limit: int = 300) -> str:
    line = (str(error).strip().splitlines() or [""])[0].strip()
    return line if len(line) <= limit else line[:limit] + "..."
