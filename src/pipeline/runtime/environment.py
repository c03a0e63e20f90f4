"""Where a point is done."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import jax

from pipeline import provenance
from pipeline.results.records import Environment
from pipeline.targets import Target

# Of a machine's free memory, the part that virtual devices may fill. The rest is for the compiler and the check.
_HOST_SHARE = 0.8


@dataclass(frozen=True)
class DeviceEnvironment:
    """The devices at hand, and what is known about them. It is the same on every rank."""

    devices: list[jax.Device]
    limit_bytes: int | None  # per device, from the card or the config
    host_bytes: int  # free on the machine that has least, at the start
    devices_per_host: int
    processes_per_host: int
    environment: Environment
    target: Target | None = None  # what a plan compiles for; None in a run
    held_bytes: int = 0  # of the limit, by the caller's own arrays

    @property
    def platform(self) -> str:
        return "cpu" if self.devices[0].platform == "cpu" else "gpu"

    def room_bytes(self, busy_devices: int | None = None) -> int:
        """What one device may fill. Virtual devices share their host's memory with the others that are busy."""
        if not self.environment["virtual_devices"] and self.limit_bytes is not None:
            return max(1, self.limit_bytes - self.held_bytes)
        share = int(self.host_bytes * _HOST_SHARE) // (busy_devices or self.devices_per_host)
        return min(share, self.limit_bytes or share)


def bytes_in_use(devices: Iterable[jax.Device]) -> int:
    return max(int((device.memory_stats() or {}).get("bytes_in_use", 0)) for device in devices)


def environment(device_kind: str, hosts: list[str], job: str | None, *, virtual: bool) -> Environment:
    return Environment(
        device_kind=device_kind,
        virtual_devices=virtual,
        hosts=hosts,
        cpu_count=provenance.cpu_count(),
        versions=provenance.versions(),
        xla_flags=os.environ.get("XLA_FLAGS", ""),
        job=job,
    )
