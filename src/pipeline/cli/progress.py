"""Progress while jobs run: a live block on a terminal, and one line for each change in a pipe or a log."""

from collections.abc import Sequence
from types import TracebackType

from rich.live import Live
from rich.text import Text

from pipeline.cli.terminal import console, say
from pipeline.launch.supervisor import Progress, Supervisor
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.launches import Launch
from pipeline.wording import counted, printable

_MOST_LINES = 20


class ProgressDisplay:
    def __init__(self, folder: SweepFolder, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._points = {point.id: point for point in folder.manifest.points}
        # Redrawn only on a change: a spinner would take CPU time from the calls being timed.
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        self._shown: list[str] = []

    def __enter__(self) -> "ProgressDisplay":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._live:
            self._live.stop()

    def update(self) -> None:
        if self._live is None:
            lines = job_lines(self._supervisor, [progress for progress in self._supervisor.progress if progress.job])
            for line in lines:
                if line not in self._shown:
                    say(line, "dim", indent=2)
        else:
            live = self._supervisor.live[:_MOST_LINES]
            done = len(self._points) - sum(progress.left for progress in self._supervisor.progress)
            filled = 30 * done // len(self._points)
            lines = [f"{'█' * filled}{'░' * (30 - filled)} {done} of {counted(len(self._points), 'point')}"]
            lines += [
                f"  {line}{self._activity(p)}" for p, line in zip(live, job_lines(self._supervisor, live), strict=True)
            ]
            if lines != self._shown:
                self._live.update(Text(printable("\n".join(lines)), no_wrap=True, overflow="ellipsis"), refresh=True)
        self._shown = lines

    def _activity(self, progress: Progress) -> str:
        launch = Launch.last_in(progress.job.folder) if progress.job else None
        activity = launch.activity() if launch else None
        if activity is None or progress.state is None or progress.state.phase != "running":
            return ""
        point = self._points[activity["point"]]
        strategy = "" if activity["stage"] == "timing" else f" {point.strategy}"  # they take turns too fast to show
        return f", {activity['stage']} {point.workload}{strategy} at size {point.size:,}"


def job_lines(supervisor: Supervisor, chosen: Sequence[Progress] | None = None) -> list[str]:
    lines = []
    for progress in supervisor.progress if chosen is None else chosen:
        job, total = progress.job, len(progress.batch.points)
        state = progress.state or (job and job.ended) or "ENDED"
        where = f"job {job.id or job.name} {state}" if job else "not submitted"
        lines.append(f"{progress.batch.name}: {where}, {total - progress.left} of {counted(total, 'point')} done")
    return lines
