"""A batch's job as the sweep folder remembers it, and what an executor must be able to do with one."""

import contextlib
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypedDict

from pipeline.launch.batches import Batch
from pipeline.results.files import names_in, write_json
from pipeline.results.folder import Manifest
from pipeline.results.validation import read_as


class _Noted(TypedDict, total=False):
    id: str | None
    ended: str | None
    parked: bool


@dataclass
class Job:
    folder: Path  # jobs/BATCH/NUMBER
    name: str
    id: str | None = None  # None if the submitting process died before it could note one
    ended: str | None = None  # its last state, once its end has been dealt with
    parked: bool = False  # its unfinished points were left for `resume`

    @classmethod
    def latest(cls, batch_folder: Path, sweep_id: str) -> "Job | None":
        number = latest_number(batch_folder)
        if not number:
            return None
        job = cls._numbered(batch_folder, sweep_id, number)
        noted = read_as(job.folder / "job.json", _Noted) or _Noted()
        job.id, job.ended, job.parked = noted.get("id"), noted.get("ended"), noted.get("parked", False)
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
        noted = {"name": self.name, "id": self.id, "ended": self.ended, "parked": self.parked}
        write_json(self.folder / "job.json", noted)


def latest_number(batch_folder: Path) -> int:
    return max((int(name) for name in names_in(batch_folder) if name.isdigit()), default=0)


@dataclass(frozen=True)
class JobState:
    phase: Literal["waiting", "running", "ended", "hopeless"]  # hopeless: waiting, and never to start
    name: str  # in the executor's words
    reason: str | None = None
    killed_rank: int | None = None  # the rank whose sudden death, shepherd and all, ended the job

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


def submitted_environment(manifest: Manifest) -> dict[str, str | None]:
    """The variables that shape a measurement, as at submission: those of a later shell must not join in."""
    return {name: None for name in os.environ if name.startswith(("XLA_", "JAX_", "NCCL_"))} | manifest.environment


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
    """Ctrl-C and SIGTERM wait for the end of a submission.

    What we start meanwhile never sees Ctrl-C: a local job is ended by us, not by the terminal.
    """
    arrived: list[int] = []
    handlers = {n: signal.signal(n, lambda n, _: arrived.append(n)) for n in (signal.SIGINT, signal.SIGTERM)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # unlike a handler, children inherit it
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])
