"""The search for one cell of a sweep, of a workload or of a script's step.

It writes records and the file of layouts as it goes, and tells of its progress in lines of JSON on the channel.
"""

import functools
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import jax

from pipeline.engine.tasks import Task
from pipeline.failures import describe_error
from pipeline.frontends.script.plans import PlannedStep
from pipeline.layouts.planner import Planned, Planner, Written, planned
from pipeline.layouts.searching import Search
from pipeline.layouts.writing import layouts_text
from pipeline.results.files import write_atomically
from pipeline.results.points import SCRIPT_STRATEGY, Point
from pipeline.results.records import Record
from pipeline.results.searches import SearchOrder, found_point
from pipeline.results.writer import RecordWriter, record_path
from pipeline.runtime.context import Context
from pipeline.worker.planning import TargetDevices


class CellSearch:
    def __init__(self, order: SearchOrder, writer: RecordWriter, devices: TargetDevices) -> None:
        self._order, self._point, self._writer, self._devices = order, order.point, writer, devices
        self._search: Search | None = None

    def of_script(self, step: PlannedStep) -> None:
        def written() -> tuple[Context, Written]:
            return step.context, Written(step.traced_under, dict(step.mesh.shape), step.inputs, step.description)

        self.run(written, lambda point: step.task)

    def run(self, written: Callable[[], tuple[Context, Written]], own_task: Callable[[Point], Task]) -> None:
        try:
            planner = Planner(self._point, *written(), self.devices)
        except Exception as error:
            self._fail(error)
            return
        with planner.for_target():
            beside = ThreadPoolExecutor(1, "own")
            planning = [beside.submit(self._plan_own, own_task, point) for point in self._order.own]
            self._search = Search(
                planner,
                self._order.keep,
                self._left_s,
                tell=self._tell,
                compiling=functools.partial(self._send, "compiling"),
                avoid=self._order.avoid,
            )

            def own() -> Record | None:
                records = (future.result() for future in wait(planning, self._left_s).done)
                return next((each for each in records if each and each["strategy"] in ("jit", SCRIPT_STRATEGY)), None)

            try:
                self._search.run(own)
            except KeyboardInterrupt:
                self._search.note_interruption()
                raise
            finally:
                self._save()
            wait(planning, self._left_s)

    def devices(self, count: int) -> list[jax.Device]:
        point = replace(self._point, devices=count, nodes=-(-count * self._point.nodes // self._point.devices))
        devices = self._devices.of(point)
        if len(devices) < count:
            raise ValueError(f"there are only {len(devices)} devices")
        return devices

    def _save(self) -> None:
        if self._search is None or not (best := self._search.best):
            return
        order, is_planned = self._order, best[0].record["status"] == "planned"
        if is_planned:
            text = layouts_text(best, self._point, order.workload, self._devices.target.name, self._writer.secrets)
            write_atomically(self._writer.path / order.file, text)
        for rank, found in enumerate(best, 1):
            record = found.recorded(rank, self._search.notes, order.file if is_planned else None)
            self._write(Planned(record, found.planned.program_text))

    def _tell(self, news: str) -> None:
        self._save()
        self._send("news", news)

    def _send(self, kind: str, content: object) -> None:
        os.write(self._order.channel, json.dumps([kind, content]).encode() + b"\n")  # which raises once nobody listens

    def _plan_own(self, own_task: Callable[[Point], Task], point: Point) -> Record | None:
        if record_path(self._writer.path, point.id).exists():
            return None
        self._write(result := planned(own_task(point)))
        return result.record

    def _write(self, result: Planned) -> None:
        if result.program_text:
            self._writer.write_program(result.record["id"], result.program_text)
        self._writer.write_sources(result.record)
        self._writer.write_record(result.record)

    def _fail(self, error: Exception) -> None:
        """The function cannot be traced, so it has no layout: its own points end alike."""
        failure = describe_error(error, "tracing", 0)
        for point in (found_point(self._point, 1), *self._order.own):
            self._writer.write_record(failure.added_to(point.record("pending", self._devices.target.platform)))

    @property
    def _left_s(self) -> float | None:
        return None if self._order.deadline is None else max(0, self._order.deadline - time.time())
