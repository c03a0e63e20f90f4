"""Trying XLA's flags here, since it ends any process that is given one that it does not know."""

import os
import re
import subprocess
import sys
from collections.abc import Collection

from pipeline.config.sections import Cluster
from pipeline.errors import UsageError
from pipeline.launch.sbatch import as_on_the_nodes

_START_XLA = ("-P", "-c", "import jax; jax.devices()")
_COMPLAINT = re.compile(r"(Unknown flags? in XLA_FLAGS|Couldn't interpret value|Flag parsing failed).*")


def refuse_bad_flags(flag_sets: Collection[str], cluster: Cluster) -> None:
    if not (flags := " ".join(filter(None, flag_sets))):
        return
    complaint = _complaint([sys.executable, *_START_XLA], {}, flags, cluster)
    if complaint and (on_nodes := as_on_the_nodes(cluster, _START_XLA, {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"})):
        complaint = _complaint(*on_nodes, flags, cluster)  # the nodes may have another XLA
    if complaint:
        raise UsageError(f"XLA refuses the flags: {complaint.strip().rstrip('.')[:300]}.")


def _complaint(command: list[str], variables: dict[str, str], flags: str, cluster: Cluster) -> str | None:
    env = os.environ | variables | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    try:
        ended = subprocess.run(
            command, env=env, capture_output=True, text=True, errors="replace", timeout=cluster.startup_timeout_s
        )
    except subprocess.TimeoutExpired:  # which says nothing of the flags
        return None
    found = _COMPLAINT.search(ended.stderr) if ended.returncode else None
    return found[0] if found else None
