"""A command that starts Python, in the parts that Python itself reads from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

# Switches may be joined, and the last of them may take a value: -uOW ignore, -umtrainer.
_SHORT_OPTIONS = re.compile(r"-(?P<switches>[bBdEiIOPqRsSuvx]*)(?:(?P<letter>[WXmc])(?P<value>.*))?", re.S)
_LONG_OPTION = "--check-hash-based-pycs"


@dataclass(frozen=True)
class PythonCommand:
    interpreter: str
    options: list[str]  # the interpreter's own, such as -u or -W ignore
    file: str | None  # or a folder or archive with a __main__.py
    module: str | None  # what follows -m, where there is no file
    arguments: list[str]

    @property
    def name(self) -> str:
        """The file's stem, or the module's last name."""
        return self.module.rpartition(".")[2] if self.module else PurePath(self.file or "").stem

    @property
    def words(self) -> list[str]:
        program = ["-m", self.module] if self.module else [self.file or ""]
        return [self.interpreter, *self.options, *program, *self.arguments]


def parse_command(words: Sequence[str]) -> PythonCommand:
    """A ValueError's text continues a sentence about the command."""
    interpreter, *rest = words
    options: list[str] = []
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word == _LONG_OPTION:
            options += [word, _value_of(word, rest)]
            continue
        option = _SHORT_OPTIONS.fullmatch(word)
        if option is None:
            raise ValueError(f"gives Python the option {word.partition('=')[0]}; the script's own go after its file")
        options += [f"-{switch}" for switch in option["switches"]]
        if option["letter"] == "c":
            raise ValueError("gives Python its code with -c; put the code in a file")
        if option["letter"]:
            value = option["value"] or _value_of(f"-{option['letter']}", rest)
            if option["letter"] == "m":
                return PythonCommand(interpreter, options, None, value, rest)
            options += [f"-{option['letter']}", value]
    if not rest or rest[0] in ("", "-"):
        raise ValueError("names no program; give Python a file, or -m and a module")
    return PythonCommand(interpreter, options, rest[0], None, rest[1:])


def _value_of(option: str, following: list[str]) -> str:
    if not following or not following[0]:
        raise ValueError(f"has nothing after {option}")
    return following.pop(0)
