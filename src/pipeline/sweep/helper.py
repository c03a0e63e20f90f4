"""python -m pipeline.sweep.helper report|mlflow [LOCK [DATABASE]]: a process that makes one view of a sweep.

It loads its libraries, releases the timing lock whose descriptor it was given, and waits for its task on standard
input. Its standard output is the user's.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pipeline import timing_lock
from pipeline.provenance import cpu_count
from pipeline.results.files import read_json

EXPLAINED_EXIT = 3  # the last line of output is a whole sentence
_MOST_DRAWING = 4  # processes

_messages: queue.SimpleQueue[list[str]] = queue.SimpleQueue()


def _listen() -> None:
    for line in os.fdopen(os.dup(0)):  # not sys.stdin, whose lock a forked process would wait for
        _messages.put(json.loads(line))
    os.killpg(os.getpid(), signal.SIGKILL)  # the submitting process is gone, and with it the lock on the views


def _ready_to_draw() -> Callable[[Path], None]:
    from pipeline.report.drawing import load_fonts_and_backend
    from pipeline.report.page import write_report

    load_fonts_and_backend()

    def draw(folder: Path) -> None:
        try:
            with ProcessPoolExecutor(min(cpu_count(), _MOST_DRAWING), multiprocessing.get_context("fork")) as pool:
                write_report(read_json(folder / "results.json"), folder, pool.map)
        except OSError as error:
            _leave(1, f"{error.filename}: {error.strerror}")

    return draw


def _ready_to_log(database: Path | None) -> Callable[..., None]:
    from pipeline.tracking import TrackingError, log_sweep, preload

    preload(database)

    def log(folder: Path, uri: str, experiment: str) -> None:
        try:
            log_sweep(read_json(folder / "results.json"), folder, uri, experiment, _messages.get)
        except TrackingError as error:
            _leave(EXPLAINED_EXIT, " ".join(str(error).splitlines()))

    return log


def _leave(status: int, last_words: str = "") -> None:
    print(f"\n{last_words}", file=sys.stderr, flush=True)
    os._exit(status)  # tearing down these libraries takes longer than their work


if __name__ == "__main__":
    threading.Thread(target=_listen, daemon=True).start()
    gc.disable()
    with contextlib.ExitStack() as loading:
        if sys.argv[2:]:
            loading.enter_context(timing_lock.giving_way(loading.enter_context(os.fdopen(int(sys.argv[2]), "ab"))))
        database = Path(sys.argv[3]) if sys.argv[3:] else None
        work = _ready_to_draw() if sys.argv[1] == "report" else _ready_to_log(database)
    gc.freeze()
    gc.enable()
    folder, *rest = _messages.get()
    work(Path(folder), *rest)
    _leave(0)
