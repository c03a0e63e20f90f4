"""Starting Python with JAX already imported, as a fork of one process that a sweep keeps for that.

A fork serves only where a fresh Python would have imported the same: on this machine, under the same variables.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import sendfds
from pathlib import Path

from pipeline.timing_lock import SCRATCH_VARIABLE, scratch

_SOCKET = "warm"
_UNREAD_BY_IMPORTS = ("SUBMITIT_", SCRATCH_VARIABLE)


def jax_variables(platforms: str) -> dict[str, str]:
    # The transfer guard's lines are warnings.
    return {"JAX_PLATFORMS": platforms, "TF_CPP_MIN_LOG_LEVEL": min(os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1"), "1")}


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """Forks outlast it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:  # a path can be too long for one
            address = Path(scratch().name, _SOCKET)
            listener.bind(str(address))
            stack.callback(address.unlink, missing_ok=True)
            listener.listen()
            server = subprocess.Popen(
                [sys.executable, "-u", "-m", "pipeline.worker.warm", str(listener.fileno())],
                env=os.environ | jax_variables("cpu"),
                stdin=subprocess.PIPE,  # it ends when this closes
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                process_group=0,
            )
            stack.enter_context(server)
            stack.callback(server.kill)
        yield


class Fork:
    """As much of a Popen as its users need. It leads a process group, which ends when this process does."""

    returncode: int | None = None

    def __init__(self, link: Connection) -> None:
        self._link = link
        self.pid: int = link.recv()

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            if not self._link.poll(timeout):
                raise subprocess.TimeoutExpired("python", timeout or 0)
            try:
                self.returncode = self._link.recv()
            except (EOFError, OSError):  # the process that watched it was killed
                self.returncode = -signal.SIGKILL
            self._link.close()
        assert self.returncode is not None
        return self.returncode

    def kill(self) -> None:
        if self.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)


def forked(
    folder: str | None, arguments: Sequence[str], env: Mapping[str, str], files: Mapping[int, int], timeout_s: float
) -> Fork | None:
    """`python -m ARGUMENTS`, with our `files` under the numbers that are their keys. None if no fork would serve."""
    if folder is None:
        return None
    with contextlib.suppress(OSError, EOFError), socket.socket(socket.AF_UNIX) as connected:
        connected.connect(str(Path(folder, _SOCKET)))
        link = Connection(os.dup(connected.fileno()))
        if link.poll(timeout_s) and _read_by_imports(link.recv()) == _read_by_imports(env):
            link.send((list(arguments), dict(env), list(files)))
            sendfds(connected, list(files.values()))
            return Fork(link)
    return None


def _read_by_imports(env: Mapping[str, str]) -> dict[str, str]:
    return {"XLA_FLAGS": ""} | {name: value for name, value in env.items() if not name.startswith(_UNREAD_BY_IMPORTS)}
