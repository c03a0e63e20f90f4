"""The search for one cell of a sweep: python -m pipeline.worker.search SWEEP REQUEST CHANNEL.

It writes records and the file of layouts as it goes, and tells of its progress in lines of JSON on the channel.
"""

import contextlib
import faulthandler
import functools
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import jax
from jax.sharding import AbstractMesh

from pipeline.failures import describe_error
from pipeline.frontends.workload.building import read_workload
from pipeline.frontends.workload.source import FrozenSource
from pipeline.frontends.workload.tasks import SizedWorkload
from pipeline.layouts.anatomy import traced
from pipeline.layouts.planner import Planned, Planner, Written, planned
from pipeline.layouts.searching import Search
from pipeline.layouts.writing import layouts_text
from pipeline.program.program import Program
from pipeline.results.files import read_json, write_atomically
from pipeline.results.folder import SweepFolder
from pipeline.results.points import Point
from pipeline.results.searches import Request, found_point
from pipeline.runtime.context import Context
from pipeline.runtime.process_group import ProcessGroup
from pipeline.worker import planning as plans

_MOST_GROWTH, _MOST_VIRTUAL_DEVICES = 16, 2048  # CPU devices cannot be added once a larger count turns out to be needed

Send = Callable[[str, object], None]


class _Cell:
    def __init__(self, folder: SweepFolder, request: Request, send: Send) -> None:
        self._folder, self._request, self._send = folder, request, send
        self._point = Point(**request["point"])
        self._info = folder.manifest.workloads[self._point.workload]
        self._search: Search | None = None

    def run(self) -> None:
        try:
            sized = self._sized()
            planner = Planner(self._point, sized.context, self._written(sized), self._devices)
        except Exception as error:
            self._fail(error)
            return
        own = [point for point in self._folder.manifest.points if point.id in self._request["own"]]
        with planner.for_target():
            beside = ThreadPoolExecutor(1, "own")
            planning = [beside.submit(self._plan_own, sized, point) for point in own]
            self._search = Search(
                planner,
                self._folder.manifest.config.search.keep,
                self._left_s,
                tell=self._tell,
                compiling=functools.partial(self._send, "compiling"),
                avoid=self._request["avoid"],
            )
            try:
                self._search.run()
            except KeyboardInterrupt:
                self._search.note_interruption()
                raise
            finally:
                self._save()
            wait(planning, self._left_s)

    def _save(self) -> None:
        if self._search is None or not (best := self._search.best):
            return
        is_planned = best[0].record["status"] == "planned"
        if is_planned:
            manifest = self._folder.manifest
            text = layouts_text(best, self._point, self._info, manifest.config.target.name, manifest.secrets)
            write_atomically(self._folder.path / self._request["file"], text)
        for rank, found in enumerate(best, 1):
            record = found.recorded(rank, self._search.notes, self._request["file"] if is_planned else None)
            self._write(Planned(record, found.planned.program_text))

    def _tell(self, news: str) -> None:
        self._save()
        self._send("news", news)

    def _sized(self) -> SizedWorkload:
        manifest, point = self._folder.manifest, self._point
        may_grow = manifest.config.device_memory or manifest.config.target.limit_bytes
        most = min(point.devices * _MOST_GROWTH, _MOST_VIRTUAL_DEVICES) if may_grow else point.devices
        site = plans.start_for_plan(manifest, [replace(point, devices=most)], "search")
        jax.config.update("jax_enable_x64", self._info.x64)
        source = FrozenSource(Path(self._info.path), self._folder.source / point.workload)
        workload = read_workload(source.load(), point.arguments, site.devices[0])
        assert point.size is not None
        return SizedWorkload(workload, self._info, point.size, Context(site, ProcessGroup(), source.is_user_file))

    def _written(self, sized: SizedWorkload) -> Written:
        workload, made, asked = sized.workload, sized.made, self._point.asked_mesh
        own = workload.strategies["jit"]

        def trace(mesh: AbstractMesh) -> Program:
            strategy = workload.strategy_on("jit", asked, self._devices(mesh.size)) if mesh.size > 1 else own
            return traced(strategy.fn, made.in_tree.unflatten(made.inputs.leaves), own.donate, mesh)

        return Written(trace, own.mesh | asked, made.inputs, sized.describe(own))

    def _devices(self, count: int) -> list[jax.Device]:
        point = replace(self._point, devices=count, nodes=-(-count * self._point.nodes // self._point.devices))
        devices = plans.devices_for_plan(self._folder.manifest, point)
        if len(devices) < count:
            raise ValueError(f"there are only {len(devices)} devices")
        return devices

    def _plan_own(self, sized: SizedWorkload, point: Point) -> None:
        if self._folder.read_record(point.id) is None:
            self._write(planned(sized.task(point, self._devices(point.devices))))

    def _write(self, result: Planned) -> None:
        if result.program_text:
            self._folder.writer.write_program(result.record["id"], result.program_text)
        self._folder.writer.write_sources(result.record)
        self._folder.write_record(result.record)

    def _fail(self, error: Exception) -> None:
        """The function cannot be traced, so it has no layout: its own points end alike."""
        failure = describe_error(error, "tracing", 0)
        own = [point for point in self._folder.manifest.points if point.id in self._request["own"]]
        for point in (found_point(self._point, 1), *own):
            self._folder.write_record(failure.added_to(point.record("pending", self._folder.manifest.platform)))

    @property
    def _left_s(self) -> float | None:
        return None if self._request["deadline"] is None else max(0, self._request["deadline"] - time.time())


def main(sweep: Path, request: Request, channel: int) -> None:
    def send(kind: str, content: object) -> None:
        os.write(channel, json.dumps([kind, content]).encode() + b"\n")  # which raises once nobody listens

    with contextlib.suppress(KeyboardInterrupt):
        _Cell(SweepFolder(sweep), request, send).run()


if __name__ == "__main__":
    faulthandler.enable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 0
    try:
        main(Path(sys.argv[1]), read_json(Path(sys.argv[2])), int(sys.argv[3]))
    except Exception:
        traceback.print_exc()
        status = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # without waiting for compiles that are no longer wanted
