"""Jobs on this machine, through submitit's local executor, one at a time so that timings do not disturb each other."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import psutil
import submitit

from pipeline.launch import shepherd
from pipeline.launch.batches import Batch
from pipeline.launch.jobs import Job, JobState, environment
from pipeline.sweep.folder import SweepFolder

_YEAR_MIN = 365 * 24 * 60  # each point has its own limit; submitit's default would end a batch after two minutes


class LocalExecutor:
    max_jobs = 1

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._own: dict[str, Any] = {}

    def submit(self, batch: Batch, job: Job) -> str:
        manifest = self._folder.manifest
        executor = submitit.LocalExecutor(job.folder)
        executor.update_parameters(tasks_per_node=batch.processes, timeout_min=_YEAR_MIN, stderr_to_stdout=True)
        restore = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}  # the executor empties it
        own_env = manifest.config.cluster.env if manifest.config.cluster.kind == "local" else {}
        restore |= own_env
        with environment({**manifest.environment, **own_env}):
            submitted = executor.submit(shepherd.tend, str(self._folder.path), str(job.folder), restore)
        self._own[job.name] = submitted
        return submitted.job_id

    def states(self, jobs: Sequence[Job]) -> dict[str, JobState]:
        return {
            job.name: JobState("running", "RUNNING") if self._alive(job) else JobState("ended", "ENDED") for job in jobs
        }

    def cancel(self, job: Job) -> None:
        shepherd.kill_trees(_processes(job))

    def _alive(self, job: Job) -> bool:
        if job.name in self._own and not self._own[job.name].done():
            return True
        with contextlib.suppress(psutil.Error):
            if job.id is not None and _belongs(psutil.Process(int(job.id)).cmdline(), job):
                return True
        return bool(_processes(job))  # ranks can outlive submitit's controller


def _belongs(command: list[str], job: Job) -> bool:
    """By the command line, since a process id alone may have passed to someone else."""
    return str(job.folder) in command and any(word.startswith("submitit.") for word in command)


def _processes(job: Job) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["cmdline"]) if _belongs(process.info["cmdline"] or [], job)]
