"""A script run up to its step. The main thread runs it; another watches it, and then takes over.

Until the script has imported JAX, nothing here does: a script may set JAX's variables first.
"""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from pipeline.failures import PointError, raised
from pipeline.frontends.script.guarding import Guard, MemoryWatch
from pipeline.frontends.script.running import (
    NO_PROGRAM,
    Ending,
    OurModules,
    after_import,
    first_on_path,
    run_as_main,
    wait_for_ever,
)
from pipeline.results.assignment import Assignment
from pipeline.results.launches import HEADING, tail
from pipeline.worker.watch import Watch

if TYPE_CHECKING:
    from pipeline.frontends.script.choosing import Chooser, Seen, Taken
    from pipeline.private_jax.calls import Call

_LINES_SHOWN = 40
_MEMORY_POLL_S = 0.02
_FREED_FROM_BYTES = 1 << 20
_ABOUT_STAND_INS = (
    "In a plan, large arrays and all that is computed from them are stand-ins, with no values; "
    "turn off what saves or reads them before the step."
)


@dataclass(frozen=True)
class Captured:
    step: "Seen"
    taken: "Taken"
    others: "list[Seen]"
    seconds: float
    own_failure: PointError | None  # after it had called its step
    note: str | None  # what stand-ins may have changed


class ScriptRun:
    def __init__(self, assignment: Assignment, watch: Watch) -> None:
        assert assignment.point.script is not None
        self._assignment, self._point, self._script = assignment, assignment.point, assignment.point.script
        self._settings, self._watch = assignment.settings, watch
        self.modules = OurModules()
        self._may_start = threading.Event()
        self._endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        self._chooser: Chooser | None = None
        self._own_variables = {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "JAX_PLATFORMS")}
        self._has_joined = False
        self._guard = assignment.plan and Guard(self._stop, assignment.plan.limit_bytes)
        self._before_step: list[str] = []  # what the guard had seen by its first call

    def run(self) -> None:
        """In the main thread, once `captured` has been called."""
        self._may_start.wait()
        sys.path[:0] = first_on_path(self._script.parsed)
        after_import("jax", lambda: self._reporting_errors(self._prepare_jax))
        self._endings.put(Ending(raised=run_as_main(self._script.parsed)))

    def captured(self) -> Captured:
        start = time.monotonic()
        with self.modules.hidden():
            ending = self._ending()
        if ending.ours:
            raise ending.ours
        chooser, failure = self._chooser, self._own_failure(ending.raised) if ending.raised else None
        # The other ranks of one that has raised may be anywhere, so with several there is no going on.
        if failure and not (chooser and chooser.has_a_step and self._watch.ranks.size == 1):
            raise failure
        if ending.stopped and not (chooser and chooser.may_have_a_step):
            leader = chooser.leader if chooser and chooser.taken else None
            hint = f" If `{leader.function.name}` is the step, give step={leader.function.name}." if leader else ""
            raise PointError(f"The script was stopped {ending.stopped}. {_ABOUT_STAND_INS}{hint}")
        if chooser is None:
            raise PointError(NO_PROGRAM)
        step, taken = self._take_over(chooser, ending)
        return Captured(step, taken, chooser.others, time.monotonic() - start, failure, self._note(chooser, ending))

    def _ending(self) -> Ending:
        memory = MemoryWatch() if self._guard else None
        self._may_start.set()
        try:
            while memory:
                with contextlib.suppress(queue.Empty):
                    return self._endings.get(timeout=_MEMORY_POLL_S)
                memory.check()
            return self._endings.get()
        finally:
            if self._guard:
                self._guard.take_over()

    def _take_over(self, chooser: "Chooser", ending: Ending) -> "tuple[Seen, Taken]":
        import jax

        from pipeline.frontends.script import capturing

        capturing.take_over()
        step, taken = chooser.chosen()
        jax.config.update("jax_enable_x64", taken.x64)  # the script's thread may have had its own
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
        needed = {id(array) for array in (*taken.call.jaxpr.consts, *taken.call.arguments)}
        held = () if self._guard else ending.held or ()
        for array in held:  # the script's own state, which would take the room of ours
            if isinstance(array, jax.Array) and array.nbytes >= _FREED_FROM_BYTES and id(array) not in needed:
                array.delete()
        return step, taken

    def _note(self, chooser: "Chooser", ending: Ending) -> str | None:
        notes = list(self._before_step)
        if ending.stopped and not chooser.has_a_step:
            notes.append(f"The script was stopped {ending.stopped}, so no later program was seen.")
        if ending.raised and self._guard:
            notes.append(f"After that call, the script {raised(ending.raised, None)}")
        return " ".join(notes) or None

    def _stop(self, where: str) -> NoReturn:
        self._endings.put(Ending(stopped=where))
        wait_for_ever()

    def _reporting_errors(self, work: Callable[[], None]) -> None:
        """For our own work in the script's thread, whose errors are neither the script's nor its to catch."""
        try:
            with self.modules.shown():
                work()
        except Exception as error:
            self._endings.put(Ending(ours=error))
            wait_for_ever()

    def _prepare_jax(self) -> None:
        import jax

        from pipeline.frontends.script import capturing
        from pipeline.frontends.script.choosing import Chooser
        from pipeline.private_jax.devices import before_backends_start

        def agree(answer: bool) -> bool:
            with self.modules.shown():
                return self._watch.ranks.broadcast(answer)

        def join(*_: object, **__: object) -> None:
            self._reporting_errors(self._join)

        before_backends_start(join)
        self._initialize = jax.distributed.initialize
        jax.distributed.initialize, jax.distributed.shutdown = join, lambda: None
        if self._guard and self._assignment.plan:
            from pipeline.private_jax import dry_run
            from pipeline.worker.planning import TargetDevices

            devices = TargetDevices(self._assignment.plan)
            devices.pose()
            dry_run.start(self._guard, for_gpu=devices.target.platform == "gpu")
        capturing.prepare_jax()
        script = self._script
        self._chooser = Chooser(self._point.devices, script.step, script.call, agree, copies=self._guard is None)
        capturing.hold_when(self._has_enough, self._endings)

    def _has_enough(self, call: "Call") -> bool:
        assert self._chooser is not None
        chooser, before = self._chooser, self._chooser.taken
        answer = chooser.has_enough(call)
        if self._guard and chooser.taken and chooser.taken is not before and chooser.taken.number == 1:
            self._before_step = self._guard.notes()
        return answer

    def _join(self) -> None:
        """The point's devices and flags win over those that the script has asked for by now."""
        import jax

        from pipeline.worker import startup

        if self._has_joined:
            return
        self._has_joined, own = True, self._own_variables
        if own["XLA_FLAGS"] not in (flags := os.environ.get("XLA_FLAGS", "")):
            os.environ["XLA_FLAGS"] = f"{flags} {own['XLA_FLAGS']}"
        jax.config.update("jax_platforms", own["JAX_PLATFORMS"])
        if self._guard:
            jax.config.update("jax_platform_name", "")
            startup.configure(cpu_devices=self._point.devices)
            _keep_settings("jax_num_cpu_devices", "jax_platform_name", "jax_enable_compilation_cache")
        else:
            startup.join(self._settings, self._point, self._watch.ranks, self._assignment.address, self._initialize)
            _keep_settings("jax_num_cpu_devices")

    def _own_failure(self, error: BaseException) -> PointError:
        sys.stdout.flush()
        sys.stderr.flush()
        lines = tail(self._assignment.launch.script_log(self._settings.rank), _LINES_SHOWN)
        output = "\n".join(line for line in lines if not HEADING.match(line))
        read = self._guard and self._guard.first_read
        hint = f" It had read a stand-in as 0 at {read}. {_ABOUT_STAND_INS}" if read else ""
        if isinstance(error, SystemExit):
            last = f": {output.splitlines()[-1].strip()[:300].rstrip('.')}" if output else ""
            status = error.code if isinstance(error.code, int) else 1
            return PointError(f"The script exited with status {status}{last}.{hint}", output)
        if isinstance(error, EOFError):
            hint = " It waits for input, which a job cannot give it."
        if isinstance(error, ImportError) and (plan := self._assignment.plan) and plan.target["platform"] == "gpu":
            hint = " In a plan it sees the target's GPUs, and so imports what it needs on those."
        return PointError(f"The script {raised(error, None)}{hint}", output)


def _keep_settings(*names: str) -> None:
    """A script that sets its own count once the devices are there, as in a second run, would raise."""
    import jax

    update: Callable[[str, object], None] = jax.config.update
    jax.config.update = lambda name, val: None if name in names else update(name, val)  # type: ignore[method-assign]
