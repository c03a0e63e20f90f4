"""Jobs on a SLURM cluster: submitted through submitit, followed with squeue.

submitit's own polling needs sacct, which some sites lack, and backs off until it reports a failure minutes late.
"""

import contextlib
import io
import os
import re
import time
from collections.abc import Sequence

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from pipeline.launch import partitions, sbatch, shepherd
from pipeline.launch.batches import Batch
from pipeline.launch.jobs import Job, JobState, RefusedError, environment, submitted_environment
from pipeline.launch.slurm_tools import require_slurm, run_slurm
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import Launch, log_path, tail

_ENDED = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
)
# Reasons with which SLURM keeps a job pending for ever.
_HOPELESS = re.compile(
    r"BadConstraints|InvalidQOS|QOSNotAllowed|AccountNotAllowed"
    r"|DependencyNeverSatisfied|(QOS|Assoc)(Max\w*Per(Job|Node)|Min)\w*"
)
_PER_USER = re.compile(r"(QOS|Assoc)Max\w*PerUser\w*|AssocGrp\w*")
_QUEUE_IS_FULL = re.compile(r"MaxSubmitJob|GrpSubmitJobs|temporarily unable")
# What slurmstepd writes into a log, for a job that squeue has forgotten.
_LAST_WORDS = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "DUE TO JOB REQUEUE": "CANCELLED",  # and it never started again
    "oom-kill": "OUT_OF_MEMORY",
    "oom_kill": "OUT_OF_MEMORY",
    "*** JOB": "CANCELLED",
}
_TASK_ENDED = re.compile(r"srun: error: \S+: tasks? (\d+)\S*: (.*)")
# The controller is shared with everyone: ask every cluster.poll_s only just after a change.
_SLOWEST_POLL_S = 15.0


class SlurmExecutor:
    def __init__(self, folder: SweepFolder) -> None:
        require_slurm()
        self._folder, self._cluster = folder, folder.manifest.config.cluster
        self.max_jobs = self._cluster.max_jobs
        self._where = {name: value for name, value in folder.manifest.environment.items() if name == "SLURM_CLUSTERS"}
        self._known: dict[str, JobState] = {}
        self._asked = self._changed = time.monotonic()

    def submit(self, batch: Batch, job: Job) -> str:
        manifest = self._folder.manifest
        executor = submitit.SlurmExecutor(job.folder, python=self._cluster.python)
        parameters = sbatch.submitit_parameters(batch, self._cluster, manifest.environment)
        executor.update_parameters(job_name=job.name, **parameters)
        variables = {**sbatch.variables_to_drop(batch, self._cluster), **submitted_environment(manifest)}
        try:
            with environment(variables), contextlib.redirect_stderr(io.StringIO()):  # submitit echoes a refusal
                return executor.submit(shepherd.tend, str(self._folder.path), str(job.folder), {}).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            self.cancel(job)  # an sbatch that timed out may have queued it all the same
            lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
            words = "; ".join(line.strip().rstrip(".") for line in lines if line.strip())
            raise RefusedError(words, for_now=bool(_QUEUE_IS_FULL.search(words))) from None

    def states(self, jobs: Sequence[Job]) -> dict[str, JobState]:
        now = time.monotonic()
        interval = max(self._cluster.poll_s, min((now - self._changed) / 10, _SLOWEST_POLL_S))
        if any(_is_about_to_end(job) for job in jobs):
            interval = self._cluster.poll_s
        if any(job.name not in self._known for job in jobs) or (jobs and now - self._asked >= interval):
            with environment(self._where):
                states = self._ask(jobs)
            self._changed = self._changed if states == self._known else now
            self._known, self._asked = states, time.monotonic()
        return {job.name: self._known[job.name] for job in jobs}

    def cancel(self, job: Job) -> None:
        # By name: the id of a job that ended long ago may be someone else's by now.
        with environment(self._where):
            run_slurm("scancel", f"--user={os.getuid()}", f"--name={job.name}")
        self._changed = time.monotonic()

    def _ask(self, jobs: Sequence[Job]) -> dict[str, JobState]:
        fields = "--format=%j|%i|%T|%r|%D|%P|%l"  # without --user, squeue fetches everyone's jobs
        answer = run_slurm("squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", fields)
        if answer.returncode:  # the controller is away, which says nothing about the jobs
            words = " ".join(answer.stderr.split())[:200]
            return {job.name: JobState("waiting", "UNKNOWN", words) for job in jobs}
        rows = [line.rsplit("|", 6) for line in answer.stdout.splitlines() if line.count("|") >= 6]
        idle = all(row[2] == "PENDING" or row[2] in _ENDED for row in rows)
        states = {}
        for job in jobs:
            own = [row[2:] for row in rows if row[0] == job.name and job.id in (None, row[1])]
            states[job.name] = _state(job, idle, *own[-1]) if own else _forgotten(job)
        return states


def _is_about_to_end(job: Job) -> bool:
    return Launch.has_finished(job.folder) or Launch.has_given_up(job.folder)


def _state(job: Job, idle: bool, name: str, reason: str, nodes: str, partition: str, time_limit: str) -> JobState:
    if name in _ENDED:
        return JobState("ended", name, killed_rank=_killed_rank(job) if name == "FAILED" else None)
    if name != "PENDING":
        return JobState("running", name)
    if "," not in partition:  # else the reason may hold for only one of them
        if _HOPELESS.fullmatch(reason):
            return JobState("hopeless", name, reason)
        suspect = reason.startswith("Partition") and nodes.isdigit()
        if suspect and (excess := partitions.excess(partition, int(nodes), time_limit)):
            return JobState("hopeless", name, f"{reason}: {excess}")
    if idle and _PER_USER.fullmatch(reason):
        reason += ": no other job of yours is running, so this one may exceed the limit by itself and never start"
    return JobState("waiting", name, None if reason == "None" else reason)


def _forgotten(job: Job) -> JobState:
    """SLURM drops a job some minutes after its end."""
    if not log_path(job.folder, job.id or "", 0).exists():
        return JobState("ended", "CANCELLED", "it left the queue without a log")
    if Launch.has_finished(job.folder):
        return JobState("ended", "COMPLETED")
    words = "\n".join(_last_run_of(job))
    name = next((state for sign, state in _LAST_WORDS.items() if sign in words), "FAILED")
    return JobState("ended", name, killed_rank=_killed_rank(job) if name == "FAILED" else None)


def _killed_rank(job: Job) -> int | None:
    """srun names the task that ended first, and then those that it ended for that."""
    first = next((match for line in _last_run_of(job) if (match := _TASK_ENDED.match(line))), None)
    return int(first[1]) if first and not first[2].startswith(("Exited", "Terminated")) else None


def _last_run_of(job: Job) -> list[str]:
    """The end of the job's own log, without what it wrote before a requeue."""
    lines = tail(log_path(job.folder, job.id or "", 0), 200)
    return lines[max((n for n, line in enumerate(lines) if "Starting with JobEnvironment" in line), default=0) :]
