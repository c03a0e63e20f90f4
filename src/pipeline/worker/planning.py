"""The devices that a plan compiles for."""

import socket

import jax

from pipeline import host_memory
from pipeline.program.offline import target_devices
from pipeline.results.folder import Manifest
from pipeline.results.points import Point
from pipeline.runtime.environment import DeviceEnvironment, environment
from pipeline.worker.startup import configure


def start_for_plan(manifest: Manifest, points: list[Point], job: str) -> DeviceEnvironment:
    target, most = manifest.config.target, max(point.devices for point in points)
    configure(cpu_devices=most if target.platform == "cpu" else 1)
    place = environment(target.name, [socket.gethostname()], job, virtual=target.platform == "cpu")
    limit = manifest.config.device_memory or target.limit_bytes
    devices = jax.devices() if target.platform == "cpu" else target_devices(target, 1)
    return DeviceEnvironment(devices, limit, host_memory.available_bytes(), 1, 1, place, target)


def devices_for_plan(manifest: Manifest, point: Point) -> list[jax.Device]:
    if manifest.config.target.platform == "cpu":
        return jax.devices()[: point.devices]
    per_node = point.devices // point.nodes if manifest.config.cluster.kind == "slurm" else None
    return target_devices(manifest.config.target, point.devices, per_node)
