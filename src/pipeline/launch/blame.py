"""After a launch has died: which rank went first, why, and which point it was on."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.failures import about_xla
from pipeline.launch import logs
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import IMPORT, START, STORAGE_EXIT, WAIT, Exit, Launch, LaunchOutcome, tail
from pipeline.results.location import LOCATING, located
from pipeline.results.points import Point
from pipeline.results.records import FailureInfo
from pipeline.wording import listed

_FATAL_LINE = re.compile(r"^F\d{4} [^\]]*\] (.*)")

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


def failure(folder: SweepFolder, stage: str, rank: int | None, log: Path, details: str | None = None) -> FailureInfo:
    details = details or logs.excerpt(log)
    return FailureInfo(stage=stage, rank=rank, log=str(log.relative_to(folder.path)), traceback=details)


def active_point(folder: SweepFolder, launch: Launch) -> tuple[Point, str] | None:
    """The point that the ranks were on, and its stage. None before the first point and between two."""
    activity = launch.activity()
    if activity is None or activity["point"] in folder.recorded_ids():
        return None
    return next((point, activity["stage"]) for point in folder.manifest.points if point.id == activity["point"])


def settle(folder: SweepFolder, launch: Launch, job: str) -> LaunchOutcome | None:
    """Write the record of the point that killed the launch. If none did, return why another launch is pointless."""
    exits, done = launch.exits(), folder.recorded_ids()
    for rank, ended in exits.items():
        if ended["code"] == STORAGE_EXIT:
            return storage_outcome(folder, launch, job, rank)
    active = active_point(folder, launch)
    # A rank may give up waiting just as the others come to agree with it, and write its point's record.
    outdated = any(fault and not fault["secondary"] and fault["point"] in done for fault in map(launch.fault, exits))
    has_progressed = not done.isdisjoint(launch.point_ids() or ())  # so launching again cannot become a loop
    if has_progressed and (active is None or outdated or launch.wants_fresh_start()):
        return None
    point, stage = active or (None, START)
    cause = min(_cause(launch, job, rank, exits, stage, point) for rank in exits)
    where = failure(folder, stage, cause.rank, launch.log(job, cause.rank), cause.details)
    if point is None:
        return LaunchOutcome(kind="cannot_start", reason=cause.reason, failure=where)
    if stage == LOCATING and (verdict := launch.verdict()) and verdict["id"] == point.id:
        untold = f"the search for it did not end ({cause.reason[:1].lower()}{cause.reason[1:].rstrip('.')})"
        verdict["location"] = located(untold=untold)
        folder.write_record(verdict)
        return None
    left = set(launch.point_ids() or ()) - done
    alike = [other for other in folder.manifest.points if other.id in left and other.workload == point.workload]
    for victim in alike if stage == IMPORT else [point]:
        failed = where if cause.status == "failed" else None
        folder.write_record(victim.record(cause.status, folder.manifest.platform, cause.reason, failed))
    return None


def storage_outcome(folder: SweepFolder, launch: Launch, job: str, rank: int) -> LaunchOutcome:
    where = failure(folder, "", rank, launch.log(job, rank))
    reason = f"rank {rank} cannot write to the sweep folder: a disk may be full, or a quota used up"
    return LaunchOutcome(kind="storage", reason=reason, failure=where)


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
    log = logs.last_words(launch.log(job, rank))
    if code >= 0:
        words = _FATAL_LINE.sub(r"\1", log[-1]).strip()[:300].rstrip(".") if log and point is None else ""
        last = f": {words}" if words else ""
        return _Cause(_OWN_DEATH, ended["time"], rank, f"Rank {rank} exited with status {code} while {stage}{last}.")
    name = signal.Signals(-code).name if -code in signal.valid_signals() else f"signal {-code}"
    fatal = [match[1].strip()[:300].rstrip(".") for line in log if (match := _FATAL_LINE.search(line))]
    hints = {"SIGKILL": ", which often means that it ran out of memory", "SIGSEGV": " (a segmentation fault)"}
    detail = f": {fatal[-1]}" if fatal else hints.get(name, "")
    in_compiler = any("in backend_compile" in line for line in log) and name in ("SIGABRT", "SIGSEGV")
    if in_compiler or any("Check failed" in line for line in fatal):
        about = about_xla(" ".join(filter(_FATAL_LINE.search, log)))
        reason = f"Rank {rank} was killed by {name} inside XLA while {stage}{detail}.{about}"
        return _Cause(_OWN_DEATH, ended["time"], rank, reason)
    weight = _ERROR if name == "SIGABRT" else _OWN_DEATH  # JAX aborts a rank that has lost its coordinator
    return _Cause(weight, ended["time"], rank, f"Rank {rank} was killed by {name} while {stage}{detail}.")


def _timeout(launch: Launch, ranks: list[int], stage: str, point: Point | None) -> _Cause:
    stuck: dict[str, list[int]] = defaultdict(list)  # by their place in the user's code, if they were in it
    waiting = []
    for rank in ranks:
        stack, fault = _stack(launch, rank), launch.fault(rank)
        if any("worker/linked_group.py" in line for line in stack) or (not stack and fault and fault["stage"] == WAIT):
            waiting.append(rank)
        elif stack:
            stuck[f" at {place}" if (place := logs.user_place(stack)) else ""].append(rank)
    # The odd one out is the likeliest cause: the others wait for it in a collective.
    groups = sorted(stuck.items(), key=lambda group: (not group[0], len(group[1]))) or [("", waiting)]
    limit = f"timeout_s={point.timeout_s:g}" if point else "cluster.startup_timeout_s"
    where = "; ".join(
        f"{_ranks(group)} {'were' if group[1:] else 'was'} still {stage}{place}" for place, group in groups[:3]
    )
    hint = ""
    if point and stuck and waiting:
        hint = f", while {_ranks(waiting)} had finished that step, as when a rank skips a collective"
    rank = groups[0][1][0]
    details = "\n".join(logs.as_traceback(_stack(launch, rank))) or None
    return _Cause(_TIMEOUT, 0, rank, f"It timed out at {limit}: {where}{hint}.", details)


def _ranks(ranks: list[int]) -> str:
    named = [*ranks[:8], f"{len(ranks) - 8} more"] if len(ranks) > 8 else ranks
    return f"rank{'s' * (len(ranks) > 1)} {listed(named)}"


def _stack(launch: Launch, rank: int) -> list[str]:
    return tail(launch.stack_path(rank), 400)
