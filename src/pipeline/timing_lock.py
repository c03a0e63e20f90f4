"""One lock for this machine, which timed calls hold. What a sweep needs later is loaded between them."""

import contextlib
import fcntl
import functools
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

SCRATCH_VARIABLE = "SHARDSWEEP_SCRATCH"  # tells a local job where `scratch` is
_POLL_S = 0.005
_TURN_S = 0.1
_PATIENCE_S = 20  # a process that was suspended keeps the lock, but disturbs nothing


@functools.cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """The submitting process's, until it ends."""
    return tempfile.TemporaryDirectory(prefix="shardsweep-", ignore_cleanup_errors=True)


def try_acquire() -> BinaryIO | None:
    """None unless the lock is free. Then no call is timed until the file is closed, wherever it was passed on."""
    file = _opened(scratch().name)
    if file is None or _locked(file):
        return file
    file.close()
    return None


@contextlib.contextmanager
def giving_way(held: BinaryIO) -> Iterator[None]:
    """Pauses the main thread for timed calls, so that they never wait for a long import to end."""

    def pause(*_: object) -> None:
        give_way(held)
        signal.setitimer(signal.ITIMER_REAL, _TURN_S)

    signal.signal(signal.SIGALRM, pause)
    signal.setitimer(signal.ITIMER_REAL, _TURN_S)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def give_way(held: BinaryIO) -> None:
    """To calls that wait to be timed. Returns with the lock, once they are done."""
    fcntl.flock(held, fcntl.LOCK_UN)
    time.sleep(3 * _POLL_S)
    fcntl.flock(held, fcntl.LOCK_EX)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """In a job, around timed calls."""
    with _opened(os.environ.get(SCRATCH_VARIABLE)) or contextlib.nullcontext() as file:
        deadline = time.monotonic() + _PATIENCE_S
        while file and _locked(file) is False:
            if time.monotonic() > deadline:
                del os.environ[SCRATCH_VARIABLE]
                break
            time.sleep(_POLL_S)
        try:
            yield
        finally:
            if file:
                _locked(file, fcntl.LOCK_UN)  # closing is not enough, if a call has forked


def _opened(folder: str | None) -> BinaryIO | None:
    try:
        return Path(folder, "quiet").open("ab") if folder else None
    except OSError:  # a long sweep can outlast its temporary files
        return None


def _locked(file: BinaryIO, kind: int = fcntl.LOCK_EX) -> bool | None:
    """None on a file system without locks, where nothing loads ahead."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
