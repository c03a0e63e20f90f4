"""A compiled program's text as computations and instructions.

The text is the only form that has shapes, callees and source lines on every JAX version and needs no schema.
"""

import codecs
import dataclasses
import re
from functools import cached_property

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_NAME = r"[\w.\-]+"
_COMPUTATION = re.compile(rf"(ENTRY )?%({_NAME}) .*\{{\s*$")
# No shape holds a space, a word and an opening parenthesis in a row, so the first such word is the opcode.
_INSTRUCTION = re.compile(rf"\s+(ROOT )?%({_NAME}) = (.*?) ([a-z][\w\-]*)(?=\()")
_TABLE_ROW = re.compile(r"(\d+) (.*)")
_REFERENCE = re.compile(rf"%({_NAME})")
# Mesh axes are in single quotes, and everything else that a user can name is in double quotes.
_QUOTED = re.compile(rf"{_STRING}|'[^']*'")
_PUNCTUATION = re.compile(rf"{_QUOTED.pattern}|[(\[{{)\]}},]")


@dataclasses.dataclass(eq=False)
class Instruction:
    """One line. Its tail is parsed on demand, since few lines of a large program matter."""

    name: str
    shape: str
    opcode: str
    tail: str  # "(operands), key=value, ..."

    @cached_property
    def _halves(self) -> tuple[str, str]:
        """The operands and the attributes, with every quoted text emptied."""
        bare = _QUOTED.sub('""', self.tail)
        operands, _, attributes = bare.partition("), ")
        if operands.count("(") > 1:  # operands printed with their tuple shapes, or a tuple constant
            operands, *rest = split_top_level(bare)
            attributes = ", ".join(rest)
        return operands, attributes

    @property
    def operands(self) -> list[str]:
        return _REFERENCE.findall(self._halves[0])

    @property
    def bare_attributes(self) -> str:
        """Safe to search, since names from the user's code are gone."""
        return self._halves[1]

    @cached_property
    def attributes(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in split_top_level(self.tail)[1:])
        return {key: value for key, _, value in pairs}

    @property
    def callees(self) -> list[tuple[str, str]]:
        """(attribute, computation) for each computation that this runs."""
        # The later steps of an asynchronous call may repeat the callee of its start.
        if "%" not in self.bare_attributes or self.opcode.endswith(("-done", "-update")):
            return []
        pairs = (item.partition("=") for item in split_top_level(self.bare_attributes))
        return [
            (key, name)
            for key, _, value in pairs
            if key != "control-predecessors"
            for name in _REFERENCE.findall(value)
        ]


@dataclasses.dataclass(eq=False)
class HloComputation:
    name: str
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: Instruction | None = None


@dataclasses.dataclass(frozen=True)
class HloModule:
    computations: dict[str, HloComputation]
    entry: str
    replicas: int
    partitions: int
    tables: dict[str, dict[int, str]]  # FileNames, FileLocations, StackFrames, ...: id -> the rest of its row
    header: str = ""  # the HloModule line


def parse_module(text: str) -> HloModule:
    """Raises ValueError for text that is not HLO, which must not pass for a program without collectives."""
    computations: dict[str, HloComputation] = {}
    tables: dict[str, dict[int, str]] = {}
    table: dict[int, str] = {}
    computation, entry, header = None, None, ""
    for line in text.split("\n"):
        if computation and (match := _INSTRUCTION.match(line)):
            is_root, name, shape, opcode = match.groups()
            computation.instructions[name] = Instruction(name, shape, opcode, line[match.end() :].rstrip())
            if is_root:
                computation.root = computation.instructions[name]
        elif match := _COMPUTATION.match(line):
            computation = computations[match[2]] = HloComputation(match[2])
            entry = computation.name if match[1] else entry
        elif line.startswith("HloModule "):
            header = _QUOTED.sub('""', line)
        elif line.isalpha():
            table = tables.setdefault(line, {})
        elif match := _TABLE_ROW.match(line):
            table[int(match[1])] = match[2]
    if entry is None:
        raise ValueError("the compiled program's text has no ENTRY computation")
    replicas, partitions = (integer_field(header, key) or 1 for key in ("replica_count", "num_partitions"))
    return HloModule(computations, entry, replicas, partitions, tables, header)


def split_top_level(text: str) -> list[str]:
    """Split at the commas that are outside all brackets and quotes."""
    items, depth, start = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        token = match[0]
        if token in "([{":
            depth += 1
        elif token in ")]}":
            depth -= 1
        elif token == "," and depth == 0:
            items.append(text[start : match.start()].strip())
            start = match.end()
    last = text[start:].strip()
    return [*items, last] if items or last else []


def integer_field(text: str, key: str) -> int | None:
    match = re.search(rf"\b{key}=(\d+)", text)
    return int(match[1]) if match else None


def unquote(literal: str) -> str:
    """Undo XLA's C escapes, which spell UTF-8 byte by byte in octal."""
    raw = codecs.decode(literal[1:-1].encode(), "unicode_escape").encode("latin-1")
    return raw.decode(errors="surrogateescape")
