"""Keeping a sweep's jobs going: submitting, following, and deciding what the end of a job means for its points."""

import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.launch import blame, endings
from pipeline.launch.batches import Batch, batches_of
from pipeline.launch.jobs import Executor, Job, JobState, RefusedError, signals_held
from pipeline.launch.local import LocalExecutor
from pipeline.launch.slurm import SlurmExecutor
from pipeline.results.axes import Role
from pipeline.results.files import keep_private
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import IMPORT, START, Launch, log_path
from pipeline.results.records import FailureInfo

_START_MARGIN_S = 5  # so that a rank that waits for rank 0 can say so first
_MOST_DOUBLINGS = 5  # of the pause after a full queue has refused a job
_EPILOGUE_S = 30  # a job can stay COMPLETING for as long as one of its nodes does not answer


class NothingLaunchedError(UsageError):
    """The cluster refused a sweep's first job."""


@dataclass
class Progress:
    batch: Batch
    job: Job | None
    state: JobState | None = None  # of a job that has not ended
    ending: str | None = None  # of a job whose end has been seen, though perhaps not dealt with
    since: float = 0.0  # when this process first saw that state
    left: int = 0
    failed: int = 0
    parked: bool = False  # its points wait for `resume`


class Supervisor:
    """Only the process that holds the sweep's lock may call anything but `look` and `cancel`."""

    def __init__(self, folder: SweepFolder, say: Callable[[str], None]) -> None:
        self._folder, self._manifest, self._say = folder, folder.manifest, say
        self.on_slurm = self._manifest.config.cluster.kind == "slurm" and not self._manifest.planning
        self._made_executor: Executor | None = None
        self.progress = [Progress(batch, None) for batch in batches_of(self._manifest)]
        if self.on_slurm:
            self.progress.reverse()  # the largest job waits longest, and is the likeliest to be refused
        self._retries: Counter[str] = Counter()
        self._watched: set[str] = set()  # jobs that this process has seen alive
        self._has_failed: dict[str, bool] = {}  # by point, so that each record is read once
        self._counted = False
        self._refusals, self._submit_at = 0, 0.0
        self.reload()

    @property
    def live(self) -> list[Progress]:
        return [progress for progress in self.progress if progress.state is not None]

    @property
    def waiting(self) -> list[Progress]:
        return [p for p in self.progress if p.state is not None and p.state.phase != "running"]

    @property
    def unsubmitted(self) -> list[Progress]:
        return [p for p in self.progress if p.state is None and p.left and not p.parked]

    @property
    def busy(self) -> bool:
        """Whether there is anything to wait for."""
        return bool(self.unsubmitted) or any(
            p.left or str(p.state) != "COMPLETING" or time.monotonic() - p.since < _EPILOGUE_S for p in self.live
        )

    def reload(self) -> None:
        for progress in self.progress:
            progress.job = Job.latest(self._folder.jobs / progress.batch.name, self._manifest.sweep["id"])
            # If we watched while another process gave this job up, so do we.
            progress.parked |= bool(progress.job and progress.job.parked and progress.job.name in self._watched)

    def take_new_points(self) -> None:
        """`size=max` and `devices=min` add them between jobs."""
        if not any(point.sought for point in self._manifest.points):
            return
        self._folder.read_again()
        if len(self._folder.manifest.points) != len(self._manifest.points):
            self._manifest, self._counted, self._made_executor = self._folder.manifest, False, None
            parked = {progress.batch.name for progress in self.progress if progress.parked}
            self.progress = [Progress(each, None, parked=each.name in parked) for each in batches_of(self._manifest)]
            self.reload()

    def look(self) -> list[tuple[Progress, JobState]]:
        """Bring `progress` up to date, and return the jobs that have ended."""
        open_jobs = [progress.job for progress in self.progress if progress.job and not progress.job.ended]
        states = self._executor.states(open_jobs) if open_jobs else {}
        self._count_points()  # after the states, so that an ended job's last records are there
        ended = []
        for progress in self.progress:
            state = states.get(progress.job.name) if progress.job else None
            if state != progress.state:
                progress.since = time.monotonic()
            progress.state = None if state is None or state.phase == "ended" else state
            if state is not None and state.phase == "ended":
                progress.ending = state.name
                ended.append((progress, state))
            elif progress.job and state is not None and state.name not in ("COMPLETING", "UNKNOWN"):
                self._watched.add(progress.job.name)
        return ended

    def step(self, *, submit: bool) -> None:
        for progress, state in self.look():
            self._settle(progress, state, will_submit=submit)
            self._submit_at = 0.0  # a place in the queue has come free
        for progress in self.live:
            self._end_if_futile(progress)
        if self._folder.cancelled.exists():
            self.cancel()
        elif submit and time.monotonic() >= self._submit_at:
            for progress in self.unsubmitted:
                # On this machine, a job that is completing has no worker left.
                taken = sum(self.on_slurm or str(other.state) != "COMPLETING" for other in self.live)
                if taken >= self._executor.max_jobs or not self._submit(progress):
                    break

    def cancel(self, *, only_waiting: bool = False) -> None:
        for progress in self.waiting if only_waiting else self.progress:
            progress.parked = True
            if progress.state is not None and progress.job is not None and progress.state.name != "COMPLETING":
                self._executor.cancel(progress.job)

    def reopen(self) -> None:
        """For `resume`: mend damaged records, and try again the points that a broken environment failed."""
        recorded = self._folder.recorded_ids()
        retried = () if self._watched else (START, IMPORT)  # not if we saw another process try just that
        for record in self._folder.records():
            if record["id"] not in recorded:
                continue
            if record["status"] == "pending" or (record["failure"] and record["failure"]["stage"] in retried):
                self._folder.forget_record(record["id"])
            elif record["id"] in self._folder.damaged:
                self._folder.write_record(record)

    @property
    def _executor(self) -> Executor:
        """Made on first use, so that a finished sweep opens on a machine without SLURM."""
        if self._made_executor is None:
            self._made_executor = (SlurmExecutor if self.on_slurm else LocalExecutor)(self._folder)
        return self._made_executor

    def _count_points(self) -> None:
        done = self._folder.recorded_ids()
        if self._counted and done == self._has_failed.keys():
            return
        for point_id in done - self._has_failed.keys():
            record = self._folder.read_record(point_id)
            self._has_failed[point_id] = record is not None and record["status"] == "failed"
        self._has_failed, self._counted = {point_id: self._has_failed[point_id] for point_id in done}, True
        for progress in self.progress:
            progress.left = sum(point.id not in done for point in progress.batch.points)
            progress.failed = sum(self._has_failed.get(point.id, False) for point in progress.batch.points)

    def _submit(self, progress: Progress) -> bool:
        first, earlier = not any(other.job for other in self.progress), progress.job
        with signals_held():
            job = progress.job = Job.next(self._folder.jobs / progress.batch.name, self._manifest.sweep["id"])
            try:
                job.id = self._executor.submit(progress.batch, job)
            except RefusedError as error:
                if error.for_now:  # the limit counts the user's other jobs too
                    if not self._refusals:
                        self._say(f"SLURM takes no more jobs for now, so the rest wait their turn: {error}.")
                    pause_s = self._manifest.config.cluster.poll_s * 2 ** min(self._refusals, _MOST_DOUBLINGS)
                    self._refusals, self._submit_at = self._refusals + 1, time.monotonic() + pause_s
                    shutil.rmtree(job.folder)
                    progress.job = earlier
                    return False
                job.ended = "REFUSED"
                job.save()
                if first:
                    raise NothingLaunchedError(
                        f"SLURM refused the job for {_sized(progress.batch)}: {error}."
                    ) from None
                self._fail(progress, f"SLURM refused its job: {error}.")
                return True
            finally:
                keep_private(job.folder)
            progress.state, progress.since = JobState("waiting", "SUBMITTED"), time.monotonic()
            self._watched.add(job.name)
            try:
                job.save()
            except OSError:
                self._executor.cancel(job)  # nothing could follow it
                raise
        return True

    def _end_if_futile(self, progress: Progress) -> None:
        job, state = progress.job, progress.state
        assert job is not None
        assert state is not None
        limit_s = self._manifest.config.cluster.startup_timeout_s
        if job.id is None:  # its submission was cut short, perhaps before submitit had stored its task
            self._executor.cancel(job)
        elif state.phase == "hopeless":
            self._executor.cancel(job)
            self._fail(progress, f"SLURM can never start its job, which would stay {state}.")
        elif (
            state.name == "RUNNING"
            and time.monotonic() - progress.since > limit_s + _START_MARGIN_S
            and Launch.newest_in(job.folder) is None
        ):
            self._executor.cancel(job)
            failure = blame.failure(self._folder, START, 0, log_path(job.folder, job.id, 0))
            self._fail(progress, f"No rank of its job started within cluster.startup_timeout_s={limit_s:g}.", failure)

    def _settle(self, progress: Progress, state: JobState, *, will_submit: bool) -> None:
        job = progress.job
        assert job is not None
        news = None
        if progress.left and job.id is not None and not progress.parked and not self._folder.cancelled.exists():
            ending = endings.explain(self._folder, progress.batch, job, state)
            if isinstance(ending, endings.Stopped):
                news = self._after_stop(progress, job, ending, will_submit=will_submit)
            elif ending.point is None:
                self._fail(progress, ending.reason, ending.failure)
            else:
                record = ending.point.record("failed", self._manifest.platform, ending.reason, ending.failure)
                self._folder.write_record(record)
                self._count_points()
        job.ended = state.name
        job.save()
        keep_private(job.folder)
        if news:  # only now: a full disk would have made it untrue
            self._say(news)

    def _after_stop(self, progress: Progress, job: Job, ending: endings.Stopped, *, will_submit: bool) -> str:
        """Decide whether the batch gets another job, and return a sentence on that."""
        used, allowed = self._retries[progress.batch.name], self._manifest.config.cluster.max_retries
        if not will_submit:
            fate = "Its unfinished points are pending."
        elif job.name not in self._watched:  # this is the `resume` that came after it
            fate = "Its unfinished points get a new job."
        elif ending.kind == "interrupted" and used < allowed:
            self._retries[progress.batch.name] += 1
            fate = f"Its unfinished points get a new job (retry {used + 1} of {allowed})."
        else:
            progress.parked = job.parked = True
            used_up = f", since cluster.max_retries={allowed} is used up" if ending.kind == "interrupted" else ""
            fate = f"Its unfinished points stay pending{used_up}."
        log = f" Log: {_shown(ending.log)}" if ending.log and ending.log.exists() else ""
        return f"Job {job.id} ({progress.batch.name}) {ending.what}. {fate}{log}"

    def _fail(self, progress: Progress, reason: str, failure: FailureInfo | None = None) -> None:
        if not progress.left:
            return
        self._say(f"The batch for {_sized(progress.batch)} failed. {self._manifest.secrets.scrubbed(reason)}")
        failure = failure or FailureInfo(stage=START, rank=None, log=None, traceback=None)
        done = self._folder.recorded_ids()
        for point in progress.batch.points:
            if point.id not in done:
                self._folder.write_record(point.record("failed", self._manifest.platform, reason, failure))
        self._count_points()


def _sized(batch: Batch) -> str:
    axes = batch.points[0].flat(Role.BATCH) | {"devices": batch.devices, "processes": batch.processes}
    return " ".join(f"{name}={value}" for name, value in axes.items() if value is not None)


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
