"""What it means that a job has ended with points left."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.launch import blame, logs
from pipeline.launch.batches import Batch
from pipeline.launch.jobs import Job, JobState
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import START, Launch, log_path, tail
from pipeline.results.points import Point
from pipeline.results.records import FailureInfo
from pipeline.wording import counted

_INTERRUPTIONS = {
    "TIMEOUT": "reached its time limit",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node",
}


@dataclass(frozen=True)
class Stopped:
    """No point is to blame. An `interrupted` job is worth another; after a `halted` one the user decides."""

    kind: Literal["interrupted", "halted"]
    what: str
    log: Path | None = None


@dataclass(frozen=True)
class Failed:
    reason: str
    failure: FailureInfo
    point: Point | None = None  # None: the job could not start, so all of its points fail


def explain(folder: SweepFolder, batch: Batch, job: Job, state: JobState) -> Stopped | Failed:
    launch, newest = Launch.last_in(job.folder), Launch.newest_in(job.folder)
    outcome = launch.outcome() if launch else None
    log = log_path(job.folder, job.id or "", state.killed_rank or 0)
    retries = folder.manifest.config.cluster.max_retries
    if state.name in ("CANCELLED", "DEADLINE"):
        return Stopped("halted", "was cancelled" if state.name == "CANCELLED" else "missed its deadline")
    if newest and newest.restart > retries:
        return Stopped(
            "halted", f"was requeued {counted(newest.restart, 'time')}, and cluster.max_retries is {retries}"
        )
    # A job that spent all its time on starting would do so again.
    if state.name in _INTERRUPTIONS and (newest or state.name != "TIMEOUT"):
        return Stopped("interrupted", f"{_INTERRUPTIONS[state.name]} ({state.name})", log)
    if outcome and outcome["kind"] == "cannot_start":
        return Failed(f"Its job could not start. {outcome['reason']}", outcome["failure"])
    if outcome:
        log = folder.path / str(outcome["failure"]["log"])
        kind: Literal["interrupted", "halted"] = "halted" if outcome["kind"] == "storage" else "interrupted"
        return Stopped(kind, f"stopped because {outcome['reason']}", log)
    active = blame.active_point(folder, launch) if launch else None
    if active and (state.name == "OUT_OF_MEMORY" or state.killed_rank is not None):
        point, stage = active
        reason = (
            f"SLURM ended job {job.id} as OUT_OF_MEMORY while {stage}; raise cluster.memory."
            if state.name == "OUT_OF_MEMORY"
            else f"Rank {state.killed_rank} was killed while {stage}, and its job with it."
        )
        return Failed(reason, blame.failure(folder, stage, state.killed_rank, log), point)
    rank, words = _last_complaint(job, batch.processes)
    if newest and (newest.number or newest.restart or newest.activity() or not (words or state.killed_rank)):
        return Stopped("interrupted", f"ended early ({state.name})", log)
    rank = rank if words else state.killed_rank or 0
    log = log_path(job.folder, job.id or "", rank)
    if not log.exists():
        words = "it wrote no log; is the sweep folder on a file system that the nodes share?"
    reason = f"Its job ended ({state.name}) before rank {rank} could start{f': {words}' if words else '.'}"
    return Failed(reason, blame.failure(folder, START, rank, log))


def _last_complaint(job: Job, ranks: int) -> tuple[int, str | None]:
    """The first rank whose log ends in words that are not just a running commentary, and those words."""
    for rank in range(ranks):
        if words := logs.last_words(log_path(job.folder, job.id or "", rank)):
            return rank, words[-1].strip()[:300].rstrip(".") + "."
    # srun's own, such as a program that it cannot find
    errors = [line for line in tail(log_path(job.folder, job.id or "", 0), 20) if "error: " in line]
    return 0, errors[0].strip()[:300].rstrip(".") + "." if errors else None
