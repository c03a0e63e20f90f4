"""Seeing a sweep through: following its jobs until nothing is left to wait for, or detaching from them."""

import contextlib
import dataclasses
import itertools
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator

from filelock import FileLock, Timeout

from pipeline.cli import finish
from pipeline.cli.progress import ProgressDisplay, job_line
from pipeline.cli.terminal import command, say, shown
from pipeline.launch.batches import batches_to_run
from pipeline.launch.sbatch import sbatch_options
from pipeline.launch.supervisor import NothingLaunchedError, Supervisor
from pipeline.sweep.folder import SweepFolder
from pipeline.wording import counted

_LOCAL_POLL_S, _SLURM_POLL_S = 0.05, 0.5
_CANCEL_PATIENCE_S = 60


def begin(folder: SweepFolder, notes: list[str]) -> int:
    manifest = folder.manifest
    config, supervisor = manifest.config, Supervisor(folder, say)
    points, batches = counted(len(manifest.points), "point"), counted(len(supervisor.progress), "batch")
    if manifest.planning:
        say(f"Planning {points} for {config.target.name}, in {shown(folder.path)}", "bold")
    else:
        devices = "GPUs" if manifest.platform == "gpu" else "virtual CPU devices"
        under = " under SLURM" if supervisor.on_slurm else ""
        say(f"Running {points} in {batches} on {devices}{under}, in {shown(folder.path)}", "bold")
    for note in notes + [
        f"{w.name} has no IN_SPECS: {w.default_specs}." for w in manifest.workloads.values() if w.default_specs
    ]:
        say(note)
    if manifest.planning and config.cluster.kind == "slurm":
        _show_jobs_of_a_run(folder)
    try:
        return detach(folder, supervisor) if config.detach else follow(folder, supervisor)
    except NothingLaunchedError:
        folder.discard()
        raise


def follow(
    folder: SweepFolder, supervisor: Supervisor, *, reopen: bool = False, tracking: finish.TrackingChoice | None = None
) -> int:
    try:
        with ProgressDisplay(folder, supervisor) as display, _when_free(folder, supervisor, display):
            supervisor.reload()
            try:
                if reopen:
                    supervisor.reopen()
                while True:
                    supervisor.step(submit=True)
                    display.update()
                    if not supervisor.busy:
                        break
                    _pause(supervisor)
            except BaseException:
                if not supervisor.on_slurm:
                    stop(supervisor)
                raise
    except KeyboardInterrupt:
        return _interrupted(folder, supervisor)
    except BrokenPipeError:
        raise
    except OSError as error:
        problem = f"{error.filename or folder.path}: {error.strerror or error}"
        say(f"Cannot write {problem}. Finished points are kept.", "bold red")
        _say_what_is_left(folder, supervisor)
    return finish.conclude(folder, tracking)


def detach(
    folder: SweepFolder, supervisor: Supervisor, *, reopen: bool = False, tracking: finish.TrackingChoice | None = None
) -> int:
    try:
        if is_driven(folder):
            say("Another process is already driving this sweep.")
        elif not supervisor.on_slurm:
            _leave_a_driver(folder, tracking or finish.TrackingChoice())
        else:
            _submit_once(folder, supervisor, reopen=reopen)
            if not supervisor.live:
                return finish.conclude(folder, tracking)
            for progress in supervisor.progress:
                say(job_line(progress), indent=2)
            if waiting := supervisor.unsubmitted:
                say(
                    f"The queue has no place for {counted(len(waiting), 'batch')} yet (cluster.max_jobs, or the "
                    "site's limit). Only `resume` submits the rest.",
                    "yellow",
                )
            say("Nothing watches the jobs now: what a time limit cuts off waits for `resume`, and so does MLflow.")
    except KeyboardInterrupt:
        return _interrupted(folder, supervisor)
    say("Detached. From any shell:", "bold")
    for verb in ("status", "resume", "cancel"):
        say(command(verb, folder.path), indent=2)
    return 0


