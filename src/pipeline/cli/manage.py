"""The verbs that work on sweep folders: status, resume, cancel, collect, compare and ui."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.cli import drive, finish
from pipeline.cli.arguments import CommandLine
from pipeline.cli.compare import compare_results
from pipeline.cli.progress import doing, job_line
from pipeline.cli.terminal import command, console, say
from pipeline.cli.ui import serve
from pipeline.config import schema
from pipeline.config.quantities import parse_count
from pipeline.config.sections import NO_TRACKING, finding_codes, tracking_uri
from pipeline.config.yaml_files import load_mapping
from pipeline.errors import UsageError
from pipeline.invocation import program
from pipeline.launch.supervisor import Supervisor
from pipeline.resources import CONF
from pipeline.results.folder import SweepFolder, read_results
from pipeline.results.records import Results
from pipeline.sweep import driving
from pipeline.sweep.amending import amended
from pipeline.sweep.locks import is_driven
from pipeline.sweep.publishing import TrackingChoice
from pipeline.sweep.results import assemble
from pipeline.tracking import absolute_uri
from pipeline.wording import counted

_TRACKING_KEYS = ("tracking.uri", "tracking.experiment")


def verb_status(arguments: CommandLine) -> int:
    _options(arguments, ())
    folder = _one_folder(arguments)
    supervisor = _caught_up(folder)
    for progress in supervisor.progress:
        say(job_line(progress) + doing(progress))
    results = assemble(folder)
    finish.show(results, folder)
    say()
    _say_what_comes_next(folder, supervisor, results)
    return finish.exit_status(results, folder.manifest.config.fail_on)


def verb_resume(arguments: CommandLine) -> int:
    changes = [override for override in arguments.overrides if override.lstrip("+~").lower().startswith("cluster.")]
    arguments.overrides = [override for override in arguments.overrides if override not in changes]
    options = _options(arguments, ("detach", *_TRACKING_KEYS))
    folder, tracking = _tightened(arguments), _tracking(options)
    detach = schema.read_value("detach", options.get("detach", False), schema.flag)
    if changes and (cluster := amended(folder, changes)) != folder.manifest.config.cluster:
        driving.change_cluster(folder, cluster, say)
    supervisor = Supervisor(folder, say)
    folder.cancelled.unlink(missing_ok=True)
    if detach:
        return drive.detach(folder, supervisor, reopen=True, tracking=tracking)
    return drive.follow(folder, supervisor, reopen=True, tracking=tracking)


def verb_cancel(arguments: CommandLine) -> int:
    tracking = _tracking(_options(arguments, _TRACKING_KEYS))
    folder = _tightened(arguments)
    supervisor = Supervisor(folder, say)
    were_live = driving.cancel(folder, supervisor)
    gone = [progress for progress in were_live if progress.state is None]
    for heading, chosen in (("Ended:", gone), ("SLURM has not confirmed the end of:", supervisor.live)):
        if chosen:
            say(heading, "bold")
        for progress in chosen:
            say(job_line(progress), indent=2)
    if not were_live:
        say("No job was running or queued.", "bold")
    return finish.conclude(folder, tracking)


def verb_collect(arguments: CommandLine) -> int:
    options = _options(arguments, ("fail_on", *_TRACKING_KEYS))
    folder, tracking = _tightened(arguments), _tracking(options)
    fail_on = schema.read_value("fail_on", options["fail_on"], finding_codes) if "fail_on" in options else None
    _caught_up(folder)
    return finish.conclude(folder, tracking, fail_on)


def verb_compare(arguments: CommandLine) -> int:
    options = _options(arguments, ("fail_on",))
    fail_on = schema.read_value("fail_on", options.get("fail_on", []), finding_codes)
    if len(arguments.folders) != 2:
        raise UsageError("compare needs two sweep folders, the old one and then the new one.")
    old, new = map(_results_at, arguments.folders)
    return compare_results(old, new, fail_on, console)


def verb_ui(arguments: CommandLine) -> int:
    options = _options(arguments, ("port", *_TRACKING_KEYS))
    port = schema.read_value("port", options.get("port"), schema.optional(parse_count))
    choice, sweep_id = _tracking(options), None
    own = load_mapping(CONF / "config.yaml")["tracking"]
    if arguments.folders:
        sweep = _one_folder(arguments).manifest.sweep
        own, sweep_id = sweep["config"]["tracking"], sweep["id"]
    uri = choice.uri or own["uri"] or absolute_uri(None, Path.cwd())
    if uri == NO_TRACKING:
        raise UsageError(
            "this sweep ran with tracking.uri=none; `collect` it with a tracking.uri, and give `ui` the same."
        )
    return serve(uri, choice.experiment or own["experiment"], sweep_id, port, console)


def _options(arguments: CommandLine, known: Sequence[str]) -> dict[str, str]:
    options = {}
    for override in arguments.overrides:
        key, _, value = override.lstrip("+").partition("=")
        if not known:
            raise UsageError(f"{arguments.verb} takes a sweep folder and nothing else, not '{override}'.")
        schema.refuse_unknown_keys([key.lower()], known, where=f" for {arguments.verb}")
        options[key.lower()] = value.strip("'\"")
    return options


def _tracking(options: dict[str, str]) -> TrackingChoice:
    given = options.get("tracking.uri", os.environ.pop(driving.URI_VARIABLE, None))
    uri = schema.read_value("tracking.uri", given, schema.optional(tracking_uri))
    uri = uri if uri in (None, NO_TRACKING) else absolute_uri(uri, Path.cwd())
    return TrackingChoice(uri, options.get("tracking.experiment"))


def _one_folder(arguments: CommandLine) -> SweepFolder:
    if len(arguments.folders) != 1:
        raise UsageError(f"{arguments.verb} needs one sweep folder, as in `{program()} {arguments.verb} outputs/NAME`.")
    return SweepFolder(arguments.folders[0])


def _tightened(arguments: CommandLine) -> SweepFolder:
    folder = _one_folder(arguments)
    try:
        folder.tighten()
    except OSError as error:
        say(f"Cannot hide the secrets in {error.filename or folder.path}: {error.strerror or error}.", "yellow")
    return folder


def _caught_up(folder: SweepFolder) -> Supervisor:
    supervisor = Supervisor(folder, say)
    try:
        driving.catch_up(folder, supervisor)
    except UsageError as error:  # a copy on a machine without SLURM
        say(f"Its jobs cannot be followed from here: {error}", "yellow")
    except OSError as error:  # a full disk, a colleague's folder
        say(f"Cannot write {error.filename or folder.path}: {error.strerror or error}.", "yellow")
    return supervisor


def _say_what_comes_next(folder: SweepFolder, supervisor: Supervisor, results: Results) -> None:
    pending = {record["id"] for record in results["points"] if record["status"] == "pending"}
    orphans = pending - {point.id for progress in supervisor.live for point in progress.batch.points}
    driven = False
    with contextlib.suppress(OSError):  # a folder that we may only read
        driven = bool(pending) and is_driven(folder)
    if not pending:
        say(f"To bring the report and MLflow up to date: {command('collect', folder.path)}")
    elif driven:
        say(f"Another process is driving this sweep. To follow it: {command('resume', folder.path)}")
    elif orphans:
        say(f"No job is running or queued for {counted(len(orphans), 'pending point')}.", "yellow")
        say(f"To run what is left: {command('resume', folder.path)}")
    else:
        say(f"To follow its jobs, and log the results when they end: {command('resume', folder.path)}")


def _results_at(path: Path) -> Results:
    """A results.json is enough, so that a repository can keep one as its baseline."""
    try:
        stored = read_results(path if path.is_file() else path / "results.json")
    except UsageError:
        if not (path / "sweep.json").exists():
            raise
        stored = None  # the folder is the truth
    if path.is_file() and stored is None:
        raise UsageError(f"{path} is not a sweep's results.json.")
    outdated = stored is not None and any(record["status"] == "pending" for record in stored["points"])
    return assemble(SweepFolder(path)) if stored is None or (outdated and (path / "sweep.json").exists()) else stored
