"""The sweep folder's copies of source files, from which lines are quoted. This needs only the standard library."""

import contextlib
import hashlib
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from pipeline import ownership
from pipeline.results.files import write_atomically
from pipeline.results.records import Record

# Within source/NAME/: each file that a record names, under a digest, since names repeat and files change.
QUOTED = "_quoted"
_STARTED = time.time()


def write_copy(copy: Path, origin: Path, content: bytes) -> None:
    """A source file may hold a secret. Only its owner can read the copy, unless everyone can read the original."""
    origin = origin.resolve()
    is_public = origin.stat().st_mode & stat.S_IROTH and all(p.stat().st_mode & stat.S_IXOTH for p in origin.parents)
    write_atomically(copy, content, mode=0o666 if is_public else 0o600)


def copy_named_files(record: Record, copies: Path) -> None:
    """In the process that made the record. A workload's own files were copied as they were imported."""
    named = {(file, text.rpartition(":")[0]) for text in _texts(record) for file in ownership.files_at(text)}
    for file, name in named:
        is_installed, origin = ownership.package_of(file) is not None, Path(file)
        with contextlib.suppress(OSError):  # its lines are then not quoted
            # A script's file that was edited while it ran no longer has the lines that the record means.
            if is_installed or (record["step"] and origin.stat().st_mtime <= _STARTED):
                content = origin.read_bytes()
                copy = copies / QUOTED / hashlib.sha256(content).hexdigest()[:12] / name
                if not copy.exists():
                    write_copy(copy, origin, content)


def quoted_line(copies: Path, source: str) -> str | None:
    """None unless all the copies of that name agree on it."""
    name, _, number = source.rpartition(":")
    if not number.isdecimal() or not int(number):
        return None
    try:
        files = [path.read_bytes().splitlines() for path in copies.rglob("*.py") if _name_of(path, copies) == name]
    except OSError:
        return None
    texts = {lines[int(number) - 1].rstrip() for lines in files if int(number) <= len(lines)}
    return texts.pop().decode(errors="replace") if len(texts) == 1 else None


def _name_of(copy: Path, copies: Path) -> str:
    first, *rest = copy.relative_to(copies).parts
    return "/".join(rest[1:]) if first == QUOTED else copy.name


def _texts(node: object) -> Iterator[str]:
    """All that could be a source. No line is quoted from a stack."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict):
        yield from _texts([value for key, value in node.items() if key != "stack"])
    elif isinstance(node, list):
        for item in node:
            yield from _texts(item)
