"""The end of a verb: bring the views of the sweep folder up to date, show them, and choose the exit status."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pipeline.cli import summary
from pipeline.cli.terminal import command, say, shown
from pipeline.report.results import assemble, write_tables
from pipeline.report.tracking import TrackingError, log_sweep
from pipeline.sweep.config import NO_TRACKING
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.records import Results, fits
from pipeline.wording import counted, listed
from pipeline.worker.source import edited_files

BAD_POINT, UNTRACKED, PENDING = 1, 3, 4


@dataclass(frozen=True)
class TrackingChoice:
    """What the command line changes about a sweep's own tracking settings."""

    uri: str | None = None
    experiment: str | None = None


def conclude(folder: SweepFolder, tracking: TrackingChoice | None = None, fail_on: Sequence[str] | None = None) -> int:
    results = assemble(folder)
    show(results, folder)
    say()
    try:
        with FileLock(folder.path / ".views.lock"):
            results = assemble(folder) if any(r["status"] == "pending" for r in results["points"]) else results
            tracked = _publish(results, folder, tracking or TrackingChoice())
        written = True
    except OSError as error:
        say(f"Cannot write {error.filename or folder.path}: {error.strerror or error}.", "bold red")
        say(f"The points' records are safe. Make room, then: {command('collect', folder.path)}")
        tracked = written = False
    except KeyboardInterrupt:
        say(f"\nInterrupted. The points' records are safe. For the rest: {command('collect', folder.path)}")
        return 128 + signal.SIGINT
    if any(record["status"] == "pending" for record in results["points"]):
        say(f"To run the pending points: {command('resume', folder.path)}")
    status = exit_status(results, folder.manifest.config.fail_on if fail_on is None else fail_on)
    summary.show_verdict(results)
    return status or (BAD_POINT if not written else 0 if tracked else UNTRACKED)


def show(results: Results, folder: SweepFolder) -> None:
    summary.show_table(results)
    summary.show_reasons(results, folder.path)
    summary.show_findings(results)
    summary.show_senders(results)
    for record in results["points"]:
        if record["id"] in folder.damaged:
            fate = "it counts as pending" if record["status"] == "pending" else "its copy in results.json is used"
            say(f"points/{record['id']}.json is damaged; {fate}.", "yellow")
    for name, workload in folder.manifest.workloads.items():
        if edited := edited_files(Path(workload.path), folder.source / name):
            say(
                f"{listed(path.name for path in edited)} changed after the sweep began. Every point is of the "
                f"earlier version, which is kept in {shown(folder.source / name)}.",
                "yellow",
            )


def exit_status(results: Results, fail_on: Sequence[str]) -> int:
    records = results["points"]
    refused = [f["code"] for r in records for f in r["findings"] if f["code"] in fail_on and not f["expected"]]
    if refused:
        say(f"fail_on: {counted(len(refused), 'finding')} of {listed(dict.fromkeys(refused))}.", "bold red")
    bad = any(record["status"] in ("wrong", "failed") or fits(record) is False for record in records)
    if refused or bad or all(record["status"] == "skipped" for record in records):
        return BAD_POINT
    return PENDING if any(record["status"] == "pending" for record in records) else 0


def _publish(results: Results, folder: SweepFolder, choice: TrackingChoice) -> bool:
    """Whether MLflow is up to date, or not wanted."""
    write_tables(results, folder.path)
    own = folder.manifest.config.tracking
    uri, problem = choice.uri or own.uri or NO_TRACKING, None
    drawing = [sys.executable, "-P", "-m", "pipeline.report", str(folder.path)]
    with subprocess.Popen(drawing, stderr=subprocess.PIPE, text=True) as report:
        complaints: list[str] = []

        def report_is_ready() -> None:
            if report.returncode is None:
                complaints.extend(report.communicate()[1].splitlines())

        try:
            if uri != NO_TRACKING:
                log_sweep(results, folder.path, uri, choice.experiment or own.experiment, report_is_ready)
        except TrackingError as error:
            problem = str(error)
        report_is_ready()
    if report.returncode:
        raise OSError(None, complaints[-1] if complaints else "drawing it failed", str(folder.path / "report.html"))
    say(f"Results: {shown(folder.path)}/ (report.html, results.json, results.csv)")
    if problem:
        say(f"{problem} The results are safe; to log them later: {command('collect', folder.path)}", "yellow")
    elif uri != NO_TRACKING:
        say(f"MLflow:  {command('ui', folder.path)}")
    return problem is None
