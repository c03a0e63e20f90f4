"""What is said while a sweep's jobs are followed, and on detaching from them."""

import shlex

from pipeline.cli import finish
from pipeline.cli.progress import ProgressDisplay, job_line
from pipeline.cli.terminal import command, say, shown
from pipeline.launch.batches import batches_to_run
from pipeline.launch.sbatch import sbatch_options
from pipeline.launch.supervisor import NothingLaunchedError, Supervisor
from pipeline.results.folder import SweepFolder
from pipeline.sweep import driving
from pipeline.sweep.locks import is_driven
from pipeline.sweep.publishing import Publisher, TrackingChoice
from pipeline.wording import counted


def begin(folder: SweepFolder, notes: list[str], publisher: Publisher) -> int:
    manifest = folder.manifest
    config, supervisor = manifest.config, Supervisor(folder, say)
    points, batches = counted(len(manifest.points), "point"), counted(len(supervisor.progress), "batch")
    if manifest.planning:
        say(f"Planning {points} for {config.target.name}, in {shown(folder.path)}", "bold")
    else:
        devices = "GPUs" if manifest.platform == "gpu" else "virtual CPU devices"
        under = " under SLURM" if supervisor.on_slurm else ""
        say(f"Running {points} in {batches} on {devices}{under}, in {shown(folder.path)}", "bold")
    if any(point.script for point in manifest.points):
        say(about_scripts(planning=manifest.planning))
    for note in notes + [
        f"{w.name} has no IN_SPECS: {w.default_specs}." for w in manifest.workloads.values() if w.default_specs
    ]:
        say(note)
    if manifest.planning and config.cluster.kind == "slurm" and not any(point.sought for point in manifest.points):
        _show_jobs_of_a_run(folder)
    try:
        return detach(folder, supervisor) if config.detach else follow(folder, supervisor, publisher=publisher)
    except NothingLaunchedError:
        folder.discard()
        raise


def follow(
    folder: SweepFolder,
    supervisor: Supervisor,
    *,
    reopen: bool = False,
    tracking: TrackingChoice | None = None,
    publisher: Publisher | None = None,
) -> int:
    def show() -> None:
        display.update()
        if publisher and not supervisor.on_slurm and not supervisor.unsubmitted:
            publisher.load_report()

    try:
        with ProgressDisplay(supervisor) as display:
            driving.follow(folder, supervisor, say, show, reopen=reopen)
    except KeyboardInterrupt:
        return _interrupted(folder, supervisor)
    except BrokenPipeError:
        raise
    except OSError as error:
        problem = f"{error.filename or folder.path}: {error.strerror or error}"
        say(f"Cannot write {problem}. Finished points are kept.", "bold red")
        _say_what_is_left(folder, supervisor)
    return finish.conclude(folder, tracking, publisher=publisher)


def detach(
    folder: SweepFolder, supervisor: Supervisor, *, reopen: bool = False, tracking: TrackingChoice | None = None
) -> int:
    try:
        if is_driven(folder):
            say("Another process is already driving this sweep.")
        elif not supervisor.on_slurm:
            driver = driving.leave_a_driver(folder, tracking or TrackingChoice())
            say(f"Process {driver} drives the sweep, and writes to {shown(folder.path / driving.DETACHED_LOG)}.")
        else:
            driving.submit_once(folder, supervisor, reopen=reopen)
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


def about_scripts(*, planning: bool) -> str:
    start = "Your script really runs, up to its step, for each point: what it writes or sends until then, it does."
    if planning:
        return f"{start} Its large arrays are stand-ins, which take no memory and hold no values."
    return f"{start} If its step holds a shard_map, it then runs again, for one device."
