"""Keeping a sweep's jobs going: submitting, following, and deciding what the end of a job means for its points."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.errors import UsageError
from pipeline.launch import blame
from pipeline.launch.batches import Batch, batches_of
from pipeline.launch.jobs import Executor, Job, JobState, RefusedError, signals_held
from pipeline.launch.local import LocalExecutor
from pipeline.launch.slurm import SlurmExecutor
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.launches import START, Launch, log_path, tail
from pipeline.sweep.points import Point
from pipeline.sweep.records import Failure

_INTERRUPTED = ("TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")


class NothingLaunchedError(UsageError):
    """The cluster refused a sweep's first job."""


@dataclass
class Progress:
    batch: Batch
    job: Job | None
    state: JobState | None = None  # of a job that has not ended
    left: int = 0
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
        self.reload()

    @property
    def live(self) -> list[Progress]:
        return [progress for progress in self.progress if progress.state is not None]

    @property
    def unsubmitted(self) -> list[Progress]:
        return [p for p in self.progress if p.state is None and p.left and not p.parked]

    def reload(self) -> None:
        for progress in self.progress:
            progress.job = Job.latest(self._folder.jobs / progress.batch.name, self._manifest.sweep["id"])

    def look(self) -> list[tuple[Progress, JobState]]:
        """Bring `progress` up to date, and return the jobs that have ended."""
        open_jobs = [progress.job for progress in self.progress if progress.job and not progress.job.ended]
        states = self._executor.states(open_jobs) if open_jobs else {}
        done = self._folder.recorded_ids()  # after the states, so that an ended job's last records are there
        ended = []
        for progress in self.progress:
            state = states.get(progress.job.name) if progress.job else None
            progress.left = sum(point.id not in done for point in progress.batch.points)
            progress.state = None if state is None or state.phase == "ended" else state
            if state is not None and state.phase == "ended":
                ended.append((progress, state))
        return ended

    def step(self, *, submit: bool) -> None:
        for progress, state in self.look():
            self._settle(progress, state)
        for progress in self.live:
            assert progress.job is not None
            assert progress.state is not None
            self._watched.add(progress.job.name)
            if progress.state.phase == "hopeless" and progress.left:
                self._executor.cancel(progress.job)
                self._fail(progress, f"SLURM can never start job {progress.job.id}: {progress.state}.", None)
            elif progress.job.id is None:  # its submission was cut short, perhaps before submitit had stored its task
                self._executor.cancel(progress.job)
        if self._folder.cancelled.exists():
            self.cancel()
        elif submit:
            for progress in self.unsubmitted:
                if len(self.live) >= self._executor.max_jobs or not self._submit(progress):
                    break

    def cancel(self) -> None:
        for progress in self.progress:
            progress.parked = True
            if progress.state is not None and progress.job is not None and progress.state.name != "COMPLETING":
                self._executor.cancel(progress.job)

    def reopen(self) -> None:
        """For `resume`: mend damaged records, and try again the points whose job could not start."""
        recorded = self._folder.recorded_ids()
        for record in self._folder.records():
            if record["id"] not in recorded:
                continue
            if record["status"] == "pending" or (record["failure"] and record["failure"]["stage"] == START):
                self._folder.forget_record(record["id"])
            elif record["id"] in self._folder.damaged:
                self._folder.write_record(record)

    @property
    def _executor(self) -> Executor:
        """Made on first use, so that a finished sweep opens on a machine without SLURM."""
        if self._made_executor is None:
            self._made_executor = (SlurmExecutor if self.on_slurm else LocalExecutor)(self._folder)
        return self._made_executor

    def _submit(self, progress: Progress) -> bool:
        first = not any(other.job for other in self.progress)
        with signals_held():
            job = progress.job = Job.next(self._folder.jobs / progress.batch.name, self._manifest.sweep["id"])
            try:
                job.id = self._executor.submit(progress.batch, job)
            except RefusedError as error:
                job.ended = "REFUSED"
                job.save()
                if error.for_now and self.live:
                    self._executor.max_jobs = len(self.live)  # the site allows no more at once
                    return False
                if first:
                    raise NothingLaunchedError(
                        f"SLURM refused the job for {_sized(progress.batch)}: {error}."
                    ) from None
                self._fail(progress, f"SLURM refused its job: {error}.", None)
                return True
            progress.state = JobState("waiting", "SUBMITTED")
            self._watched.add(job.name)
            try:
                job.save()
            except OSError:
                self._executor.cancel(job)  # nothing could follow it
                raise
        return True

    def _settle(self, progress: Progress, state: JobState) -> None:
        job = progress.job
        assert job is not None
        if progress.left and job.id is not None and not progress.parked:
            self._after_early_end(progress, job, state)
        job.ended = state.name
        job.save()

    def _after_early_end(self, progress: Progress, job: Job, state: JobState) -> None:
        launch = Launch.last_in(job.folder)
        outcome = launch.outcome() if launch else None
        log = log_path(job.folder, job.id or "", 0)
        if state.name in ("CANCELLED", "DEADLINE") or self._folder.cancelled.exists():
            if job.name in self._watched:  # else this is the `resume` that came after it
                self._park(progress, f"Job {job.id} was cancelled")
        elif state.name in _INTERRUPTED:
            self._retry(progress, f"Job {job.id} ended in {state.name} (log: {log})")
        elif outcome and outcome["kind"] == "cannot_start":
            self._fail(progress, f"Its job could not start. {outcome['reason']}", outcome["failure"])
        elif outcome and outcome["kind"] == "storage":
            if job.name in self._watched:
                self._park(
                    progress, f"{outcome['reason']} Is the disk full, or the quota used up? Job {job.id} stopped"
                )
        elif state.name == "OUT_OF_MEMORY" and launch and (active := blame.active_point(self._folder, launch)):
            point, stage = active
            reason = f"SLURM ended job {job.id} as OUT_OF_MEMORY while {stage}; raise cluster.memory."
            self._write_failed(point, reason, blame.failure(self._folder, stage, None, log))
            progress.left -= 1
        elif launch is not None and (outcome or launch.activity() or not launch.path.name.endswith("-0000")):
            cause = f": {outcome['reason'].rstrip('.')}" if outcome else ""
            lost_log = self._folder.path / str(outcome["failure"]["log"]) if outcome else log
            self._retry(progress, f"Job {job.id} ended early in {state.name}{cause} (log: {lost_log})")
        elif Launch.is_over(job.folder):
            self._park(progress, f"Job {job.id} was requeued more than cluster.max_retries times")
        else:
            rank, words = _last_complaint(job, progress.batch.processes)
            failure = blame.failure(self._folder, START, rank, log_path(job.folder, job.id or "", rank))
            self._fail(progress, f"Its job ended in {state.name} before rank {rank} could start: {words}", failure)

    def _retry(self, progress: Progress, what: str) -> None:
        self._retries[progress.batch.name] += 1
        used, allowed = self._retries[progress.batch.name], self._manifest.config.cluster.max_retries
        if used > allowed:
            self._park(progress, f"{what}, and cluster.max_retries={allowed} is used up")
        else:
            self._say(f"{what}; its unfinished points need a new job (retry {used} of {allowed}).")

    def _park(self, progress: Progress, what: str) -> None:
        progress.parked = True
        self._say(f"{what}; its unfinished points stay pending.")

    def _fail(self, progress: Progress, reason: str, failure: Failure | None) -> None:
        self._say(f"The batch for {_sized(progress.batch)} failed. {reason}")
        failure = failure or Failure(stage=START, rank=None, log=None, traceback=None)
        done = self._folder.recorded_ids()
        for point in progress.batch.points:
            if point.id not in done:
                self._write_failed(point, reason, failure)
        progress.left = 0

    def _write_failed(self, point: Point, reason: str, failure: Failure) -> None:
        self._folder.write_record(point.record("failed", self._manifest.platform, reason, failure))


def _sized(batch: Batch) -> str:
    return f"devices={batch.devices} processes={batch.processes}"


def _last_complaint(job: Job, ranks: int) -> tuple[int, str]:
    """The first rank whose log ends in words that are not submitit's or srun's, and those words."""
    logs = [tail(log_path(job.folder, job.id or "", rank), 20) for rank in range(ranks)]
    for rank, lines in enumerate(logs):
        if own := [line for line in lines if not line.startswith(("submitit ", "srun: ", "slurmstepd", "rank "))]:
            return rank, own[-1].strip()[:300].rstrip(".") + "."
    if logs[0]:
        return 0, logs[0][-1].strip()[:300].rstrip(".") + "."
    return 0, "it wrote no log; is the sweep folder on a file system that the nodes share?"
