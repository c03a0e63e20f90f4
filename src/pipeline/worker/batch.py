"""Taking a launch's points through their steps, and writing each record as its point ends."""

import functools
import gc
import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

import jax

from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.points import Point
from pipeline.sweep.records import Record
from pipeline.worker import startup
from pipeline.worker.measurement import Measurement, Step
from pipeline.worker.problem import Problem
from pipeline.worker.source import FrozenSource
from pipeline.worker.steps import Steps
from pipeline.worker.stock import Stock
from pipeline.worker.timing import Stopwatch
from pipeline.worker.trouble import PointEndedError
from pipeline.worker.workload import read_workload


class BatchRunner:
    def __init__(self, folder: SweepFolder, site: startup.Site, steps: Steps, log_of: Callable[[int], str]) -> None:
        self._folder, self._site, self._steps, self._log_of = folder, site, steps, log_of
        self._manifest, self._team = folder.manifest, steps.team

    def run(self, points: Sequence[Point]) -> None:
        for name in dict.fromkeys(point.workload for point in points):
            # Small sizes first: they finish soonest, and they leave the allocator's peak low for the larger.
            self._run_workload(name, sorted((p for p in points if p.workload == name), key=lambda point: point.size))

    def _run_workload(self, name: str, points: list[Point]) -> None:
        info = self._manifest.workloads[name]
        source = FrozenSource(Path(info.path), self._folder.source / name)
        settings = dict(jax.config.values)
        jax.config.update("jax_enable_x64", info.x64)  # before the import, which may make arrays
        try:
            workload = self._steps.run(
                points[0], "importing", lambda: read_workload(source.load(), source.is_user_file)
            )
        except PointEndedError as ended:
            for point in points:
                self._write_ended(self._blank(point), ended)
        else:
            for size, same_size in itertools.groupby(points, key=lambda point: point.size):
                problem = Problem(workload, info, size, self._site, self._team, Stock(self._site.room_bytes()))
                (self._plan if self._manifest.planning else self._measure)(problem, list(same_size))
                del problem
                gc.collect()  # its arrays are in cycles, and the next size needs their room
        source.unload()
        for setting, value in settings.items():  # what a file sets at import must not reach the next workload
            if jax.config.values[setting] != value:
                jax.config.update(setting, value)

    def _plan(self, problem: Problem, points: list[Point]) -> None:
        for point in points:
            devices = startup.devices_for_plan(self._manifest, point)
            measurement = Measurement(point, self._blank(point), problem, devices)
            if self._take(measurement, *measurement.steps_to_plan()):
                self._write(measurement)

    def _measure(self, problem: Problem, points: list[Point]) -> None:
        checked = []
        for point in points:
            measurement = Measurement(point, self._blank(point), problem, self._site.devices)
            if self._take(measurement, *measurement.steps_to_check()):
                checked.append(measurement)
        for group in _groups_that_fit(checked, problem.stock.room_bytes):
            problem.stock.keep_only({key for m in group for key in (m.program, *m.resident_bytes)})
            self._time_in_turns(group)

    def _time_in_turns(self, group: list[Measurement]) -> None:
        turn_group = f"{self._site.environment['job']}:{group[0].point.id}"
        running: dict[Measurement, Stopwatch] = {measurement: measurement.stopwatch() for measurement in group}
        running = {m: watch for m, watch in running.items() if self._take(m, ("timing", watch.warm_up))}
        for round_number in itertools.count():
            # In a new order each round, the same on every rank, so that none always follows the same other.
            for measurement in random.Random(round_number).sample(list(running), len(running)):
                block = functools.partial(running[measurement].time_block, self._steps.remaining_s(measurement.point))
                if not self._take(measurement, ("timing", block)):
                    del running[measurement]
            all_satisfied = all(watch.exhausted or watch.satisfied for watch in running.values())
            for measurement in [m for m, watch in running.items() if all_satisfied or watch.exhausted]:
                measurement.note_time(running.pop(measurement), turn_group)
                self._write(measurement)
            if not running:
                return

    def _take(self, measurement: Measurement, *steps: Step) -> bool:
        """False if the point ended in one of the steps; its record is then written."""
        try:
            for stage, step in steps:
                self._steps.run(measurement.point, stage, step)
        except PointEndedError as ended:
            self._write_program(measurement)
            self._write_ended(measurement.record, ended)
            return False
        return True

    def _blank(self, point: Point) -> Record:
        record = point.record("pending", self._manifest.platform)
        record["environment"] = self._site.environment
        return record

    def _write_ended(self, record: Record, ended: PointEndedError) -> None:
        trouble = ended.trouble
        record["status"], record["reason"] = trouble.status, trouble.reason
        if trouble.status == "failed":
            log = self._log_of(trouble.rank)
            record["failure"] = {
                "stage": trouble.stage,
                "rank": trouble.rank,
                "log": log,
                "traceback": trouble.traceback,
            }
        if self._team.leads:
            self._folder.write_record(record)

    def _write(self, measurement: Measurement) -> None:
        self._write_program(measurement)
        if self._team.leads:
            self._folder.write_record(measurement.record)

    def _write_program(self, measurement: Measurement) -> None:
        if measurement.program_text:
            self._folder.write_program(measurement.point.id, measurement.program_text)


def _groups_that_fit(measurements: list[Measurement], room_bytes: int) -> Iterator[list[Measurement]]:
    group: list[Measurement] = []
    for measurement in measurements:
        if group and _joint_bytes([*group, measurement]) > room_bytes:
            yield group
            group = []
        group.append(measurement)
    if group:
        yield group


def _joint_bytes(group: list[Measurement]) -> int:
    resident: dict[Hashable, int] = {}
    for measurement in group:
        resident |= measurement.resident_bytes
    return sum(resident.values()) + max(measurement.passing_bytes for measurement in group)
