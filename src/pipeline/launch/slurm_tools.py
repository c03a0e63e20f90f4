"""Running SLURM's own commands."""

import os
import re
import shutil
import subprocess

from pipeline.errors import UsageError
from pipeline.wording import listed


def run_slurm(*command: str) -> subprocess.CompletedProcess[str]:
    # A user's SQUEUE_PARTITION, say, would hide our jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, env=env, start_new_session=True)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def require_slurm() -> None:
    if missing := [tool for tool in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(tool)]:
        raise UsageError(f"cluster=slurm needs {missing[0]}, which is not on the PATH; run this on a login node.")


def gpus_per_node(partition: str | None, gpu_type: str | None) -> int:
    """What the partition's nodes have, if SLURM says so and they all agree."""
    answer = run_slurm("sinfo", "--noheader", "--exact", "--format=%P|%G")
    rows = [line.partition("|") for line in answer.stdout.splitlines()]
    wanted = [
        gres for name, _, gres in rows if (name.rstrip("*") in partition.split(",") if partition else "*" in name)
    ]
    if partition and rows and not wanted:
        names = ", ".join(dict.fromkeys(name.rstrip("*") for name, _, _ in rows))
        raise UsageError(f"invalid partition '{partition}'; sinfo lists {names}.")
    kind = f":{re.escape(gpu_type)}" if gpu_type else "(?::[^:,(]+)?"
    counts = {sum(map(int, re.findall(rf"\bgpu{kind}:(\d+)", gres))) for gres in wanted} - {0}
    if len(counts) != 1:
        shown = listed(sorted(set(wanted))) or " ".join(answer.stderr.split()) or "no default partition"
        raise UsageError(
            f"cannot tell how many {f'{gpu_type} ' if gpu_type else ''}GPUs a node has (sinfo: {shown}); "
            "set cluster.partition or cluster.gpus_per_node."
        )
    return counts.pop()
