"""The end of a verb: bring the views of the sweep folder up to date, show them, and choose the exit status."""

import errno
import signal
from collections.abc import Sequence
from pathlib import Path

from pipeline.analysis.guards import collective_in_words, refused_collectives, refused_findings
from pipeline.analysis.phrases import point_name
from pipeline.analysis.seeking import stepping_stones
from pipeline.analysis.selection import grouped
from pipeline.cli import summary
from pipeline.cli.terminal import command, say, shown
from pipeline.frontends.workload.source import edited_files
from pipeline.results.folder import SweepFolder
from pipeline.results.records import Results, fits
from pipeline.sweep.publishing import Publisher, TrackingChoice
from pipeline.sweep.results import assemble
from pipeline.sweep.seeking import next_points
from pipeline.wording import counted, listed

BAD_POINT, UNTRACKED, PENDING = 1, 3, 4


def conclude(
    folder: SweepFolder,
    tracking: TrackingChoice | None = None,
    fail_on: Sequence[str] | None = None,
    publisher: Publisher | None = None,
) -> int:
    results = assemble(folder)
    summary.show_verdict(results)
    show(results, folder)
    say()
    try:
        published = (publisher or Publisher()).publish(results, folder, tracking or TrackingChoice())
        results, tracked, written = published.results, published.tracking_problem is None, not published.report_problem
        say(f"Results: {shown(folder.path)}/ ({'report.html, ' * written}results.json, results.csv)")
        if not written:
            again = command("collect", folder.path)
            say(f"report.html was not written: {published.report_problem}. To try again: {again}", "bold red")
        if problem := published.tracking_problem:
            say(f"{problem} The results are safe; to log them later: {command('collect', folder.path)}", "yellow")
        elif published.tracked:
            say(f"MLflow:  {command('ui', folder.path)}")
    except OSError as error:
        say(f"Cannot write {error.filename or folder.path}: {error.strerror or error}.", "bold red")
        fix = "Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Fix that"
        say(f"The points' records are safe. {fix}, then: {command('collect', folder.path)}")
        tracked = written = False
    except KeyboardInterrupt:
        say(f"\nInterrupted. The points' records are safe. For the rest: {command('collect', folder.path)}")
        return 128 + signal.SIGINT
    unfinished = bool(next_points(folder))
    if unfinished or any(record["status"] == "pending" for record in results["points"]):
        say(f"To run the pending points: {command('resume', folder.path)}")
    status = exit_status(results, folder.manifest.config.fail_on if fail_on is None else fail_on)
    return status or (PENDING if unfinished else BAD_POINT if not written else 0 if tracked else UNTRACKED)


def show(results: Results, folder: SweepFolder) -> None:
    summary.show_points(results, folder.path)
    for record in results["points"]:
        if record["id"] in folder.damaged:
            fate = "it counts as pending" if record["status"] == "pending" else "its copy in results.json is used"
            say(f"points/{record['id']}.json is damaged; {fate}. ({folder.damaged[record['id']]})", "yellow")
    for name, workload in folder.manifest.workloads.items():
        if edited := edited_files(Path(workload.path), folder.source / name):
            points = "Points that started later ran the new one; the" if workload.is_script else "Every point is of the"
            say(
                f"{listed(path.name for path in edited)} changed after the sweep began. {points} earlier version"
                f"{'' if workload.is_script else ', which'} is kept in {shown(folder.source / name)}.",
                "yellow",
            )


def exit_status(results: Results, fail_on: Sequence[str]) -> int:
    records = results["points"]
    findings = [finding["code"] for record in records for finding in refused_findings(record, fail_on)]
    if findings:
        say(f"fail_on: {counted(len(findings), 'finding')} of {listed(dict.fromkeys(findings))}.", "bold red")
    collectives = [(record, each) for record in records for each in refused_collectives(record, fail_on)]
    for (record, collective), *_ in grouped(collectives, lambda pair: (pair[1]["kind"], pair[1]["source"])).values():
        say(f"fail_on: {collective_in_words(collective)} ({point_name(record)}).", "bold red")
    refused = findings or collectives
    searched = any(record["layout"] for record in records)  # then the workload's own layout need not fit
    judged = [record for record in records if not searched or record["strategy"].startswith("found_")]
    passed = stepping_stones(records)
    judged = [record for record in judged if record["id"] not in passed]
    bad = any(record["status"] in ("wrong", "failed") or fits(record) is False for record in judged)
    if refused or bad or all(record["status"] == "skipped" for record in records):
        return BAD_POINT
    return PENDING if any(record["status"] == "pending" for record in records) else 0
