"""A point taken through the worker's steps in the test's own process, which spares the start of a job."""

import contextlib
from pathlib import Path

import jax

from pipeline.engine.measurement import Measurement
from pipeline.failures import PointError
from pipeline.findings import diagnose
from pipeline.frontends.workload.building import read_workload
from pipeline.frontends.workload.source import FrozenSource
from pipeline.numerics.problem import Problem
from pipeline.results.points import Point, WorkloadInfo
from pipeline.runtime.environment import DeviceEnvironment
from pipeline.runtime.input_cache import InputCache
from pipeline.runtime.process_group import ProcessGroup

HOST_BYTES = 4 << 30


@contextlib.contextmanager
def opened(path, copies, **params):
    """Yields measure(size, *strategies, devices=4), which returns checked, untimed records by strategy."""
    source = FrozenSource(Path(path), copies)

    def source_text(place):
        name, _, line = place.rpartition(":")
        return (copies / name).read_text().splitlines()[int(line) - 1].strip()

    def measure(size, *strategies, devices=4, limit_bytes=None, mesh=None, timeout_s=600.0, plan=False, shelf=None):
        site = DeviceEnvironment(
            jax.devices()[:devices], limit_bytes, HOST_BYTES, devices, 1, {"virtual_devices": True}
        )
        problem = Problem(workload, info, size, site, ProcessGroup(), InputCache(site.room_bytes()))
        problem.shelf, records = shelf, {}
        for strategy in strategies or ["jit"]:
            point = Point(
                workload=info.name,
                strategy=strategy,
                devices=devices,
                processes=1,
                size=size,
                params=params,
                asked_mesh=mesh or {},
                samples=1,
                budget_s=1.0,
                timeout_s=timeout_s,
            )
            measurement = Measurement(point, point.record("pending", "cpu"), problem, site.devices)
            for stage, step in measurement.steps_to_plan() if plan else measurement.steps_to_check():
                try:
                    step()
                except PointError as error:
                    failure = {"stage": stage, "rank": 0, "log": None, "traceback": None}
                    measurement.record |= {"status": error.status, "reason": str(error), "failure": failure}
                    break
            diagnose(measurement.record, source_text)
            records[strategy] = measurement.record
        return records

    try:
        workload = read_workload(source.load(), source.is_user_file, params)
        info = WorkloadInfo(Path(path).stem, str(path), list(workload.strategies), workload.x64)
        with jax.enable_x64(workload.x64):
            yield measure
    finally:
        source.unload()


def codes(record):
    return {finding["code"] for finding in record["findings"] if not finding["expected"]}
