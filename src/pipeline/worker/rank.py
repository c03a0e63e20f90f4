"""The life of a rank's process, whatever it runs: how it starts, and how it ends."""

import contextlib
import errno
import faulthandler
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from pipeline.failures import PointError, describe_error
from pipeline.results.assignment import RankSettings
from pipeline.results.launches import START, STORAGE_EXIT
from pipeline.worker.linked_group import RankLostError
from pipeline.worker.watch import Watch, leave

# So that a rank that waits for another can say which, before its own watchdog ends it.
_WATCHDOG_MARGIN_S = 10


def live(lifeline: int, work: Callable[[], None]) -> NoReturn:
    faulthandler.enable()
    threading.Thread(target=_end_with_shepherd, args=(lifeline,), daemon=True).start()
    try:
        work()
    except Exception as error:
        try:
            traceback.print_exc()
        finally:  # the log may be on the disk that is full
            os._exit(STORAGE_EXIT if isinstance(error, OSError) else 1)
    leave(0)


@contextlib.contextmanager
def starting(watch: Watch, settings: RankSettings) -> Iterator[None]:
    """What goes wrong here is no point's fault."""
    watch.limit(settings.startup_timeout_s + _WATCHDOG_MARGIN_S)
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        traceback.print_exc()
        cause = PointError(f"{error}.") if isinstance(error, TimeoutError | ConnectionError) else error
        failure = describe_error(cause, START, settings.rank, several=True)
        watch.abandon(failure, secondary=isinstance(error, RankLostError))


@contextlib.contextmanager
def running(watch: Watch) -> Iterator[None]:
    try:
        yield
        watch.ranks.barrier()
    except RankLostError as error:
        watch.abandon_waiting(error)


def _end_with_shepherd(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns when the other end closes, however the shepherd died
    os.killpg(os.getpid(), signal.SIGKILL)
