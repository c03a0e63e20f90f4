"""Progress while jobs run: a live block on a terminal; in a log, a line for each new state and each long stage."""

import contextlib
import time
from types import TracebackType

from rich.live import Live
from rich.text import Text

from pipeline.cli.terminal import console, say
from pipeline.launch.supervisor import Progress, Supervisor
from pipeline.results.axes import spelt
from pipeline.results.launches import Launch
from pipeline.wording import counted, printable

_MOST_LINES = 20
_LONG_S = 2  # a stage that lasts this long gets a line in a log, and a clock on a terminal
_PASSING = ("SUBMITTED", "COMPLETING")  # states that the next poll replaces


class ProgressDisplay:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._stages: dict[str, tuple[str, float]] = {}  # by batch: what it is doing, and since when
        self._stage_told: dict[str, str] = {}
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
            self._live.update(Text(printable("\n".join(lines))), refresh=True)
            self._shown = lines

    def _tell_changes(self) -> None:
        for progress in self._supervisor.progress:
            state = _state(progress)
            withdrawn = progress.state is not None and progress.state.phase == "hopeless"  # and already told of
            if progress.job and not withdrawn and state not in (*_PASSING, self._told.get(progress.job.name)):
                self._told[progress.job.name] = state
                say(job_line(progress), "dim", indent=2)
            elif progress.state is not None:
                stage, seconds = self._stage(progress)
                if stage and seconds >= _LONG_S and self._stage_told.get(progress.batch.name) != stage:
                    self._stage_told[progress.batch.name] = stage
                    say(job_line(progress) + stage, "dim", indent=2)

    def _stage(self, progress: Progress) -> tuple[str, float]:
        """What it is doing, and for how long it has been."""
        stage, now = doing(progress), time.monotonic()
        if self._stages.get(progress.batch.name, ("", now))[0] != stage or not stage:
            self._stages[progress.batch.name] = stage, now
        return stage, now - self._stages[progress.batch.name][1]

    def _doing_for(self, progress: Progress) -> str:
        stage, seconds = self._stage(progress)
        return f"{stage} ({seconds // _LONG_S * _LONG_S:.0f} s)" if seconds >= _LONG_S else stage

    def _block(self) -> list[str]:
        everything = self._supervisor.progress
        total = sum(len(progress.batch.points) for progress in everything)
        done = total - sum(progress.left for progress in everything)
        filled = 30 * done // total
        lines = [f"{'█' * filled}{'░' * (30 - filled)} {done:,} of {counted(total, 'point')}"]
        live = sorted(self._supervisor.live, key=lambda progress: _state(progress) != "RUNNING")
        room = max(1, min(_MOST_LINES, (console.height - 4) // 2))  # a line may wrap
        lines += [f"  {job_line(progress)}{self._doing_for(progress)}" for progress in live[:room]]
        if live[room:]:
            lines.append(f"  and {counted(len(live[room:]), 'more job')}")
        if later := self._supervisor.unsubmitted:
            lines.append(f"  {counted(len(later), 'batch')} still to be submitted")
        return lines


def doing(progress: Progress) -> str:
    """The end of a job's line: the stage that it is in, and of which point."""
    activity = None
    if progress.job and progress.left and _state(progress) == "RUNNING":
        with contextlib.suppress(OSError):  # a display is no reason to stop watching the jobs
            launch = Launch.newest_in(progress.job.folder)
            activity = launch.activity() if launch else None
    point = progress.batch.point_with(activity["point"]) if activity else None
    if activity is None or point is None:
        return ""
    size = "" if point.size is None else f" size={point.size}"
    if activity["stage"] == "timing":  # the strategies take turns too fast to show
        return f"; timing {point.workload}{size}"
    own = (f"{name}={spelt(value)}" for name, value in point.flat().items() if name.startswith(("params.", "mesh.")))
    return " ".join([f"; {activity['stage']}: {point.workload} {point.strategy}{size}", *own])


def job_line(progress: Progress) -> str:
    job, total = progress.job, len(progress.batch.points)
    where = "not submitted" if job is None else " ".join(filter(None, ["job", job.id, _state(progress)]))
    failed = f" ({progress.failed:,} failed)" if progress.failed else ""
    return f"{progress.batch.name}: {where}, {total - progress.left:,} of {counted(total, 'point')} done{failed}"


def _state(progress: Progress) -> str:
    return str(progress.state or (progress.job and progress.job.ended) or progress.ending or "UNKNOWN")