def stop(supervisor: Supervisor, *, settle: bool = True) -> None:
    """Cancel every job, and wait until they are gone. Those that will not go stay in `supervisor.live`."""
    deadline = time.monotonic() + _CANCEL_PATIENCE_S
    supervisor.look()
    supervisor.cancel()
    while any(p.state and p.state.name != "UNKNOWN" for p in supervisor.live) and time.monotonic() < deadline:
        _pause(supervisor)
        supervisor.look()
        supervisor.cancel()
    if settle:
        with contextlib.suppress(OSError):  # a full disk may be why we stop
            supervisor.step(submit=False)


def is_driven(folder: SweepFolder) -> bool:
    with lock_if_free(folder, timeout_s=0.5) as free:  # `status` holds it for a moment too
        return not free


def supervision_lock(folder: SweepFolder) -> FileLock:
    """Held by the one process that may submit the sweep's jobs. It is freed when that process dies."""
    return FileLock(folder.path / ".supervise.lock")


@contextlib.contextmanager
def lock_if_free(folder: SweepFolder, timeout_s: float = 0) -> Iterator[bool]:
    lock = supervision_lock(folder)
    with contextlib.suppress(Timeout):
        lock.acquire(timeout=timeout_s)
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextlib.contextmanager
def _when_free(folder: SweepFolder, supervisor: Supervisor, display: ProgressDisplay) -> Iterator[None]:
    """Takes the lock, and watches for as long as another process has it."""
    for attempt in itertools.count():
        with lock_if_free(folder, timeout_s=1) as free:
            if free:
                yield
                return
        if attempt == 0:
            say("Another process is driving this sweep; following it.")
        supervisor.reload()
        supervisor.look()
        display.update()


def _submit_once(folder: SweepFolder, supervisor: Supervisor, *, reopen: bool) -> None:
    with supervision_lock(folder):
        supervisor.reload()
        if reopen:
            supervisor.reopen()
        # A request that can never start shows within a few polls, and its job is then cancelled.
        for _ in range(4):
            supervisor.step(submit=True)
            _pause(supervisor)
        supervisor.step(submit=True)


def _leave_a_driver(folder: SweepFolder, tracking: finish.TrackingChoice) -> None:
    """Local batches run one after another, so something has to stay and start them."""
    choices = [f"tracking.{name}={value}" for name, value in dataclasses.asdict(tracking).items() if value]
    with (folder.path / "detached.log").open("a") as log:
        driver = subprocess.Popen(
            [sys.executable, "-m", "pipeline", "resume", str(folder.path), *choices],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while driver.poll() is None and not is_driven(folder):  # or a `cancel` typed at once could come before it
        time.sleep(0.1)
    say(f"Process {driver.pid} drives the sweep, and writes to {shown(folder.path / 'detached.log')}.")


def _pause(supervisor: Supervisor) -> None:
    time.sleep(_SLURM_POLL_S if supervisor.on_slurm else _LOCAL_POLL_S)


def _interrupted(folder: SweepFolder, supervisor: Supervisor) -> int:
    say("\nInterrupted. Finished points are kept.", "bold")
    _say_what_is_left(folder, supervisor)
    return finish.PENDING


def _say_what_is_left(folder: SweepFolder, supervisor: Supervisor) -> None:
    if not supervisor.live and not is_driven(folder):
        say(f"Nothing is still running, so there is nothing to cancel. To go on: {command('resume', folder.path)}")
        return
    say("Still running, queued or waiting to be submitted:")
    for progress in supervisor.live + supervisor.unsubmitted:
        say(job_line(progress), indent=2)
    say(f"To cancel:    {command('cancel', folder.path)}")
    say(f"To re-attach: {command('resume', folder.path)}")


def _show_jobs_of_a_run(folder: SweepFolder) -> None:
    batches = batches_to_run(folder.manifest.points)
    say(f"A run would submit {counted(len(batches), 'job')} to SLURM; a plan submits none.")
    for batch in batches:
        options = sbatch_options(batch, folder.manifest.config.cluster)
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        say(f"{batch.name} ({counted(len(batch.points), 'point')}): sbatch {shlex.join(flags)}", indent=2)
