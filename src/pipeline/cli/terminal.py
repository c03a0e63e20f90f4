"""Printing. A user's text stays text: no markup is read from it, and no control character reaches the terminal."""

import shlex
import textwrap
from pathlib import Path

from rich.console import Console
from rich.text import Text

from pipeline.invocation import program
from pipeline.wording import printable

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


class Options:
    details = False  # set by --details


def say(text: str = "", style: str = "", indent: int = 0, *, wrap: bool = True) -> None:
    """Wrapped for a person's terminal. In a pipe each sentence keeps its line, for grep."""
    lines = printable(text).split("\n")
    if console.is_terminal and wrap:
        width = min(console.width, 120) - indent
        lines = [part for line in lines for part in _wrapped(line, width)]
    console.print(Text("\n".join(" " * indent + line for line in lines), style))


def say_hanging(lead: str, text: str, style: str = "", *, wrap: bool = True) -> None:
    """Further lines are indented as far as `lead` is wide."""
    lines = printable(text).split("\n")
    if console.is_terminal and wrap:
        lines = [part for line in lines for part in _wrapped(line, min(console.width, 120) - len(lead))]
    console.print(Text(lead, "bold blue") + Text(f"\n{' ' * len(lead)}".join(lines), style))


def _wrapped(line: str, width: int) -> list[str]:
    return textwrap.wrap(line, max(width, 20), break_long_words=False, break_on_hyphens=False) or [""]


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command(verb: str, folder: Path) -> str:
    return f"{program()} {verb} {shlex.quote(shown(folder))}"
