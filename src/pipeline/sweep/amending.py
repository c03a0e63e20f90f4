"""`resume cluster.KEY=VALUE`: mending what a sweep asks of the cluster, and keeping its finished points."""

import dataclasses
from collections.abc import Sequence

from pipeline.config import schema
from pipeline.config.sections import Cluster
from pipeline.config.settings import DEFAULT, parse_override
from pipeline.errors import UsageError
from pipeline.results.folder import SweepFolder

# These decide what the points are and what they measure.
_FIXED = ("kind", "platform", "gpus_per_node")
_MAPPINGS = ("env", "sbatch")
_LOCAL = ("env", "max_retries", "startup_timeout_s")


def amended(folder: SweepFolder, overrides: Sequence[str]) -> Cluster:
    before = folder.manifest.config.cluster
    values = dataclasses.asdict(before)
    for setting in (setting for override in overrides for setting in parse_override(override)):
        key, value = setting.key.partition(".")[2] or "kind", None if setting.value is DEFAULT else setting.value
        name, _, member = key.partition(".")
        if member and name in _MAPPINGS:
            values[name] = {each: old for each, old in values[name].items() if each != member}
            values[name] |= {} if setting.value is DEFAULT else {member: value}
        else:
            values[key] = value
    cluster: Cluster = schema.build(Cluster, values, "cluster.")
    for name in (name for name in values if getattr(cluster, name) != getattr(before, name)):
        if name in _FIXED:
            raise UsageError(f"cluster.{name} decides what the points measure, so another value needs a new sweep.")
        if before.kind == "local" and name not in _LOCAL:
            raise UsageError(f"cluster.{name} is for SLURM, and this sweep runs on this machine.")
    if cluster.env.get("XLA_FLAGS") != before.env.get("XLA_FLAGS"):
        raise UsageError("cluster.env.XLA_FLAGS decides what the points measure, so another value needs a new sweep.")
    return cluster
