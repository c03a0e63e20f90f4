"""A script's command and its `work`: text that Hydra never sees, and into which each point's values are filled."""

import ast
import dataclasses
import math
import operator
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from pipeline.config import catalogue, schema
from pipeline.config.quantities import parse_number
from pipeline.config.syntax import as_typed
from pipeline.errors import UsageError
from pipeline.results.axes import Value, spelt
from pipeline.results.commands import PythonCommand, parse_command
from pipeline.wording import listed, suggestion

_PLACEHOLDER = re.compile(r"\$\{(size|devices|params\.[^{}]*)\}")
_PYTHON = re.compile(r"(python|pypy)[\d.]*[dmt]*")
_NUMBER = re.compile(r"(?<![\w.])[\d.][\w.]*(?:(?<=[eE])[+-]\d+)?")
_OPERATORS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}


def read_command(value: object) -> list[str]:
    """A list of words, or one line, which is cut as a shell would cut it and not expanded."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) or "\0" in str(item) for item in items):
        raise ValueError("must be one command, as a line or a list of words")
    words = list(map(as_typed, items))
    try:
        if not isinstance(value, list):
            words = shlex.split(words[0])
        if len(words) == 1 and " " in words[0]:  # the whole line stood in quotes
            words = shlex.split(words[0])
    except ValueError:
        raise ValueError("has a quote that is not closed") from None
    if not words:
        raise ValueError("holds no command, such as `python train.py`")
    return words


def read_work(value: object) -> dict[str, str]:
    work = {unit: schema.text(amount) for unit, amount in schema.mapping(value).items()}
    if len(work) > 1:
        raise ValueError(f"has the units {listed(work)}, but throughput is in one; keep one")
    return work


def located(words: Sequence[str], bases: Sequence[Path]) -> list[str]:
    """With the interpreter's absolute path, and a file's where it does not lie in the current folder."""
    interpreter = _interpreter(words[0], bases)
    try:
        command = parse_command([interpreter, *words[1:]])
    except ValueError as error:
        raise UsageError(f"the script's command {error}.") from None
    if command.module and not all(part.isidentifier() for part in command.module.replace("-", "_").split(".")):
        raise UsageError(f"'{command.module}' after -m is not the name of a module, such as trainer.main.")
    return dataclasses.replace(command, file=command.file and _file(command.file, bases)).words


def _interpreter(word: str, bases: Sequence[Path]) -> str:
    """Links are not followed: an environment's python is one, and finds its packages by where it lies."""
    candidates = [base / catalogue.expanded(word) for base in bases] if "/" in word else [word]
    found = next(filter(None, map(shutil.which, candidates)), None)
    names = [word, os.path.realpath(found)] if found else [word]
    if not any(_PYTHON.fullmatch(Path(name).name) for name in names):
        hint = f"did you mean 'python {word}'?" if word.endswith(".py") else "write it as `python train.py ...`."
        if "=" in word:
            word, hint = f"{word.partition('=')[0]}=...", "keys go before --, and a variable is env.NAME=VALUE."
        raise UsageError(f"a script's command must start with a Python interpreter, not '{word}'; {hint}")
    if found is None:
        problem = "does not exist, or cannot be run" if "/" in word else "is not on the PATH"
        raise UsageError(f"the script's interpreter {word} {problem}.")
    return str(Path(found).absolute())


def _file(name: str, bases: Sequence[Path]) -> str:
    for base in bases:
        path = base / catalogue.expanded(name)
        if catalogue.is_file(path) or catalogue.is_file(path / "__main__.py"):
            as_written = path == Path.cwd() / name and Path(name).stem not in ("", "..") and not name.startswith("-")
            return name if as_written else os.path.normpath(path)
    wanted = bases[0] / catalogue.expanded(name)
    if os.path.isdir(wanted):  # noqa: PTH112 (Path's raises on a name that is too long)
        raise UsageError(f"the script {wanted} is a folder with no __main__.py; name the file in it.")
    hint = suggestion(wanted.name, [path.name for path in catalogue.files_in(wanted.parent, (".py",))])
    raise UsageError(f"the script {wanted} does not exist" + (f"; {hint}" if hint.endswith("?") else "."))


def origin(command: PythonCommand) -> str:
    """What tells two scripts of one name apart."""
    return command.module or str(Path(command.file or "").absolute())


def placeholders(texts: Iterable[str]) -> list[str]:
    """Such as `size` and `params.lr`."""
    return list(dict.fromkeys(name for text in texts for name in _PLACEHOLDER.findall(text)))


def filled(text: str, values: Mapping[str, Value]) -> str:
    """`values` holds `size`, `devices` and `params`."""
    return _PLACEHOLDER.sub(lambda found: spelt(_value_at(found[1], values)), text)


def _value_at(path: str, values: Mapping[str, Value]) -> Value:
    value: Value = dict(values)
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            near = suggestion(name, value if isinstance(value, dict) else ())
            hint = near if near.endswith("?") else f"add {path}=VALUE."
            raise UsageError(f"the script uses ${{{path}}}, which is not given; {hint}")
        value = value[name]
    return value


def amount(unit: str, expression: str, values: Mapping[str, Value]) -> float:
    """The value of arithmetic such as `${size} * 4k`."""
    text = _PLACEHOLDER.sub(lambda found: f"({filled(found[0], values)})", expression)
    try:
        plain = _NUMBER.sub(lambda number: repr(parse_number(number[0])), text)
        result = _evaluated(ast.parse(plain.strip(), mode="eval").body)
    except (ValueError, SyntaxError, ArithmeticError, RecursionError, MemoryError):
        result = math.nan
    if not 0 < result < math.inf:
        raise UsageError(
            f"work.{unit}={expression[:200]} must give a positive number, from numbers, + - * / // **, "
            "${size}, ${devices} and ${params.NAME}."
        )
    return result


def _evaluated(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluated(operand)
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluated(left), _evaluated(right))
    raise ValueError("is not arithmetic")
