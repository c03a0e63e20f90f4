"""Picking from a rank's log, or from its stacks, what bears on a failure."""

import re
from pathlib import Path

from pipeline.failures import is_users
from pipeline.results.launches import HEADING, tail

_COMMENTARY = ("submitit INFO", "submitit WARNING", "srun: ", "[Gloo]", "Extension modules: ")
_STEP_DAEMON = re.compile(r"slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.]+\] error: ")  # the second from SLURM 25.05 on
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_CRASH = "Fatal Python error"
_MOST_LINES = 40
_MOST_FRAMES = 8


def last_words(log: Path) -> list[str]:
    """What the rank wrote since it last began something. An earlier point's traceback would mislead."""
    lines = tail(log, 400)
    start = max((number + 1 for number, line in enumerate(lines) if HEADING.match(line)), default=0)
    return [line for line in lines[start:] if not line.startswith(_COMMENTARY) and not _STEP_DAEMON.match(line)]


def excerpt(log: Path) -> str | None:
    lines = last_words(log)
    crash = next((number for number, line in enumerate(lines) if line.startswith(_CRASH)), None)
    if crash is not None:
        lines = [*lines[:crash], *as_traceback(lines[crash:]), lines[crash]]
    return "\n".join(lines[-_MOST_LINES:]) or None


def user_place(stacks: list[str]) -> str | None:
    """The innermost line of the user's code, such as `loss.py:21`."""
    return next((f"{Path(path).name}:{line}" for path, line, _ in _frames(stacks) if is_users(path)), None)


def as_traceback(stacks: list[str]) -> list[str]:
    """faulthandler lists every thread, innermost frame first. This keeps the user's frames, in the usual order."""
    frames = _frames(stacks)
    chosen = [frame for frame in frames if is_users(frame[0])] or frames
    lines = [f'  File "{path}", line {line}, in {name}' for path, line, name in reversed(chosen[:_MOST_FRAMES])]
    return ["Stack (most recent call last):", *lines] if lines else []


def _frames(stacks: list[str]) -> list[tuple[str, str, str]]:
    """Without the thread that waits for the shepherd's end. faulthandler escapes what is not ASCII."""
    found = [match for line in stacks if (match := _FRAME.search(line))]
    return [
        (match[1].encode("ascii", "backslashreplace").decode("unicode_escape"), match[2], match[3])
        for match in found
        if not match[1].endswith("/threading.py") and match[3] != "_end_with_shepherd"
    ]
