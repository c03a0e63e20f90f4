"""The devices that a plan compiles for."""

import socket

import jax

from pipeline import host_memory
from pipeline.private_jax.platforms import pose_as
from pipeline.program.offline import gpu_of, target_devices
from pipeline.results.assignment import PlanSettings
from pipeline.results.points import Point
from pipeline.runtime.environment import DeviceEnvironment, environment
from pipeline.targets import parse_target
from pipeline.worker.startup import configure


class TargetDevices:
    def __init__(self, settings: PlanSettings) -> None:
        self._settings, self.target = settings, parse_target(settings.target)

    def start(self, most: int, job: str) -> DeviceEnvironment:
        """For workloads, which need virtual devices only where those are the target."""
        configure(cpu_devices=most if self.target.platform == "cpu" else 1)
        self.pose()
        return self.site(job)

    def pose(self) -> None:
        """From now on, the user's code takes the devices at hand for the target's."""
        if self.target.platform == "gpu":
            pose_as(gpu_of(self.target))

    def site(self, job: str) -> DeviceEnvironment:
        target = self.target
        place = environment(target.name, [socket.gethostname()], job, virtual=target.platform == "cpu")
        limit = self._settings.limit_bytes
        devices = jax.devices() if target.platform == "cpu" else target_devices(target, 1)
        return DeviceEnvironment(devices, limit, host_memory.available_bytes(), 1, 1, place, target)

    def of(self, point: Point) -> list[jax.Device]:
        if self.target.platform == "cpu":
            return jax.devices()[: point.devices]
        per_node = point.devices // point.nodes if self._settings.on_slurm else None
        return target_devices(self.target, point.devices, per_node)
