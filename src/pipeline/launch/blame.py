"""After a launch has died: which rank went first, why, and which point it was on."""

import re
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.launches import START, STORAGE_EXIT, Exit, Launch, Outcome, log_path, tail
from pipeline.sweep.points import Point
from pipeline.sweep.records import Failure
from pipeline.wording import listed
from pipeline.worker.trouble import is_users

_FATAL_LINE = re.compile(r"^F\d{4} [^\]]*\] (.*)")
_FRAME = re.compile(r'File "(.*)", line (\d+) in ')
_LOG_LINES = 40

# One rank's death makes the others raise or abort, sometimes before it is noticed itself. So the kind of evidence
# counts before its time.
_OWN_DEATH, _TIMEOUT, _ERROR, _CONSEQUENCE = range(4)


@dataclass(frozen=True, order=True)
class _Cause:
    weight: int
    time: float
    rank: int
    reason: str
    details: str | None = None
    status: Literal["failed", "skipped"] = "failed"


def failure(folder: SweepFolder, stage: str, rank: int | None, log: Path, details: str | None = None) -> Failure:
    details = details or "\n".join(tail(log, _LOG_LINES)) or None
    return Failure(stage=stage, rank=rank, log=str(log.relative_to(folder.path)), traceback=details)


def active_point(folder: SweepFolder, launch: Launch) -> tuple[Point, str] | None:
    """The unfinished point that the ranks were on, and its stage. Between two points, the next one in line."""
    activity, done = launch.activity(), folder.recorded_ids()
    if activity is None:
        return None
    left = [point_id for point_id in (activity["point"], *(launch.point_ids() or ())) if point_id not in done]
    point = next((point for point in folder.manifest.points if left and point.id == left[0]), None)
    return None if point is None else (point, activity["stage"])


def settle(folder: SweepFolder, launch: Launch, job: str) -> Outcome | None:
    """Write the record of the point that killed the launch. If none did, return what else went wrong."""
    exits = launch.exits()
    for rank, ended in exits.items():
        if ended["code"] == STORAGE_EXIT:
            where = failure(folder, "", rank, log_path(launch.path.parent, job, rank))
            return Outcome(kind="storage", reason=f"Rank {rank} cannot write to {folder.path}.", failure=where)
    active = active_point(folder, launch)
    if active is None and launch.activity() is not None:
        return None  # every point has its record
    point, stage = active or (None, START)
    cause = min(_cause(launch, job, rank, exits, stage, point) for rank in exits)
    where = failure(folder, stage, cause.rank, log_path(launch.path.parent, job, cause.rank), cause.details)
    if point is None:
        return Outcome(kind="cannot_start", reason=cause.reason, failure=where)
    failed = where if cause.status == "failed" else None
    folder.write_record(point.record(cause.status, folder.manifest.platform, cause.reason, failed))
    return None


def _cause(launch: Launch, job: str, rank: int, exits: dict[int, Exit], stage: str, point: Point | None) -> _Cause:
    ended, code = exits[rank], exits[rank]["code"]
    if ended["reason"]:
        return _Cause(_OWN_DEATH, 0, rank, f"Rank {rank} {ended['reason']} while {stage}.")
    if _stack(launch, rank):
        return _timeout(launch, list(exits), stage, point)
    if fault := launch.fault(rank):
        weight = _CONSEQUENCE if fault["secondary"] else _ERROR
        return _Cause(weight, fault["time"], rank, fault["reason"], fault["traceback"], fault["status"])
    if code is None:
        return _Cause(_CONSEQUENCE + 1, ended["time"], rank, f"Rank {rank} was stopped while {stage}.")
    log = tail(log_path(launch.path.parent, job, rank), 400)
    log = log[max((n for n, line in enumerate(log) if line.startswith(f"rank {rank} of ")), default=0) :]
    if code >= 0:
        last = f": {log[-1].strip()[:300].rstrip('.')}" if log and point is None else ""
        return _Cause(_OWN_DEATH, ended["time"], rank, f"Rank {rank} exited with status {code} while {stage}{last}.")
    name = signal.Signals(-code).name if -code in signal.valid_signals() else f"signal {-code}"
    fatal = [match[1].strip()[:300].rstrip(".") for line in log if (match := _FATAL_LINE.search(line))]
    hints = {"SIGKILL": ", which often means that it ran out of memory", "SIGSEGV": " (a segmentation fault)"}
    detail = f": {fatal[-1]}" if fatal else hints.get(name, "")
    weight = _ERROR if name == "SIGABRT" else _OWN_DEATH  # JAX aborts a rank that has lost its coordinator
    return _Cause(weight, ended["time"], rank, f"Rank {rank} was killed by {name} while {stage}{detail}.")


def _timeout(launch: Launch, ranks: list[int], stage: str, point: Point | None) -> _Cause:
    stacks = {rank: _stack(launch, rank) for rank in ranks}
    # A rank that had finished the step was waiting for the others, or saw them go.
    waiting = [rank for rank in ranks if "worker/team.py" in stacks[rank] or (launch.fault(rank) and not stacks[rank])]
    rank = next((rank for rank in ranks if rank not in waiting), ranks[0])
    frames = [(path, line) for path, line in _FRAME.findall(stacks[rank]) if is_users(path)]
    place = f" at {Path(frames[0][0]).name}:{frames[0][1]}" if frames else ""
    limit = f"timeout_s={point.timeout_s:g}" if point else "cluster.startup_timeout_s"
    others = [other for other in waiting if other != rank]
    hint = f", while rank {listed(others[:8])} had finished that step: did it skip a collective?" if others else "."
    reason = f"It timed out at {limit}: rank {rank} was still {stage}{place}{hint if point else '.'}"
    return _Cause(_TIMEOUT, 0, rank, reason, stacks[rank] or None)


def _stack(launch: Launch, rank: int) -> str:
    return "\n".join(tail(launch.stack_path(rank), 400))
