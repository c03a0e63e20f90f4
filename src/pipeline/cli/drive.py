"""Seeing a sweep through: following its jobs until nothing is left to wait for, or detaching from them."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

from filelock import FileLock, Timeout

from pipeline.cli import finish
from pipeline.cli.progress import ProgressDisplay, job_lines
from pipeline.cli.terminal import command, say, shown
from pipeline.launch.batches import batches_to_run
from pipeline.launch.slurm import job_parameters
from pipeline.launch.supervisor import NothingLaunchedError, Supervisor
from pipeline.sweep.folder import SweepFolder
from pipeline.wording import counted

_LOCAL_POLL_S, _SLURM_POLL_S = 0.1, 0.5


def begin(folder: SweepFolder, notes: list[str]) -> int:
    manifest = folder.manifest
    config, supervisor = manifest.config, Supervisor(folder, say)
    points, batches = counted(len(manifest.points), "point"), counted(len(supervisor.progress), "batch")
    if manifest.planning:
        say(f"Planning {points} for {config.target.name}, in {shown(folder.path)}", "bold")
    else:
        devices = "GPUs" if manifest.platform == "gpu" else "virtual CPU devices"
        say(
            f"Running {points} in {batches} on {devices}{' under SLURM' * supervisor.on_slurm}, in {shown(folder.path)}",
            "bold",
        )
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
        with ProgressDisplay(folder, supervisor) as display, _when_free(folder, supervisor, display) as waited:
            supervisor.reload()
            if reopen and not waited:  # else another process has just tried all that
                supervisor.reopen()
            try:
                while True:
                    supervisor.step(submit=True)
                    display.update()
                    if not supervisor.live and not supervisor.unsubmitted:
                        break
                    time.sleep(_SLURM_POLL_S if supervisor.on_slurm else _LOCAL_POLL_S)
            except (KeyboardInterrupt, OSError):
                if not supervisor.on_slurm:
                    stop(supervisor)
                raise
    except KeyboardInterrupt:
        say("\nInterrupted. Finished points are kept.", "bold")
        _say_what_is_left(folder, supervisor)
        return finish.PENDING
    except OSError as error:
        say(
            f"Cannot write {error.filename or folder.path}: {error.strerror or error}. Finished points are kept.", "red"
        )
        _say_what_is_left(folder, supervisor)
    return finish.conclude(folder, tracking)


def detach(folder: SweepFolder, supervisor: Supervisor, *, reopen: bool = False) -> int:
    with lock_if_free(folder) as free:
        if free and reopen:
            supervisor.reopen()
        if free and supervisor.on_slurm:
            supervisor.step(submit=True)
            time.sleep(_SLURM_POLL_S)
            supervisor.step(submit=True)  # a request that can never start shows by now
    if supervisor.on_slurm:
        supervisor.look()
        if supervisor.unsubmitted:
            say(
                f"{counted(len(supervisor.unsubmitted), 'batch')} must wait for a free place among cluster.max_jobs; `resume` submits them."
            )
        if not supervisor.live:
            return finish.conclude(folder)
        for line in job_lines(supervisor):
            say(line, indent=2)
    else:  # local batches run one after another, so something has to stay and start them
        with (folder.path / "detached.log").open("a") as log:
            subprocess.Popen(
                [sys.executable, "-m", __name__, str(folder.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    say("Detached. From any shell:", "bold")
    for verb in ("status", "resume", "cancel"):
        say(command(verb, folder.path), indent=2)
    return 0


def stop(supervisor: Supervisor) -> None:
    """Cancel every job, and wait until they are gone."""
    supervisor.look()
    while supervisor.live and not all(p.state and p.state.name == "UNKNOWN" for p in supervisor.live):
        supervisor.cancel()
        time.sleep(_SLURM_POLL_S if supervisor.on_slurm else _LOCAL_POLL_S)
        supervisor.look()
    supervisor.cancel()
    with contextlib.suppress(OSError):  # a full disk may be why we stop
        supervisor.step(submit=False)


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
def _when_free(folder: SweepFolder, supervisor: Supervisor, display: ProgressDisplay) -> Iterator[bool]:
    """Yields whether it had to wait, watching meanwhile."""
    waited = False
    while True:
        with lock_if_free(folder, timeout_s=1) as free:
            if free:
                yield waited
                return
        if not waited:
            say("Another process is driving this sweep; following it.")
        waited = True
        supervisor.reload()
        supervisor.look()
        display.update()


def _say_what_is_left(folder: SweepFolder, supervisor: Supervisor) -> None:
    if supervisor.live:
        say("Still running or queued:")
        for line in job_lines(supervisor, supervisor.live):
            say(line, indent=2)
        say(f"To cancel:    {command('cancel', folder.path)}")
        say(f"To re-attach: {command('resume', folder.path)}")
    else:
        say(f"Nothing is still running, so there is nothing to cancel. To go on: {command('resume', folder.path)}")


def _show_jobs_of_a_run(folder: SweepFolder) -> None:
    cluster = folder.manifest.config.cluster
    batches = batches_to_run(folder.manifest.points)
    say(f"A run would submit {counted(len(batches), 'job')} to SLURM; a plan submits none.")
    for batch in batches:
        parameters = job_parameters(batch, cluster)
        options = parameters.pop("additional_parameters")
        options = {
            k: v for k, v in parameters.items() if v and k not in ("setup", "srun_args", "stderr_to_stdout")
        } | options
        flags = [f"--{k.replace('_', '-')}{'' if v is True else f'={v}'}" for k, v in options.items() if k != "signal"]
        say(f"{batch.name} ({counted(len(batch.points), 'point')}): sbatch {' '.join(flags)}", indent=2)


if __name__ == "__main__":  # the process that a local `detach=true` leaves behind
    from pathlib import Path

    _folder = SweepFolder(Path(sys.argv[1]))
    sys.exit(follow(_folder, Supervisor(_folder, say)))
