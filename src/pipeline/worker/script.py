"""One rank of a script's point. The main thread runs the script; another watches it, and then checks its step.

Until the script has imported JAX, nothing here does: a script may set JAX's variables first.
"""

import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from pipeline import ownership
from pipeline.failures import PointEndedError, PointError, raised
from pipeline.frontends.script.running import NO_PROGRAM, Ending, OurModules, after_import, first_on_path, run_as_main
from pipeline.ownership import UsersFiles
from pipeline.results.assignment import Assignment
from pipeline.results.launches import HEADING, tail
from pipeline.results.points import SCRIPT_STAGE
from pipeline.worker import rank
from pipeline.worker.linked_group import assemble
from pipeline.worker.watch import Watch

if TYPE_CHECKING:
    from pipeline.engine.tasks import Task
    from pipeline.frontends.script.choosing import Chooser
    from pipeline.private_jax.calls import Function

_LINES_SHOWN = 40
_STACK_BYTES = 256 << 20  # XLA's compiler recurses deeply, and a thread's stack does not grow
_FREED_FROM_BYTES = 1 << 20


def main(assignment_file: int, lifeline: int) -> NoReturn:
    with os.fdopen(assignment_file, "rb") as file:
        assignment: Assignment = pickle.load(file)
    os.set_inheritable(lifeline, False)
    point = _ScriptPoint(assignment)
    usual = threading.stack_size(_STACK_BYTES)
    threading.Thread(target=rank.live, args=(lifeline, point.check), daemon=True).start()
    threading.stack_size(usual)
    point.run_script()
    threading.Event().wait()
    raise AssertionError("the other thread ends the process")


