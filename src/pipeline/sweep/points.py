"""A point of the grid, and its record before anything is measured."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pipeline.sweep.records import Failure, Record, Status

STANDARD_STRATEGIES = ("single", "jit", "explicit")
PER_SHARD_STRATEGIES = ("shard_map", "pmap", "pmap_unplaced")


def file_safe(*parts: object) -> str:
    """The parts as a file name. A digest keeps names apart that differ only in what had to be replaced, or in case."""
    words = [str(part) for part in parts if part is not None]
    safe = [re.sub(r"[^a-z0-9_]", "_", word.lower())[:40] for word in words]
    if safe != words:
        safe.append(hashlib.sha256(ascii(words).encode()).hexdigest()[:8])
    return "-".join(safe)


@dataclass(frozen=True)
class Point:
    workload: str
    strategy: str
    devices: int
    processes: int
    nodes: int
    size: int
    xla_flags: str | None
    scaling: Literal["strong", "weak"]
    samples: int | None
    budget_s: float
    timeout_s: float
    skipped: str | None = None  # why the machines at hand cannot run it

    @cached_property
    def id(self) -> str:
        axes = f"d{self.devices}", f"p{self.processes}", f"n{self.size}"
        return file_safe(self.workload, self.strategy, *axes, self.xla_flags)

    def __str__(self) -> str:
        flags = f" xla_flags={self.xla_flags}" if self.xla_flags else ""
        return (
            f"{self.workload} {self.strategy} devices={self.devices} processes={self.processes} size={self.size}{flags}"
        )

    def record(
        self, status: Status, platform: str | None, reason: str | None = None, failure: Failure | None = None
    ) -> Record:
        return Record(
            id=self.id,
            workload=self.workload,
            strategy=self.strategy,
            devices=self.devices,
            processes=self.processes,
            nodes=self.nodes,
            size=self.size,
            xla_flags=self.xla_flags,
            scaling=self.scaling,
            platform=platform,
            status=status,
            reason=reason,
            check=None,
            mesh=None,
            inputs=None,
            outputs=None,
            time=None,
            memory={
                "per_device_bytes": None,
                "temporary_bytes": None,
                "unplaced_bytes": None,
                "unsharded_bytes": None,
                "limit_bytes": None,
                "peak_bytes": None,
            },
            transfers=None,
            collectives=None,
            bandwidth=None,
            findings=[],
            expected=[],
            source=None,
            failure=failure,
            environment=None,
        )


@dataclass(frozen=True)
class WorkloadInfo:
    """What the inspecting subprocess learnt about a workload's file."""

    name: str
    path: str
    strategies: list[str]
    x64: bool
    default_specs: str | None = None  # the choice made where the file has no IN_SPECS
    host_bytes: list[float] | None = None  # [c, a, k]: make_inputs builds c + a * size**k bytes outside JAX

    def host_bytes_at(self, size: int) -> int:
        constant, factor, power = self.host_bytes or (0, 0, 0)
        return int(constant + factor * size**power)
