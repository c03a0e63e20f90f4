"""A batch's job as the sweep folder remembers it, and what an executor must be able to do with one."""

import contextlib
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pipeline.launch.batches import Batch
from pipeline.sweep.files import names_in, read_json, write_json


@dataclass
class Job:
    folder: Path  # jobs/BATCH/NUMBER
    name: str
    id: str | None = None  # None if the submitting process died before it could note one
    ended: str | None = None  # its last state, once its end has been dealt with

    @classmethod
    def latest(cls, batch_folder: Path, sweep_id: str) -> "Job | None":
        number = latest_number(batch_folder)
        if not number:
            return None
        job = cls._numbered(batch_folder, sweep_id, number)
        noted = read_json(job.folder / "job.json") or {}
        job.id, job.ended = noted.get("id"), noted.get("ended")
        return job

    @classmethod
    def next(cls, batch_folder: Path, sweep_id: str) -> "Job":
        """The folder comes before the submission, so that no job can exist that `resume` would not look for."""
        job = cls._numbered(batch_folder, sweep_id, latest_number(batch_folder) + 1)
        job.folder.mkdir(parents=True)
        return job

    @classmethod
    def _numbered(cls, batch_folder: Path, sweep_id: str, number: int) -> "Job":
        return cls(batch_folder / str(number), f"shardsweep-{sweep_id[-8:]}-{batch_folder.name}-{number}")

    def save(self) -> None:
        write_json(self.folder / "job.json", {"name": self.name, "id": self.id, "ended": self.ended})


def latest_number(batch_folder: Path) -> int:
    return max((int(name) for name in names_in(batch_folder) if name.isdigit()), default=0)


@dataclass(frozen=True)
class JobState:
    phase: Literal["waiting", "running", "ended", "hopeless"]  # hopeless: waiting, and never to start
    name: str  # in the executor's words
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name


class RefusedError(Exception):
    """The executor will not take a job. The text is in its own words."""

    def __init__(self, message: str, *, for_now: bool = False) -> None:
        super().__init__(message)
        self.for_now = for_now


class Executor(Protocol):
    max_jobs: int

    def submit(self, batch: Batch, job: Job) -> str:
        """The job's id."""

    def states(self, jobs: Sequence[Job]) -> dict[str, JobState]:
        """By the jobs' names."""

    def cancel(self, job: Job) -> None: ...


@contextlib.contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """submitit passes on this process's environment, and takes no other. None removes a variable."""
    before = {name: os.environ.get(name) for name in changes}
    _apply(changes)
    try:
        yield
    finally:
        _apply(before)


def _apply(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Ctrl-C cannot cut a submission in two. A local job inherits that, and is ended by us, not by the terminal."""
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
