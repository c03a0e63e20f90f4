"""Taking points through their stages on a job's ranks, and writing each record as its point ends."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from pipeline import timing_lock
from pipeline.engine import stages
from pipeline.engine.measurement import Measurement, Stage, run_stages
from pipeline.engine.profiling import profile
from pipeline.engine.tasks import Task
from pipeline.engine.timing import Stopwatch
from pipeline.failures import PointEndedError
from pipeline.results.location import LOCATING
from pipeline.results.points import Point
from pipeline.results.writer import RecordWriter
from pipeline.runtime.environment import DeviceEnvironment
from pipeline.worker.watch import Watch

T = TypeVar("T")


class Runner:
    def __init__(
        self,
        writer: RecordWriter,
        site: DeviceEnvironment,
        watch: Watch,
        log_of: Callable[[int], str],
        *,
        profiles: bool,
    ) -> None:
        self.site, self.ranks = site, watch.ranks
        self._writer, self._watch, self._log_of, self._profiles = writer, watch, log_of, profiles

    def shared_stage(self, points: Sequence[Point], name: str, work: Callable[[], T]) -> T | None:
        """None if it ended the points; their records are then written."""
        try:
            return self._watch.run(points[0], name, work)
        except PointEndedError as end:
            for point in points if self.ranks.leads else ():
                blank = point.record("pending", self.site.platform) | {"environment": self.site.environment}
                self._writer.write_record(end.failure.added_to(blank, self._log_of))
            return None

    def plan(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if planned := self._continued(Measurement(task), stages.to_plan(task)):
                self._write(planned)

    def measure(self, tasks: Iterable[Task]) -> None:
        """They share a context, and take turns while they are timed."""
        checked = [m for task in tasks if (m := self._continued(Measurement(task), stages.to_check(task)))]
        for group in _groups_that_fit(checked):
            held = {key for m in group for key in (m.executable, *stages.resident_bytes(m))}
            group[0].task.context.input_cache.keep_only(held)
            with timing_lock.quiet() if self.ranks.leads else contextlib.nullcontext():
                self._time_in_turns(group)

    def _time_in_turns(self, group: list[Measurement]) -> None:
        turn_group = f"{self.site.environment['job']}:{group[0].task.point.id}"
        running = {m: stages.stopwatch(m) for m in group}
        running = {m: stopwatch for m, stopwatch in running.items() if self._timing(m, stopwatch.warm_up)}
        for round_number in itertools.count():
            # In a new order each round, the same on every rank, so that none always follows the same other.
            for m in random.Random(round_number).sample(list(running), len(running)):
                if not self._timing(m, functools.partial(running[m].time_block, self._watch.remaining_s(m.task.point))):
                    del running[m]
            all_satisfied = all(stopwatch.exhausted or stopwatch.satisfied for stopwatch in running.values())
            for m in [m for m, stopwatch in running.items() if all_satisfied or stopwatch.exhausted]:
                stopwatch = running.pop(m)
                last = [Stage("profiling", functools.partial(self._profiled, stopwatch))] if self._profiles else []
                if done := self._continued(stages.timed(m, stopwatch, turn_group), last):
                    self._write(done)
            if not running:
                return

    def _timing(self, m: Measurement, calls: Callable[[], None]) -> bool:
        def stage(m: Measurement) -> Measurement:
            calls()
            return m

        return self._continued(m, [Stage("timing", stage)]) is not None

    def _profiled(self, stopwatch: Stopwatch, m: Measurement) -> Measurement:
        store = functools.partial(self._writer.write_trace, m.task.point.id)
        return replace(m, profile=profile(m, stopwatch.arguments, store))

    def _continued(self, m: Measurement, further: Iterable[Stage]) -> Measurement | None:
        """None if the point ended in one of the stages; its record is then written."""
        m = run_stages(m, further, self._guard)
        if m.failure:
            self._write(m)
        return None if m.failure else m

    def _guard(self, m: Measurement, stage: Stage) -> Measurement:
        if stage.name == LOCATING and m.verdict and m.verdict.status == "wrong" and self.ranks.leads:
            self._write_code(m)
            self._watch.keep_verdict(m.record())
        return self._watch.run(m.task.point, stage.name, lambda: stage.run(m))

    def _write(self, m: Measurement) -> None:
        if self.ranks.leads:
            self._write_code(m)
            self._writer.write_record(m.record(self._log_of))

    def _write_code(self, m: Measurement) -> None:
        self._writer.write_sources(m.record())
        if m.program_text:
            self._writer.write_program(m.task.point.id, m.program_text)


def _groups_that_fit(measurements: list[Measurement]) -> Iterator[list[Measurement]]:
    group: list[Measurement] = []
    for m in measurements:
        if group and _joint_bytes([*group, m]) > m.task.context.input_cache.room_bytes:
            yield group
            group = []
        group.append(m)
    if group:
        yield group


def _joint_bytes(group: list[Measurement]) -> int:
    resident: dict[Hashable, int] = {}
    for m in group:
        resident |= stages.resident_bytes(m)
    return sum(resident.values()) + max(map(stages.passing_bytes, group))
