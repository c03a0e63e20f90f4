"""Progress while jobs run: a live block on a terminal, and in a pipe or a log one line for each new state of a job."""

from types import TracebackType

from rich.live import Live
from rich.text import Text

from pipeline.cli.terminal import console, say
from pipeline.launch.supervisor import Progress, Supervisor
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.launches import Launch
from pipeline.wording import counted, printable

_MOST_LINES = 20
_PASSING = ("SUBMITTED", "COMPLETING")  # states that the next poll replaces


class ProgressDisplay:
    def __init__(self, folder: SweepFolder, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._points = {point.id: point for point in folder.manifest.points}
        # Redrawn only on a change: a spinner would take CPU time from the calls being timed.
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        self._shown: list[str] = []
        self._told = {p.job.name: _state(p) for p in supervisor.progress if p.job and p.job.ended}

    def __enter__(self) -> "ProgressDisplay":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def update(self) -> None:
        if self._live is None:
            self._tell_changes()
        elif (lines := self._block()) != self._shown:
            self._live.update(Text(printable("\n".join(lines)), no_wrap=True, overflow="ellipsis"), refresh=True)
            self._shown = lines

    def _tell_changes(self) -> None:
        for progress in self._supervisor.progress:
            state = _state(progress)
            withdrawn = progress.state is not None and progress.state.phase == "hopeless"  # and already told of
            if progress.job and not withdrawn and state not in (*_PASSING, self._told.get(progress.job.name)):
                self._told[progress.job.name] = state
                say(job_line(progress), "dim", indent=2)

    def _block(self) -> list[str]:
        everything = self._supervisor.progress
        total = sum(len(progress.batch.points) for progress in everything)
        done = total - sum(progress.left for progress in everything)
        filled = 30 * done // total
        lines = [f"{'█' * filled}{'░' * (30 - filled)} {done:,} of {counted(total, 'point')}"]
        live = sorted(self._supervisor.live, key=lambda progress: _state(progress) != "RUNNING")
        room = max(1, min(_MOST_LINES, console.height - 4))
        lines += [f"  {job_line(progress)}{self._activity(progress)}" for progress in live[:room]]
        if live[room:]:
            lines.append(f"  and {counted(len(live[room:]), 'more job')}")
        if later := self._supervisor.unsubmitted:
            lines.append(f"  {counted(len(later), 'batch')} still to be submitted")
        return lines

    def _activity(self, progress: Progress) -> str:
        launch = Launch.newest_in(progress.job.folder) if progress.job else None
        activity = launch.activity() if launch else None
        if activity is None or _state(progress) != "RUNNING" or not progress.left:
            return ""
        point = self._points[activity["point"]]
        strategy = "" if activity["stage"] == "timing" else f" {point.strategy}"  # they take turns too fast to show
        return f", {activity['stage']} {point.workload}{strategy} at size {point.size:,}"


def job_line(progress: Progress) -> str:
    job, total = progress.job, len(progress.batch.points)
    where = "not submitted" if job is None else " ".join(filter(None, ["job", job.id, _state(progress)]))
    failed = f" ({progress.failed:,} failed)" if progress.failed else ""
    return f"{progress.batch.name}: {where}, {total - progress.left:,} of {counted(total, 'point')} done{failed}"


def _state(progress: Progress) -> str:
    return str(progress.state or (progress.job and progress.job.ended) or progress.ending or "UNKNOWN")
