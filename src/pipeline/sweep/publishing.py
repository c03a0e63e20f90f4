"""Bringing the views of a sweep folder up to date: its tables, its report and MLflow."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from pipeline import timing_lock
from pipeline.config.sections import NO_TRACKING
from pipeline.results.folder import SweepFolder
from pipeline.results.records import Results
from pipeline.sweep.helper import EXPLAINED_EXIT
from pipeline.sweep.locks import views_lease
from pipeline.sweep.results import assemble, write_tables
from pipeline.tracking.uris import sqlite_path


@dataclass(frozen=True)
class TrackingChoice:
    """What the command line changes about a sweep's own tracking settings."""

    uri: str | None = None
    experiment: str | None = None


@dataclass(frozen=True)
class Published:
    results: Results
    tracked: bool  # whether MLflow was wanted
    tracking_problem: str | None
    report_problem: str | None


class Publisher(contextlib.ExitStack):
    """The report and MLflow have a process each. Most of their time is loading, which can be done ahead."""

    def __init__(self) -> None:
        super().__init__()
        self._helpers: dict[str, _Helper] = {}

    def load_report(self) -> None:
        self._load("report")

    def load_mlflow(self, uri: str) -> None:
        if uri != NO_TRACKING:
            self._load("mlflow", sqlite_path(uri))

    def _load(self, view: str, database: Path | None = None) -> None:
        """Not now, if calls are being timed or something else is loading."""
        if view not in self._helpers and (lock := timing_lock.try_acquire()):
            with lock:
                self._helpers[view] = self.enter_context(_Helper(view, lock, database))

    def _helper(self, view: str) -> "_Helper":
        loaded = self._helpers.pop(view, None)
        return loaded if loaded and loaded.lives else self.enter_context(_Helper(view))

    def publish(self, results: Results, folder: SweepFolder, choice: TrackingChoice) -> Published:
        own = folder.manifest.config.tracking
        uri, problem = choice.uri or own.uri or NO_TRACKING, None
        with views_lease(folder), self:
            report, mlflow = self._helper("report"), self._helper("mlflow") if uri != NO_TRACKING else None
            if any(record["status"] == "pending" for record in results["points"]):  # some may have ended meanwhile
                results = assemble(folder)
            write_tables(results, folder.path)
            report.tell(str(folder.path))
            if mlflow:
                mlflow.tell(str(folder.path), uri, choice.experiment or own.experiment)
            report_problem = report.problem("draws it")
            if mlflow:
                mlflow.tell()  # that the report is there
                problem = mlflow.problem("writes to it")
                if problem and mlflow.status != EXPLAINED_EXIT:
                    problem = f"MLflow could not be used: {problem}."
        return Published(results, uri != NO_TRACKING, problem, report_problem)


class _Helper:
    status: int | None = None

    def __init__(self, view: str, lock: BinaryIO | None = None, database: Path | None = None) -> None:
        passed = [lock.fileno()] if lock else []
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pipeline.sweep.helper", view, *map(str, passed), *filter(None, [database])],
            stdin=subprocess.PIPE,
            stderr=self._output,
            pass_fds=passed,
            env=os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace"},
            bufsize=0,
            process_group=0,  # so that what it starts ends with it
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._output, self._process, contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)

    @property
    def lives(self) -> bool:
        return self._process.poll() is None

    def tell(self, *message: str) -> None:
        """Not on the command line, where others could read a URI's password."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `problem` will say why
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def problem(self, work: str) -> str | None:
        """Waits for its end."""
        self.status = self._process.wait()
        self._output.seek(0)
        said = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        if self.status < 0:
            hint = ", as when memory runs out" if self.status == -signal.SIGKILL else ""
            return f"the process that {work} was killed by {signal.Signals(-self.status).name}{hint}"
        if self.status in (0, EXPLAINED_EXIT):
            return said if self.status else None
        return said[:300].rstrip(".") or f"the process that {work} ended with status {self.status}"
