"""Jobs on a SLURM cluster: submitted through submitit, followed with squeue.

submitit's own polling needs sacct, which some sites lack, and backs off until it reports a failure minutes late.
"""

import getpass
import os
import re
import shlex
import time
from collections.abc import Sequence
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from pipeline.launch import shepherd
from pipeline.launch.batches import Batch
from pipeline.launch.jobs import Job, JobState, RefusedError, environment
from pipeline.launch.slurm_tools import require_slurm, run_slurm
from pipeline.sweep.config import Cluster
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.launches import Launch, log_path, tail

_ENDED = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
)
# Reasons with which SLURM keeps a job pending for ever.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|InvalidQOS|QOSNotAllowed|AccountNotAllowed"
    r"|DependencyNeverSatisfied|(QOS|Assoc)(Max\w*Per(Job|Node)|Min)\w*"
)
_QUEUE_IS_FULL = re.compile(r"MaxSubmitJob|GrpSubmitJobs|temporarily unable")
# What slurmstepd writes into a log, for a job that squeue has forgotten.
_LAST_WORDS = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "oom-kill": "OUT_OF_MEMORY",
    "oom_kill": "OUT_OF_MEMORY",
    "*** JOB": "CANCELLED",
}
# The controller is shared with everyone: ask often only just after a change.
_POLL_S = (0.5, 15.0)


class SlurmExecutor:
    def __init__(self, folder: SweepFolder) -> None:
        require_slurm()
        self._folder, self._cluster = folder, folder.manifest.config.cluster
        self.max_jobs = self._cluster.max_jobs
        self._known: dict[str, JobState] = {}
        self._asked = self._changed = time.monotonic()

    def submit(self, batch: Batch, job: Job) -> str:
        executor = submitit.SlurmExecutor(job.folder, python=self._cluster.python)
        executor.update_parameters(job_name=job.name, **job_parameters(batch, self._cluster))
        try:
            with environment({**_inherited_from_allocation(), **self._folder.manifest.environment}):
                return executor.submit(shepherd.tend, str(self._folder.path), str(job.folder), {}).job_id
        except FailedJobError as error:
            words = "; ".join(line.removeprefix("sbatch: error: ") for line in str(error).strip().splitlines())
            raise RefusedError(words, for_now=bool(_QUEUE_IS_FULL.search(words))) from None

    def states(self, jobs: Sequence[Job]) -> dict[str, JobState]:
        now = time.monotonic()
        interval = min(max(_POLL_S[0], (now - self._changed) / 10), _POLL_S[1])
        if any(Launch.is_over(job.folder) for job in jobs):
            interval = _POLL_S[0]
        if any(job.name not in self._known for job in jobs) or (jobs and now - self._asked >= interval):
            states = self._ask(jobs)
            self._changed = self._changed if states == self._known else now
            self._known, self._asked = states, now
        return {job.name: self._known[job.name] for job in jobs}

    def cancel(self, job: Job) -> None:
        # By name: the id of a job that ended long ago may be someone else's by now.
        run_slurm("scancel", f"--user={getpass.getuser()}", f"--name={job.name}")
        self._changed = time.monotonic()

    def _ask(self, jobs: Sequence[Job]) -> dict[str, JobState]:
        names = ",".join(job.name for job in jobs)
        answer = run_slurm(
            "squeue", "--noheader", "--all", "--states=all", f"--name={names}", "--format=%j|%i|%T|%r|%D|%P"
        )
        if answer.returncode:  # the controller is away, which says nothing about the jobs
            return {job.name: JobState("waiting", "UNKNOWN", answer.stderr.strip()[:200]) for job in jobs}
        rows = [line.split("|") for line in answer.stdout.splitlines() if line.count("|") == 5]
        states = {}
        for job in jobs:
            own = [row[2:] for row in rows if row[0] == job.name and job.id in (None, row[1])]
            states[job.name] = _state(*own[-1]) if own else _forgotten(job)
        return states


def job_parameters(batch: Batch, cluster: Cluster) -> dict[str, Any]:
    """submitit's parameters for a job of exactly the batch's size."""
    gpus = batch.devices // batch.nodes
    cpus = cluster.cpus_per_task or (cluster.cpus_per_gpu or 1) * batch.devices // batch.processes
    options = {
        "time": cluster.time,
        # submitit asks for a warning signal before the time limit, to requeue. Here it would only cut a job short.
        "signal": "CONT@1",
        **cluster.sbatch,
    }
    exports = [f"export {name}={shlex.quote(value)}" for name, value in cluster.env.items()]
    return {
        "nodes": batch.nodes,
        "ntasks_per_node": batch.processes // batch.nodes,
        # Not per task, which hides a node's other GPUs from NCCL.
        "gpus_per_node": f"{cluster.gpu_type}:{gpus}" if cluster.gpu_type else gpus,
        "cpus_per_task": cpus,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "mem": cluster.memory,
        "exclusive": cluster.exclusive or None,
        "wckey": None,
        "setup": ["set -e", *cluster.setup, "set +e", *exports],
        "stderr_to_stdout": True,
        # Some versions of srun do not inherit the CPU count from sbatch.
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={options.get('cpus-per-task', cpus)}"],
        "additional_parameters": {
            name: value for name, value in options.items() if value is not None and value is not False
        },
    }


def _state(name: str, reason: str, nodes: str, partition: str) -> JobState:
    if name in _ENDED:
        return JobState("ended", name)
    if name != "PENDING":
        return JobState("running", name)
    hopeless = _HOPELESS.fullmatch(reason) and (reason != "PartitionNodeLimit" or _beyond(partition, nodes))
    return JobState("hopeless" if hopeless else "waiting", name, None if reason == "None" else reason)


def _beyond(partition: str, nodes: str) -> bool:
    """SLURM also says PartitionNodeLimit when nodes are merely down, and those come back."""
    limits = dict(re.findall(r"(\w+Nodes)=(\d+)", run_slurm("scontrol", "show", "partition", partition).stdout))
    most = min(int(limits.get(name, nodes)) for name in ("MaxNodes", "TotalNodes"))
    return not int(limits.get("MinNodes", 0)) <= int(nodes) <= most


def _forgotten(job: Job) -> JobState:
    log = log_path(job.folder, job.id or "", 0)
    if not log.exists():
        return JobState("ended", "CANCELLED", "it left the queue without a log")
    words = "\n".join(tail(log, 50))
    return JobState("ended", next((state for sign, state in _LAST_WORDS.items() if sign in words), "ENDED"))


def _inherited_from_allocation() -> dict[str, None]:
    """The variables of the job that we may be in, which would resize the new one. SLURM_CONF finds the cluster."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    inside = "SLURM_JOB_ID" in os.environ
    prefixes = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_") if inside else ()
    ours = ("SBATCH_JOB_NAME", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_GPUS", "SBATCH_GPUS_PER_NODE")
    devices = ("CUDA_VISIBLE_DEVICES",)
    return {
        name: None for name in os.environ if (name.startswith(prefixes) and name not in kept) or name in ours + devices
    }