class _ScriptPoint:
    def __init__(self, assignment: Assignment) -> None:
        assert assignment.point.script is not None
        self._assignment, self._point, self._script = assignment, assignment.point, assignment.point.script
        self._settings, self._watch = assignment.settings, Watch(assignment.launch, assignment.settings.rank)
        self._modules, self._files = OurModules(), UsersFiles()
        self._may_start = threading.Event()
        self._endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        self._chooser: Chooser | None = None
        self._own_variables = {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "JAX_PLATFORMS")}
        self._has_joined = False

    def run_script(self) -> None:
        self._may_start.wait()
        sys.path[:0] = first_on_path(self._script.parsed)
        after_import("jax", lambda: self._reporting_errors(self._prepare_jax))
        self._endings.put(Ending(raised=run_as_main(self._script.parsed)))

    def check(self) -> None:
        assignment, watch, settings = self._assignment, self._watch, self._settings
        with rank.starting(watch, settings):
            count = self._point.processes
            watch.ranks = assemble(
                assignment.launch, settings.rank, count, assignment.address, settings.startup_timeout_s
            )
        with rank.running(watch):
            try:
                task = watch.run(self._point, SCRIPT_STAGE, self._captured)
            except PointEndedError as end:
                if watch.ranks.leads:
                    blank = self._point.record("pending", settings.platform)
                    assignment.writer.write_record(end.failure.added_to(blank, self._log_of))
                return
            from pipeline.worker.running import Runner

            Runner(assignment.writer, task.context.site, watch, self._log_of, profiles=settings.profiles).measure(
                [task]
            )

    def _log_of(self, number: int) -> str:
        return str(self._assignment.launch.script_log(number).relative_to(self._assignment.folder))

    def _reporting_errors(self, work: Callable[[], None]) -> None:
        """For our own work in the script's thread, whose errors are neither the script's nor its to catch."""
        try:
            with self._modules.shown():
                work()
        except Exception as error:
            self._endings.put(Ending(ours=error))
            threading.Event().wait()

    def _prepare_jax(self) -> None:
        import jax

        from pipeline.frontends.script import capturing
        from pipeline.frontends.script.choosing import Chooser
        from pipeline.private_jax.devices import before_backends_start

        def agree(answer: bool) -> bool:
            with self._modules.shown():
                return self._watch.ranks.broadcast(answer)

        def join(*_: object, **__: object) -> None:
            self._reporting_errors(self._join)

        before_backends_start(join)
        self._initialize = jax.distributed.initialize
        jax.distributed.initialize, jax.distributed.shutdown = join, lambda: None
        capturing.prepare_jax()
        self._chooser = Chooser(self._point.devices, self._script.step, self._script.call, agree)
        capturing.hold_when(self._chooser.has_enough, self._endings)

    def _join(self) -> None:
        """The point's devices and flags win over those that the script has asked for by now."""
        import jax

        from pipeline.worker import startup

        if not self._has_joined:
            self._has_joined, own = True, self._own_variables
            if own["XLA_FLAGS"] not in (flags := os.environ.get("XLA_FLAGS", "")):
                os.environ["XLA_FLAGS"] = f"{flags} {own['XLA_FLAGS']}"
            jax.config.update("jax_platforms", own["JAX_PLATFORMS"])
            startup.join(self._settings, self._point, self._watch.ranks, self._assignment.address, self._initialize)
            _keep_device_count()

    def _captured(self) -> "Task":
        start = time.monotonic()
        with self._modules.hidden():
            self._may_start.set()
            ending = self._endings.get()
        if ending.ours:
            raise ending.ours
        chooser, failure = self._chooser, self._own_failure(ending.raised) if ending.raised else None
        # The other ranks of one that has raised may be anywhere, so with several there is no going on.
        if failure and not (chooser and chooser.has_a_step and self._point.processes == 1):
            raise failure
        if chooser is None:
            raise PointError(NO_PROGRAM)
        return replace(self._task(chooser, ending, time.monotonic() - start), own_failure=failure)

    def _task(self, chooser: "Chooser", ending: Ending, seconds: float) -> "Task":
        import jax

        from pipeline.frontends.script import capturing
        from pipeline.frontends.script.second_run import SecondRun
        from pipeline.frontends.script.tasks import task_for
        from pipeline.runtime.context import Context
        from pipeline.worker import startup

        capturing.take_over()
        step, taken = chooser.chosen(self._source_of)
        jax.config.update("jax_enable_x64", taken.x64)  # the script's thread may have had its own
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
        needed = {id(array) for array in (*taken.call.jaxpr.consts, *taken.call.arguments)}
        for array in ending.held or ():  # the script's own state, which would take the room of ours
            if isinstance(array, jax.Array) and array.nbytes >= _FREED_FROM_BYTES and id(array) not in needed:
                array.delete()
        ranks = self._watch.ranks
        context = Context(startup.site_for_run(self._settings, self._point, ranks), ranks, self._files)
        second_run = SecondRun(self._script, step, self._modules, seconds)
        return task_for(self._point, context, taken, chooser.others, second_run, self._source_of)

    def _source_of(self, function: "Function") -> str | None:
        return ownership.place(function.file, function.line) if function.file and function.line else None

    def _own_failure(self, error: BaseException) -> PointError:
        sys.stdout.flush()
        sys.stderr.flush()
        lines = tail(self._assignment.launch.script_log(self._settings.rank), _LINES_SHOWN)
        output = "\n".join(line for line in lines if not HEADING.match(line))
        if isinstance(error, SystemExit):
            last = f": {output.splitlines()[-1].strip()[:300].rstrip('.')}" if output else ""
            return PointError(
                f"The script exited with status {error.code if isinstance(error.code, int) else 1}{last}.", output
            )
        hint = " It waits for input, which a job cannot give it." if isinstance(error, EOFError) else ""
        return PointError(f"The script {raised(error, None)}{hint}", output)


def _keep_device_count() -> None:
    """A script that sets its own count once the devices are there, as in a second run, would raise."""
    import jax

    update: Callable[[str, object], None] = jax.config.update
    jax.config.update = lambda name, val: None if name == "jax_num_cpu_devices" else update(name, val)  # type: ignore[method-assign]
