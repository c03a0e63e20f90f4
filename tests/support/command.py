"""Running `python -m pipeline` as a user does."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

# As little timing as gives a record, and no MLflow.
BRIEF = ("timing.samples=2", "tracking.uri=none")


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    folder: Path | None = None

    def __repr__(self):
        return f"exit {self.status}\n{self.stdout}\n{self.stderr}"

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    def points(self, **axes):
        return [p for p in self.results["points"] if all(p[axis] == value for axis, value in axes.items())]

    def point(self, **axes):
        (found,) = self.points(**axes)
        return found


def pipeline(*arguments, cwd, env=None, timeout=600):
    ended = subprocess.run(
        [sys.executable, "-m", "pipeline", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Ran(ended.returncode, ended.stdout, ended.stderr)


def sweep(*arguments, cwd, out="out", env=None):
    """A brief sweep or plan into `cwd/out`. The arguments override BRIEF."""
    given = {str(argument).partition("=")[0] for argument in arguments}
    brief = [setting for setting in BRIEF if setting.partition("=")[0] not in given]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    ran = pipeline(*arguments[:end], *brief, f"out={out}", *arguments[end:], cwd=cwd, env=env)
    ran.folder = Path(cwd, out)
    return ran


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path
