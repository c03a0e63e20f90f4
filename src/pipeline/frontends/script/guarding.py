"""What a script may not do in a plan: pass off a stand-in as data, or fill the machine's memory."""

import contextlib
import fcntl
import os
import stat
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from pipeline import host_memory
from pipeline.failures import PointError, is_users
from pipeline.frontends.script.backups import Backups
from pipeline.ownership import is_installed_model, is_outside_jax, place
from pipeline.wording import format_bytes

if TYPE_CHECKING:
    import jax

_EVENTS = ("open", "os.mkdir", "os.remove", "shutil.rmtree")
_WRITING = os.O_WRONLY | os.O_RDWR
_GROWTH_BYTES = 64 << 20  # after which it is worth learning what is free
_COUNTS_TO_FILL = 16  # how often the stand-ins are counted while they fill a device


class Guard:
    """A script may read a scalar that comes from stand-ins, to test or print it. It may write no file after that."""

    def __init__(self, stop: Callable[[str], NoReturn], limit_bytes: int | None) -> None:
        """Before the script starts. `stop` is given what the script was about to do, and holds its thread."""
        self._stop, self._our_files = stop, set(_files_being_written())
        self._scripts_threads: set[threading.Thread] | None = None
        self._has_stand_ins, self._backups = False, Backups()
        self.first_read: str | None = None  # the line
        self._limit_bytes, self._uncounted_bytes = limit_bytes, 0
        self.overflow: str | None = None  # where its stand-ins first exceeded a device
        sys.addaudithook(self._audit)

    def is_script(self) -> bool:
        return self._scripts_threads is None or threading.current_thread() in self._scripts_threads

    def take_over(self) -> None:
        """This thread, and those that start from now on, are ours."""
        self._scripts_threads = set(threading.enumerate()) - {threading.current_thread()}
        self._backups.put_back()

    def before_reading(self, array: "jax.Array") -> None:
        if not self.is_script():
            raise ValueError("a stand-in has no values")
        if array.size > 1:
            self._stop(f"at {_line()}, before it could copy the stand-in for {array.aval.str_short()} to the host")
        for identity, name in _files_being_written().items():
            if identity not in self._our_files:
                self._stop(f"at {_line()}, before it could read a stand-in while it has {name} open for writing")
        self.first_read = self.first_read or _line()

    def after_making(self, shard_bytes: int, held_bytes: Callable[[], int]) -> None:
        self._has_stand_ins = True
        self._uncounted_bytes += shard_bytes
        if self._limit_bytes and not self.overflow and self._uncounted_bytes * _COUNTS_TO_FILL > self._limit_bytes:
            self._uncounted_bytes = 0
            if (held := held_bytes()) > self._limit_bytes:
                self.overflow = (
                    f"{format_bytes(held)} at {_line()} on a device that has {format_bytes(self._limit_bytes)}"
                )

    def notes(self) -> list[str]:
        """About what came before a step."""
        notes = []
        if self.overflow:
            notes.append(
                f"Its set-up does not fit: it holds {self.overflow}. Unless those arrays are meant for the host, "
                "make them sharded, in a `jit` with out_shardings."
            )
        if line := self.first_read:
            notes.append(f"Before it, the script read stand-ins as 0, first at {line}; real values may lead elsewhere.")
        return notes

    def _audit(self, event: str, arguments: tuple[object, ...]) -> None:
        if event not in _EVENTS or not self.is_script():
            return
        path, *_, last = arguments  # an opening's flags, or else the folder in which the path starts
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.fsdecode(path)
        if event == "os.mkdir":
            self._backups.before_making_folder(Path(name).absolute())
            return
        if not self._has_stand_ins or name.startswith("/dev/") or ".pyc" in name:
            return
        if event != "open":
            if last in (None, -1):
                self._backups.set_aside(Path(name).absolute())
        elif isinstance(last, int) and last & _WRITING:
            if self.first_read:
                self._stop(f"at {_line()}, before it could write {name}, having read a stand-in at {self.first_read}")
            if last & os.O_TRUNC:
                self._backups.set_aside(Path(name).resolve())


class MemoryWatch:
    def __init__(self) -> None:
        self._checked_bytes = 0

    def check(self) -> None:
        """Raises PointError once the script holds more than is left. It may be in the midst of filling an array."""
        if (held := _resident_bytes()) < self._checked_bytes + _GROWTH_BYTES:
            return
        self._checked_bytes = held
        if held > (free := host_memory.available_bytes()):
            raise PointError(
                f"The script was stopped at {_line(_main_frame())}, holding {format_bytes(held)} of this machine's "
                f"memory with {format_bytes(free)} left. Only JAX's arrays take none in a plan: make large ones with "
                "jax.numpy or jax.random, not with NumPy."
            )


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:  # not Linux: the shepherd still ends it, without the line
        return 0


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def _line(innermost: FrameType | None = None) -> str:
    """A thread that saves for the script has no frame of the user's, but the main thread is waiting for it."""
    frames = (*traceback.walk_stack(innermost or sys._getframe()), *traceback.walk_stack(_main_frame()))
    stack = [(frame.f_code.co_filename, line) for frame, line in frames]
    lines = (frame for counts in (is_users, is_installed_model, is_outside_jax) for frame in stack if counts(frame[0]))
    return next((place(*frame) for frame in lines), "an unknown line")


def _files_being_written() -> dict[tuple[int, int], str]:
    found = {}
    for entry in Path("/dev/fd").iterdir():
        with contextlib.suppress(OSError):  # it was that of this listing
            status, flags = os.fstat(int(entry.name)), fcntl.fcntl(int(entry.name), fcntl.F_GETFL)
            if stat.S_ISREG(status.st_mode) and status.st_nlink and flags & _WRITING:
                found[status.st_dev, status.st_ino] = os.path.realpath(entry)
    return {identity: name for identity, name in found.items() if not name.startswith("/dev/")}  # shared memory
