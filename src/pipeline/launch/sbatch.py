"""What a batch asks of SLURM, and the environment in which it asks."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.config.sections import Cluster
from pipeline.launch.batches import Batch
from pipeline.privacy import Secrets

# Not `set -e`, which would also stop at the harmless failures inside a file that a set-up line sources.
_STOP_AT_FAILURE = (
    """trap '((${#BASH_SOURCE[@]} > 1)) || { echo "cluster.setup failed at: $BASH_COMMAND"; exit 1; }' ERR"""
)
# These would size or name a job otherwise than its batch needs.
_NEVER_INHERITED = (
    *("SBATCH_JOB_NAME", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_ARRAY_INX", "SBATCH_WAIT"),
    *("SBATCH_GPUS", "SBATCH_GPUS_PER_TASK", "SBATCH_CPUS_PER_GPU", "CUDA_VISIBLE_DEVICES"),
    "SBATCH_CLUSTERS",  # squeue and scancel ignore it; a sweep keeps it as SLURM_CLUSTERS
)
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE"}  # the others are named after their option


def sbatch_options(batch: Batch, cluster: Cluster) -> dict[str, Any]:
    """For a job of exactly the batch's size. True stands for an option that takes no value."""
    gpus = _gpu_request(batch.devices // batch.nodes, cluster)
    options = {
        "nodes": batch.nodes,
        "ntasks-per-node": batch.processes // batch.nodes,
        **gpus,
        "cpus-per-task": cluster.cpus_per_task
        or (cluster.cpus_per_gpu or 0) * batch.devices // batch.processes
        or None,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "time": cluster.time,
        "mem": cluster.memory,
        "exclusive": cluster.exclusive,
        **{name: value for name, value in cluster.sbatch.items() if name not in gpus},
    }
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _gpu_request(gpus: int, cluster: Cluster) -> dict[str, object]:
    """For each node. Not for each task, which hides a node's other GPUs from NCCL."""
    wanted = f"{cluster.gpu_type}:{gpus}" if cluster.gpu_type else gpus
    own = str(cluster.sbatch.get("gres") or "")
    if cluster.gpu_request == "none" or re.search(r"\bgpu\b", own):  # SLURM takes only one of the two ways
        return {}
    if cluster.gpu_request == "gres":
        return {"gres": f"gpu:{wanted},{own}".rstrip(",")}
    return {"gpus-per-node": wanted}


def as_on_the_nodes(
    cluster: Cluster, arguments: Sequence[str], variables: Mapping[str, str]
) -> tuple[list[str], dict[str, str]] | None:
    """A command that starts Python here as a job would, and a variable for it. None if our own Python is that."""
    if not (cluster.python or cluster.setup):
        return None
    python = f"{cluster.python or shlex.quote(sys.executable)} {shlex.join(arguments)}"
    lines = "\n".join([*cluster.setup, *_exports({**cluster.env, **variables}), python])
    return ["bash", "-c", 'eval "$SHARDSWEEP_START"'], {"SHARDSWEEP_START": lines}  # anyone can read a command line


def submitit_parameters(batch: Batch, cluster: Cluster, variables: Mapping[str, str]) -> dict[str, Any]:
    options = sbatch_options(batch, cluster)
    # Some versions of srun do not inherit the CPU count from sbatch. All inherit an --export=NONE, and would then
    # drop what the set-up lines have done.
    cpus = [f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else []
    setup = [_STOP_AT_FAILURE, *cluster.setup, "trap - ERR"] if cluster.setup else []
    # Starting Python may need these. A secret is left to the shepherd, since SLURM keeps a copy of the script.
    public = Secrets(inherited=False).public(cluster.env)
    to_start = {name: value for name, value in cluster.env.items() if public[name] == value}
    return {
        "time": None,
        "wckey": None,
        "setup": [*_exports(variables), *setup, *_exports(to_start)],
        "stderr_to_stdout": True,
        "srun_args": ["--kill-on-bad-exit=1", "--export=ALL", *cpus],
        # submitit asks for a warning signal before the time limit, to requeue. Here it would only cut a job short.
        "additional_parameters": {"signal": "CONT@1", **options},
    }


def variables_to_drop(batch: Batch, cluster: Cluster) -> dict[str, None]:
    """sbatch prefers its SBATCH_* variables to the script, and the variables of a job that we are in to both."""
    options = sbatch_options(batch, cluster)
    overruled = {_VARIABLES.get(name, f"SBATCH_{name.upper().replace('-', '_')}") for name in options}
    if cluster.gpu_request != "none":
        overruled |= {"SBATCH_GRES", "SBATCH_GPUS_PER_NODE"}
    prefixes = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_") if "SLURM_JOB_ID" in os.environ else ()
    inherited = {name for name in os.environ if name.startswith(prefixes) and name not in _FINDS_THE_CLUSTER}
    return dict.fromkeys({*overruled, *inherited, *_NEVER_INHERITED})


def named_cluster() -> dict[str, str]:
    """The cluster that this shell submits to, where a site has several, as every SLURM command reads it."""
    name = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return {"SLURM_CLUSTERS": name} if name else {}


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
