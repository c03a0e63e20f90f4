"""A launch's points of workload files: each file is imported once, and built once for each set of parameters."""

import functools
import gc
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import jax

from pipeline.analysis.selection import grouped
from pipeline.frontends.workload.building import BUILDING, read_workload
from pipeline.frontends.workload.source import FrozenSource
from pipeline.frontends.workload.tasks import SizedWorkload
from pipeline.numerics.reference_cache import ReferenceCache
from pipeline.program.settings import settings_kept
from pipeline.results.axes import Role
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import IMPORT
from pipeline.results.points import Point
from pipeline.runtime.context import Context
from pipeline.worker.planning import TargetDevices
from pipeline.worker.running import Runner

_SIZES_CACHED = 50  # JAX keeps what it compiled for each, and a process has only so many memory maps


class BatchRunner:
    def __init__(self, folder: SweepFolder, runner: Runner) -> None:
        self._folder, self._manifest, self._runner = folder, folder.manifest, runner
        self._references_of_other_jobs: set[str] = set()
        self._has_built = False

    def run(self, points: Sequence[Point]) -> None:
        if points and self._runner.ranks.leads and not self._manifest.planning:
            others = (p for p in self._manifest.points if not p.skipped and p.batch != points[0].batch)
            self._references_of_other_jobs = set(map(_reference_name, others))
        for name, own in grouped(points, lambda point: point.workload).items():
            # Small sizes first: they finish soonest, and they leave the allocator's peak low for the larger.
            self._run_workload(name, sorted(own, key=_size))

    def _run_workload(self, name: str, points: list[Point]) -> None:
        info = self._manifest.workloads[name]
        source = FrozenSource(Path(info.path), self._folder.source / name)
        with settings_kept():
            jax.config.update("jax_enable_x64", info.x64)  # before the import, which may make arrays
            if module := self._runner.shared_stage(points, IMPORT, source.load):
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
        info, runner = self._manifest.workloads[points[0].workload], self._runner
        device = runner.site.devices[0] if runner.ranks.leads else jax.local_devices()[0]
        build = functools.partial(read_workload, module, points[0].arguments, device)
        if (workload := runner.shared_stage(points, BUILDING, build)) is None:
            return
        for done, (size, same_size) in enumerate(grouped(points, _size).items(), 1):
            with settings_kept():
                context = Context(runner.site, runner.ranks, source.is_user_file, self._manifest.config.vary_inputs)
                self._run_sized(SizedWorkload(workload, info, size, context, self._cache_for(same_size[0])), same_size)
            del context
            if done % _SIZES_CACHED == 0:
                jax.clear_caches()
            gc.collect()  # its arrays are in cycles, and the next size needs their room
            gc.freeze()  # or every size would search all that the earlier ones left

    def _run_sized(self, sized: SizedWorkload, points: list[Point]) -> None:
        if self._manifest.planning:
            devices = TargetDevices(self._manifest.plan_settings)
            self._runner.plan(sized.task(point, devices.of(point)) for point in points)
        else:
            self._runner.measure(sized.task(point, self._runner.site.devices) for point in points)

    def _cache_for(self, point: Point) -> ReferenceCache | None:
        name = _reference_name(point)
        if name not in self._references_of_other_jobs:
            return None
        return ReferenceCache(self._folder.read_answer(name), functools.partial(self._folder.write_answer, name))


def _size(point: Point) -> int:
    assert point.size is not None  # only a script may have none
    return point.size


def _reference_name(point: Point) -> str:
    """Flags and variables can change how a reference rounds. The count of devices cannot."""
    return point.file_name(Role.PROBLEM | Role.BATCH, without=("devices", "processes"))
