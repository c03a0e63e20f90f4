"""A point taken through the worker's steps in the test's own process, which spares the start of a job."""

import contextlib
from pathlib import Path

import jax

from pipeline.analysis.findings import findings
from pipeline.sweep.points import Point, WorkloadInfo
from pipeline.worker.measurement import Measurement
from pipeline.worker.problem import Problem
from pipeline.worker.source import FrozenSource
from pipeline.worker.startup import Site
from pipeline.worker.stock import Stock
from pipeline.worker.team import Team
from pipeline.worker.trouble import PointError
from pipeline.worker.workload import read_workload

HOST_BYTES = 4 << 30


@contextlib.contextmanager
def opened(path, copies):
    """Yields measure(size, *strategies, devices=4), which returns checked, untimed records by strategy."""
    source = FrozenSource(Path(path), copies)
    workload = read_workload(source.load(), source.is_user_file)
    info = WorkloadInfo(Path(path).stem, str(path), list(workload.strategies), workload.x64)

    def source_text(place):
        name, _, line = place.rpartition(":")
        return (copies / name).read_text().splitlines()[int(line) - 1].strip()

    def measure(size, *strategies, devices=4, limit_bytes=None):
        site = Site(jax.devices()[:devices], limit_bytes, HOST_BYTES, devices, 1, {"virtual_devices": True})
        problem = Problem(workload, info, size, site, Team(), Stock(site.room_bytes()))
        records = {}
        for strategy in strategies or ["jit"]:
            point = Point(info.name, strategy, devices, 1, 1, size, None, "strong", 1, 1.0, 600.0)
            measurement = Measurement(point, point.record("pending", "cpu"), problem, site.devices)
            for stage, step in measurement.steps_to_check():
                try:
                    step()
                except PointError as error:
                    failure = {"stage": stage, "rank": 0, "log": None, "traceback": None}
                    measurement.record |= {"status": error.status, "reason": str(error), "failure": failure}
                    break
            measurement.record["findings"] = findings(measurement.record, source_text)
            records[strategy] = measurement.record
        return records

    try:
        with jax.enable_x64(workload.x64):
            yield measure
    finally:
        source.unload()


def codes(record):
    return {finding["code"] for finding in record["findings"] if not finding["expected"]}
