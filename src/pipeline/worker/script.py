"""One rank of a script's point: its step is captured, and then checked, planned or searched.

Until the script has imported JAX, nothing here does.
"""

import os
import pickle
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from pipeline.failures import PointEndedError
from pipeline.ownership import UsersFiles
from pipeline.results.assignment import Assignment, PlanSettings
from pipeline.results.points import SCRIPT_STAGE
from pipeline.results.searches import found_point
from pipeline.worker import rank
from pipeline.worker.linked_group import assemble
from pipeline.worker.script_run import Captured, ScriptRun
from pipeline.worker.watch import Watch

if TYPE_CHECKING:
    from pipeline.engine.tasks import Description
    from pipeline.runtime.environment import DeviceEnvironment
    from pipeline.worker.running import Runner

_STACK_BYTES = 256 << 20  # XLA's compiler recurses deeply, and a thread's stack does not grow


def main(assignment_file: int, lifeline: int) -> NoReturn:
    with os.fdopen(assignment_file, "rb") as file:
        assignment: Assignment = pickle.load(file)
    for descriptor in (lifeline, *([assignment.search.channel] if assignment.search else [])):
        os.set_inheritable(descriptor, False)
    point = _ScriptPoint(assignment)
    usual = threading.stack_size(_STACK_BYTES)
    threading.Thread(target=rank.live, args=(lifeline, point.work), daemon=True).start()
    threading.stack_size(usual)
    point.script_run.run()
    threading.Event().wait()
    raise AssertionError("the other thread ends the process")


class _ScriptPoint:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._point, self._settings = assignment, assignment.point, assignment.settings
        self._watch = Watch(assignment.launch, assignment.settings.rank)
        self.script_run = ScriptRun(assignment, self._watch)

    def work(self) -> None:
        assignment, watch, settings = self._assignment, self._watch, self._settings
        with rank.starting(watch, settings):
            count = 1 if assignment.plan else self._point.processes
            watch.ranks = assemble(
                assignment.launch, settings.rank, count, assignment.address, settings.startup_timeout_s
            )
        with rank.running(watch):
            try:
                captured, site = watch.run(self._point, SCRIPT_STAGE, self._captured)
            except PointEndedError as end:
                found = [found_point(self._point, 1)] if assignment.search else []
                for point in (*found, self._point) if watch.ranks.leads else ():
                    blank = point.record("pending", settings.platform)
                    assignment.writer.write_record(end.failure.added_to(blank, self._log_of))
                return
            if assignment.plan:
                self._plan(captured, site, assignment.plan)
            else:
                self._check(captured, site)

    def _captured(self) -> "tuple[Captured, DeviceEnvironment]":
        captured = self.script_run.captured()
        from pipeline.worker import planning, startup

        if plan := self._assignment.plan:
            return captured, planning.TargetDevices(plan).site(self._settings.job)
        return captured, startup.site_for_run(self._settings, self._point, self._watch.ranks)

    def _check(self, captured: Captured, site: "DeviceEnvironment") -> None:
        from pipeline.frontends.script.second_run import SecondRun
        from pipeline.frontends.script.tasks import task_for
        from pipeline.runtime.context import Context

        assert self._point.script is not None
        context = Context(site, self._watch.ranks, UsersFiles(), self._settings.vary_inputs)
        second_run = SecondRun(self._point.script, captured.step, self.script_run.modules, captured.seconds)
        task = task_for(self._point, context, captured.taken, self._description(captured), second_run)
        self._runner(site).measure([replace(task, own_failure=captured.own_failure)])

    def _plan(self, captured: Captured, site: "DeviceEnvironment", settings: PlanSettings) -> None:
        from pipeline.frontends.script.plans import PlannedStep
        from pipeline.program.offline import kernels_shared
        from pipeline.runtime.context import Context
        from pipeline.worker.planning import TargetDevices

        context, devices = Context(site, self._watch.ranks, UsersFiles()), TargetDevices(settings)
        step = PlannedStep(self._point, context, devices.of(self._point), captured.taken, self._description(captured))
        if order := self._assignment.search:
            from pipeline.worker.cell_search import CellSearch

            CellSearch(order, self._assignment.writer, devices).of_script(step)
        else:
            with kernels_shared():
                self._runner(site).plan([step.task])

    def _description(self, captured: Captured) -> "Description":
        from pipeline.frontends.script.tasks import described

        assert self._point.script is not None
        return described(self._point.script, captured.taken, captured.others, captured.note)

    def _runner(self, site: "DeviceEnvironment") -> "Runner":
        from pipeline.worker.running import Runner

        return Runner(self._assignment.writer, site, self._watch, self._log_of, profiles=self._settings.profiles)

    def _log_of(self, number: int) -> str:
        return str(self._assignment.launch.script_log(number).relative_to(self._assignment.folder))
