"""Settling what `cluster` leaves open: whether this machine has GPUs, and how many a cluster's nodes have."""

import dataclasses
import os
import shutil
import subprocess
import sys

from pipeline.errors import UsageError
from pipeline.launch import slurm_tools
from pipeline.sweep.config import Cluster, Config
from pipeline.sweep.grid import Machines


def resolve(config: Config, *, planning: bool) -> tuple[Cluster, Machines, list[str]]:
    """The cluster with nothing left open, what the points must fit, and notes for the user."""
    cluster = config.cluster
    if cluster.kind == "slurm":
        if cluster.platform == "auto":
            raise UsageError("cluster.platform=auto is for this machine only; on SLURM choose gpu or cpu.")
        if not planning:
            slurm_tools.require_slurm()
        per_node = cluster.gpus_per_node or (config.target.gpus_per_node if planning else None)
        per_node = per_node or slurm_tools.gpus_per_node(cluster.partition, cluster.gpu_type)
        return dataclasses.replace(cluster, gpus_per_node=per_node), Machines(gpus_per_node=per_node), []
    if planning or cluster.platform == "cpu":
        return cluster, Machines(), []
    gpus, problem = _usable_gpus()
    platform = "gpu" if gpus or cluster.platform == "gpu" else "cpu"
    return (
        dataclasses.replace(cluster, platform=platform),
        Machines(local_gpus=gpus or None),
        [problem] if problem else [],
    )


def _usable_gpus() -> tuple[int, str | None]:
    """How many of this machine's GPUs JAX can use, and why not if it has some that JAX cannot."""
    if "cuda" not in (os.environ.get("JAX_PLATFORMS") or "cuda").replace("gpu", "cuda") or not shutil.which(
        "nvidia-smi"
    ):
        return 0, None
    try:
        if "GPU" not in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout:
            return 0, None
        # In a subprocess, so that this one never opens a GPU.
        probe = subprocess.run(
            [sys.executable, "-c", "import jax; print(len(jax.devices()))"],
            env=os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            capture_output=True,
            text=True,
            timeout=120,
            check=True,
        )
        return int(probe.stdout.split()[-1]), None
    except (OSError, subprocess.SubprocessError):
        return 0, "This machine has GPUs, but JAX cannot use them: is the `cuda` extra installed, and a GPU visible?"
