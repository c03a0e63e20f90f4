"""What a batch asks of SLURM, and the environment in which it asks."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from pipeline.launch.batches import Batch
from pipeline.sweep.config import Cluster

# Not `set -e`, which would also stop at the harmless failures inside a file that a set-up line sources.
_STOP_AT_FAILURE = (
    """trap '((${#BASH_SOURCE[@]} > 1)) || { echo "cluster.setup failed at: $BASH_COMMAND"; exit 1; }' ERR"""
)
# These would size or name a job otherwise than its batch needs.
_NEVER_INHERITED = (
    *("SBATCH_JOB_NAME", "SBATCH_OUTPUT", "SBATCH_ERROR", "SBATCH_ARRAY_INX", "SBATCH_WAIT"),
    *("SBATCH_GPUS", "SBATCH_GPUS_PER_TASK", "SBATCH_CPUS_PER_GPU", "CUDA_VISIBLE_DEVICES"),
)
_FINDS_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE"}  # the others are named after their option


def sbatch_options(batch: Batch, cluster: Cluster) -> dict[str, Any]:
    """For a job of exactly the batch's size. True stands for an option that takes no value."""
    gpus = batch.devices // batch.nodes
    options = {
        "nodes": batch.nodes,
        "ntasks-per-node": batch.processes // batch.nodes,
        # Not per task, which hides a node's other GPUs from NCCL.
        "gpus-per-node": f"{cluster.gpu_type}:{gpus}" if cluster.gpu_type else gpus,
        "cpus-per-task": cluster.cpus_per_task or (cluster.cpus_per_gpu or 1) * batch.devices // batch.processes,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "time": cluster.time,
        "mem": cluster.memory,
        "exclusive": cluster.exclusive,
        **cluster.sbatch,
    }
    return {name: value for name, value in options.items() if value is not None and value is not False}


def submitit_parameters(batch: Batch, cluster: Cluster, variables: Mapping[str, str]) -> dict[str, Any]:
    options = sbatch_options(batch, cluster)
    # Some versions of srun do not inherit the CPU count from sbatch. All inherit an --export=NONE, and would then
    # drop what the set-up lines have done.
    cpus = [f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else []
    setup = [_STOP_AT_FAILURE, *cluster.setup, "trap - ERR"] if cluster.setup else []
    return {
        "time": None,
        "wckey": None,
        "setup": [*_exports(variables), *setup, *_exports(cluster.env)],
        "stderr_to_stdout": True,
        "srun_args": ["--kill-on-bad-exit=1", "--export=ALL", *cpus],
        # submitit asks for a warning signal before the time limit, to requeue. Here it would only cut a job short.
        "additional_parameters": {"signal": "CONT@1", **options},
    }


def variables_to_drop(batch: Batch, cluster: Cluster) -> dict[str, None]:
    """sbatch prefers its SBATCH_* variables to the script, and the variables of a job that we are in to both."""
    options = sbatch_options(batch, cluster)
    overruled = {_VARIABLES.get(name, f"SBATCH_{name.upper().replace('-', '_')}") for name in options}
    prefixes = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_") if "SLURM_JOB_ID" in os.environ else ()
    inherited = {name for name in os.environ if name.startswith(prefixes) and name not in _FINDS_THE_CLUSTER}
    return dict.fromkeys({*overruled, *inherited, *_NEVER_INHERITED})


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
