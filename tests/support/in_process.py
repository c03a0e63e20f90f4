"""A point taken through the worker's steps in the test's own process, which spares the start of a job."""

import contextlib
import functools
from pathlib import Path

import jax

from pipeline.engine import stages
from pipeline.engine.measurement import Measurement, run_stages
from pipeline.failures import PointEndedError, PointError, describe_error
from pipeline.findings import diagnose
from pipeline.frontends.workload.building import read_workload
from pipeline.frontends.workload.source import FrozenSource
from pipeline.frontends.workload.tasks import SizedWorkload
from pipeline.results.copies import quoted_line
from pipeline.results.points import Point, WorkloadInfo
from pipeline.runtime.context import Context
from pipeline.runtime.environment import DeviceEnvironment
from pipeline.runtime.process_group import ProcessGroup

HOST_BYTES = 4 << 30


def guard(measurement, stage):
    """Any other error fails the test."""
    try:
        return stage.run(measurement)
    except PointError as error:
        raise PointEndedError(describe_error(error, stage.name, 0)) from None


@contextlib.contextmanager
def opened(path, copies, **params):
    """Yields measure(size, *strategies, devices=4), which returns checked, untimed records by strategy."""
    source = FrozenSource(Path(path), copies)

    def measure(size, *strategies, devices=4, limit_bytes=None, mesh=None, timeout_s=600.0, plan=False, cache=None):
        site = DeviceEnvironment(
            jax.devices()[:devices], limit_bytes, HOST_BYTES, devices, 1, {"virtual_devices": True}
        )
        sized, records = (
            SizedWorkload(workload, info, size, Context(site, ProcessGroup(), source.is_user_file), cache),
            {},
        )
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
            task = sized.task(point, site.devices)
            found = run_stages(Measurement(task), (stages.to_plan if plan else stages.to_check)(task), guard)
            records[strategy] = diagnose(found.record(), functools.partial(quoted_line, copies))
        return records

    try:
        workload = read_workload(source.load(), params)
        info = WorkloadInfo(Path(path).stem, str(path), list(workload.strategies), workload.x64)
        with jax.enable_x64(workload.x64):
            yield measure
    finally:
        source.unload()


def codes(record):
    return {finding["code"] for finding in record["findings"] if not finding["expected"]}
