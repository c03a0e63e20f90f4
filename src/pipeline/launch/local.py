"""Jobs on this machine, through submitit's local executor."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import submitit

from pipeline.launch import shepherd
from pipeline.launch.batches import Batch, batches_of, jobs_at_once
from pipeline.launch.jobs import Job, JobState, environment, submitted_environment
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import Launch
from pipeline.timing_lock import SCRATCH_VARIABLE, scratch

_YEAR_MIN = 365 * 24 * 60  # each point has its own limit; submitit's default would end a batch after two minutes
_SPAWN_S = 3.0  # by then submitit's controller has started every rank


@dataclass
class _Seen:
    """What this process knows of a job."""

    submitted: Any = None  # submitit's job, if it is ours
    shepherds: dict[int, psutil.Process] = field(default_factory=dict)
    first_rank_at: float | None = None
    ending: JobState | None = None  # if we ended it


class LocalExecutor:
    def __init__(self, folder: SweepFolder) -> None:
        self.max_jobs = jobs_at_once(folder.manifest)
        self._folder = folder
        self._ranks = {batch.name: batch.processes for batch in batches_of(folder.manifest)}
        self._seen: dict[str, _Seen] = {}

    def submit(self, batch: Batch, job: Job) -> str:
        manifest = self._folder.manifest
        executor = submitit.LocalExecutor(job.folder)
        executor.update_parameters(tasks_per_node=batch.processes, timeout_min=_YEAR_MIN, stderr_to_stdout=True)
        restore = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}  # the executor empties it
        own_env = manifest.config.cluster.env if manifest.config.cluster.kind == "local" else {}
        restore |= {SCRATCH_VARIABLE: scratch().name}
        with environment({**submitted_environment(manifest), **own_env}), _output_to(job.folder / "controller.log"):
            submitted = executor.submit(shepherd.tend, str(self._folder.path), str(job.folder), restore)
        self._seen[job.name] = _Seen(submitted)
        return submitted.job_id

    def states(self, jobs: Sequence[Job]) -> dict[str, JobState]:
        return {job.name: self._state(job, self._seen.setdefault(job.name, _Seen())) for job in jobs}

    def cancel(self, job: Job) -> None:
        self._end(job, JobState("ended", "CANCELLED"))

    def _state(self, job: Job, seen: _Seen) -> JobState:
        if _controller_lives(job, seen):
            finished = Launch.has_finished(job.folder)
            # What srun's --kill-on-bad-exit does on SLURM.
            if (rank := self._missing_rank(job, seen)) is not None and not finished:
                self._end(job, JobState("ended", "FAILED", killed_rank=rank))
            return JobState("running", "COMPLETING" if finished else "RUNNING")
        if _processes(job):  # ranks can outlive the controller
            return JobState("running", "RUNNING")
        if Launch.has_finished(job.folder):
            return JobState("ended", "COMPLETED")
        return seen.ending or JobState("ended", "CANCELLED" if self._folder.cancelled.exists() else "FAILED")

    def _end(self, job: Job, ending: JobState) -> None:
        seen = self._seen.setdefault(job.name, _Seen())
        seen.ending = seen.ending or ending
        doomed = []
        for root in _processes(job):
            with contextlib.suppress(psutil.Error):
                doomed += [root, *root.children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _missing_rank(self, job: Job, seen: _Seen) -> int | None:
        """A rank whose shepherd is gone while another's is still there."""
        ranks = range(self._ranks[job.folder.parent.name])
        if len(ranks) == 1 or job.id is None:
            return None
        if len(seen.shepherds) < len(ranks):
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(int(job.id)).children():
                    with contextlib.suppress(psutil.Error, KeyError):
                        seen.shepherds[int(child.environ()["SUBMITIT_LOCAL_GLOBALID"])] = child
            if seen.shepherds and seen.first_rank_at is None:
                seen.first_rank_at = time.monotonic()
            if seen.first_rank_at is None or time.monotonic() - seen.first_rank_at < _SPAWN_S:
                return None
        missing = [rank for rank in ranks if rank not in seen.shepherds or not seen.shepherds[rank].is_running()]
        return missing[0] if 0 < len(missing) < len(ranks) else None


def _controller_lives(job: Job, seen: _Seen) -> bool:
    if seen.submitted is not None:
        return not seen.submitted.done()
    try:
        return job.id is not None and _belongs(psutil.Process(int(job.id)).cmdline(), job)
    except psutil.Error:
        return False


def _belongs(command: list[str], job: Job) -> bool:
    """By the command line, since a process id alone may have passed to someone else."""
    if "pipeline.worker" in command:
        return any(word.startswith(f"{job.folder}/launch-") for word in command)
    return str(job.folder) in command and any(word.startswith("submitit.") for word in command)


def _processes(job: Job) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["cmdline"]) if _belongs(process.info["cmdline"] or [], job)]


@contextlib.contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """submitit's controller inherits our output. It must not hold a pipe open once we are gone."""
    with log.open("a") as file:
        saved = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in saved:
                os.dup2(file.fileno(), stream)
            yield
        finally:
            for stream, copy in saved.items():
                os.dup2(copy, stream)
                os.close(copy)
