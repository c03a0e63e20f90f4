"""Starting a rank of a script's point in the user's own Python, and ending what the script has started."""

import contextlib
import pickle
import subprocess
import tempfile
from collections.abc import Iterable, Mapping

import psutil

from pipeline import resources
from pipeline.errors import UsageError
from pipeline.results.assignment import Assignment
from pipeline.results.launches import Launch
from pipeline.results.points import Point

_BOOT = resources.PACKAGE / "worker" / "boot.py"
_UNFIT_EXIT = 78  # as in that file
_MARK = "SHARDSWEEP_RANK"  # a child inherits it, also one that leaves the process group
_PROBE_S = 30


def refuse_unfit_interpreters(points: Iterable[Point], env: Mapping[str, str], *, compiles_for_gpu: bool) -> None:
    """One that cannot be started here may still work on a cluster's nodes, which then tell."""
    commands = {(p.script.parsed.interpreter, *p.script.parsed.options) for p in points if p.script}
    for command in sorted(commands):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            probe = subprocess.run(
                [*command, _BOOT, *["gpu"] * compiles_for_gpu],
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_PROBE_S,
            )
            if probe.returncode == _UNFIT_EXIT:
                raise UsageError(probe.stderr.strip().splitlines()[-1])


def start(assignment: Assignment, env: Mapping[str, str], lifeline: int) -> subprocess.Popen[bytes]:
    script, launch, rank = assignment.point.script, assignment.launch, assignment.settings.rank
    assert script is not None
    with tempfile.TemporaryFile() as file, launch.script_log(rank).open("ab") as log:
        pickle.dump(assignment, file, protocol=5)
        file.seek(0)
        return subprocess.Popen(
            [script.parsed.interpreter, *script.parsed.options, "-u", _BOOT, str(file.fileno()), str(lifeline)],
            cwd=script.cwd,
            env={**env, _MARK: _mark(launch, rank)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[file.fileno(), lifeline, *([assignment.search.channel] if assignment.search else [])],
            start_new_session=True,  # with no terminal, from which it could ask for a password
        )


def end_children(launch: Launch, rank: int) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_MARK) == _mark(launch, rank):
                process.kill()


def _mark(launch: Launch, rank: int) -> str:
    return f"{launch.path}:{rank}"
