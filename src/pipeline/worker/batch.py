"""Taking a launch's points through their steps, and writing each record as its point ends."""

import contextlib
import functools
import gc
import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import jax

from pipeline import timing_lock
from pipeline.analysis.selection import grouped
from pipeline.engine.measurement import Measurement, Step
from pipeline.engine.profiling import profile
from pipeline.engine.timing import Stopwatch
from pipeline.failures import PointEndedError
from pipeline.frontends.workload.building import read_workload
from pipeline.frontends.workload.source import FrozenSource
from pipeline.numerics.problem import Problem
from pipeline.numerics.reference_cache import ReferenceCache
from pipeline.program.settings import settings_kept
from pipeline.results.axes import Role
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import IMPORT
from pipeline.results.location import LOCATING
from pipeline.results.points import Point
from pipeline.results.records import Record
from pipeline.runtime.environment import DeviceEnvironment
from pipeline.runtime.input_cache import InputCache
from pipeline.worker import startup
from pipeline.worker.steps import Steps

T = TypeVar("T")
_SIZES_CACHED = 50  # JAX keeps what it compiled for each, and a process has only so many memory maps


class BatchRunner:
    def __init__(
        self, folder: SweepFolder, site: DeviceEnvironment, steps: Steps, log_of: Callable[[int], str]
    ) -> None:
        self._folder, self._site, self._steps, self._log_of = folder, site, steps, log_of
        self._manifest, self._ranks = folder.manifest, steps.ranks
        self._answers_of_other_jobs: set[str] = set()
        self._has_built = False

    def run(self, points: Sequence[Point]) -> None:
        if points and self._ranks.leads and not self._manifest.planning:
            others = (p for p in self._manifest.points if not p.skipped and p.batch != points[0].batch)
            self._answers_of_other_jobs = set(map(_answer_name, others))
        for name in dict.fromkeys(point.workload for point in points):
            # Small sizes first: they finish soonest, and they leave the allocator's peak low for the larger.
            self._run_workload(name, sorted((p for p in points if p.workload == name), key=lambda point: point.size))

    def _run_workload(self, name: str, points: list[Point]) -> None:
        info = self._manifest.workloads[name]
        source = FrozenSource(Path(info.path), self._folder.source / name)
        with settings_kept():
            jax.config.update("jax_enable_x64", info.x64)  # before the import, which may make arrays
            if module := self._shared_step(points, IMPORT, source.load):
                for same_parameters in grouped(points, lambda p: p.key(Role.PROBLEM, without=("size",))).values():
                    with settings_kept():
                        self._run_built(module, source, same_parameters)
        source.unload()

    def _run_built(self, module: ModuleType, source: FrozenSource, points: list[Point]) -> None:
        if self._has_built:  # what the last build left is frozen
            gc.unfreeze()
            gc.collect()
            gc.freeze()
        self._has_built = True
        info, site = self._manifest.workloads[points[0].workload], self._site
        device = site.devices[0] if self._ranks.leads else jax.local_devices()[0]
        build = functools.partial(read_workload, module, source.is_user_file, points[0].arguments, device)
        if (workload := self._shared_step(points, "building", build)) is None:
            return
        for done, same_size in enumerate(grouped(points, lambda point: point.size).values(), 1):
            with settings_kept():
                problem = Problem(workload, info, same_size[0].size, site, self._ranks, InputCache(site.room_bytes()))
                (self._plan if self._manifest.planning else self._measure)(problem, same_size)
            del problem
            if done % _SIZES_CACHED == 0:
                jax.clear_caches()
            gc.collect()  # its arrays are in cycles, and the next size needs their room
            gc.freeze()  # or every size would search all that the earlier ones left

    def _shared_step(self, points: list[Point], stage: str, step: Callable[[], T]) -> T | None:
        """None if it ended the points; their records are then written."""
        try:
            return self._steps.run(points[0], stage, step)
        except PointEndedError as ended:
            for point in points:
                self._write_ended(self._blank(point), ended)
            return None

    def _plan(self, problem: Problem, points: list[Point]) -> None:
        for point in points:
            devices = startup.devices_for_plan(self._manifest, point)
            measurement = Measurement(point, self._blank(point), problem, devices)
            if self._take(measurement, *measurement.steps_to_plan()):
                self._write(measurement)

    def _measure(self, problem: Problem, points: list[Point]) -> None:
        checked = []
        problem.shelf = self._shelf_for(points[0])
        for point in points:
            measurement = Measurement(point, self._blank(point), problem, self._site.devices)
            if self._take(measurement, *measurement.steps_to_check()):
                checked.append(measurement)
        for group in _groups_that_fit(checked, problem.input_cache.room_bytes):
            problem.input_cache.keep_only({key for m in group for key in (m.program, *m.resident_bytes)})
            with timing_lock.quiet() if self._ranks.leads else contextlib.nullcontext():
                self._time_in_turns(group)

    def _shelf_for(self, point: Point) -> ReferenceCache | None:
        name = _answer_name(point)
        if name not in self._answers_of_other_jobs:
            return None
        return ReferenceCache(self._folder.read_answer(name), functools.partial(self._folder.write_answer, name))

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
                watch = running.pop(measurement)
                measurement.note_time(watch, turn_group)
                profiling: Step = ("profiling", functools.partial(self._profile, measurement, watch))
                if not self._manifest.config.profile or self._take(measurement, profiling):
                    self._write(measurement)
            if not running:
                return

    def _profile(self, measurement: Measurement, watch: Stopwatch) -> None:
        if trace := profile(measurement, watch.arguments):
            measurement.record["trace"] = self._folder.write_trace(measurement.point.id, trace)

    def _take(self, measurement: Measurement, *steps: Step) -> bool:
        """False if the point ended in one of the steps; its record is then written."""
        try:
            for stage, step in steps:
                if stage == LOCATING and measurement.record["status"] == "wrong":
                    self._write_program(measurement)
                    self._steps.keep_verdict(measurement.record)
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
        failure = ended.failure
        record["status"], record["reason"] = failure.status, failure.reason
        if failure.status == "failed":
            log = self._log_of(failure.rank)
            record["failure"] = {
                "stage": failure.stage,
                "rank": failure.rank,
                "log": log,
                "traceback": failure.traceback,
            }
        if self._ranks.leads:
            self._folder.write_record(record)

    def _write(self, measurement: Measurement) -> None:
        self._write_program(measurement)
        if self._ranks.leads:
            self._folder.write_record(measurement.record)

    def _write_program(self, measurement: Measurement) -> None:
        if measurement.program_text:
            self._folder.write_program(measurement.point.id, measurement.program_text)


def _answer_name(point: Point) -> str:
    """Flags and variables can change how a reference rounds. The count of devices cannot."""
    return point.file_name(Role.PROBLEM | Role.BATCH, without=("devices", "processes"))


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
