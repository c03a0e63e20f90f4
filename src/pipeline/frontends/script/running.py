"""Running a command's program in this process, as Python itself would. This imports no JAX: the script does."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from pipeline import resources
from pipeline.results.commands import PythonCommand

_PACKAGE = __name__.partition(".")[0]
NO_PROGRAM = "The script ended without calling a `jit`, a `pmap` or a `shard_map` of its own, so it has no step."


def run_as_main(command: PythonCommand) -> BaseException | None:
    """Returns what it raised, which is also printed. An exit with status 0 is no error."""
    before = set(threading.enumerate())
    sys.argv = [command.file or "-m", *command.arguments]
    try:
        if command.module:
            runpy.run_module(command.module, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(command.file or ""), run_name="__main__")  # noqa: PTH100 (links stay)
    except SystemExit as error:
        if error.code not in (None, 0):
            print(*[error.code] * (not isinstance(error.code, int)), file=sys.stderr)
            return error
    except BaseException as error:
        print(own_traceback(error), end="", file=sys.stderr)
        return error
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):  # a pool's idle threads never end
            thread.join()
    return None


def wait_for_ever() -> NoReturn:
    while True:
        with contextlib.suppress(BaseException):  # as from a signal handler of the script's
            threading.Event().wait()


def first_on_path(command: PythonCommand) -> list[str]:
    """What Python puts before its own search path."""
    if getattr(sys.flags, "safe_path", False):
        return []
    return [str(Path.cwd() if command.module else Path(command.file or "").resolve().parent)]


def own_traceback(error: BaseException) -> str:
    """As Python would print it, had it run the script itself."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(resources.PACKAGE), "<frozen runpy>", runpy.__file__)
    report.stack = traceback.StackSummary.from_list([f for f in report.stack if not f.filename.startswith(ours)])
    return "".join(report.format())


class OurModules:
    """The script may have a module of our package's name, so ours are out of `sys.modules` while it runs."""

    def __init__(self) -> None:
        self._aside: dict[str, ModuleType] = {}
        self._are_hidden = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        self._swap(hide=True)
        try:
            yield
        finally:
            self._swap(hide=False)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """For what imports or unpickles something of ours meanwhile."""
        with self._lock:
            were_hidden = self._are_hidden
            self._swap(hide=False)
            try:
                yield
            finally:
                self._swap(hide=were_hidden)

    def _swap(self, *, hide: bool) -> None:
        with self._lock:
            if hide != self._are_hidden:
                present = {
                    name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _PACKAGE
                }
                sys.modules.update(self._aside)
                self._aside, self._are_hidden = present, hide


def after_import(name: str, then: Callable[[], None]) -> None:
    """Once, as soon as that module has been imported."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._then()

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


@dataclass(frozen=True)
class Ending:
    """Why a script no longer runs. With no field set, it came to its end."""

    held: Sequence[object] | None = None  # the arguments of the call at which it is held
    raised: BaseException | None = None
    stopped: str | None = None  # in a plan: where, and before it could do what
    ours: Exception | None = None  # an error in watching it
