"""Files that a reader sees whole or not at all."""

import contextlib
import errno
import json
import os
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_STALE_PAUSES_S = (0.01, 0.1, 0.5, 1.0)


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True, mode: int = 0o666) -> None:
    """Write beside `path`, then rename. `durable` also waits for the disk, so that a lost node leaves no stump."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object, *, durable: bool = True, mode: int = 0o666) -> None:
    write_atomically(path, json.dumps(value, allow_nan=False) + "\n", durable=durable, mode=mode)


def read_json(path: Path) -> Any:
    """The file's value, or None if it is missing or damaged."""
    try:
        return json.loads(_past_stale_handles(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def keep_private(path: Path) -> None:
    """Takes all rights to a file, or to a folder and what it holds, from everyone but the owner."""
    for each in (path, *path.rglob("*")):
        with contextlib.suppress(OSError):  # it may be gone, or on a file system that has no modes
            if not each.is_symlink():
                each.chmod(each.stat().st_mode & ~0o077)


def names_in(folder: Path) -> set[str]:
    """A fresh listing. NFS remembers that a name was missing, but checks again when the folder is opened."""
    try:
        return {name for name in _past_stale_handles(partial(os.listdir, folder)) if not name.startswith(".")}
    except FileNotFoundError:
        return set()


def _past_stale_handles(read: Callable[[], T]) -> T:
    """On NFS, a file that another machine has just replaced is stale until it is opened again."""
    for pause_s in _STALE_PAUSES_S:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(pause_s)
    return read()
