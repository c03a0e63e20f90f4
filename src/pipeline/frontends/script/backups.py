"""A script empties or removes its old checkpoint before it reads what to save, and so before it can be stopped."""

import contextlib
import os
import shutil
import stat
import time
from pathlib import Path


class Backups:
    def __init__(self) -> None:
        self._started = time.time()
        self._by_path: dict[Path, Path] = {}
        self._new_folders: set[Path] = set()  # a folder's own time tells only when an entry last changed

    def before_making_folder(self, path: Path) -> None:
        if not os.path.lexists(path):
            self._new_folders.add(path)

    def set_aside(self, path: Path) -> None:
        """If it is older than the script. An empty file or folder takes its place, for the script to destroy."""
        with contextlib.suppress(OSError):  # the script is about to meet the same
            status = path.lstat()
            backup, is_folder = path.with_name(f".{path.name}.before-plan"), stat.S_ISDIR(status.st_mode)
            is_old_file = stat.S_ISREG(status.st_mode) and status.st_mtime < self._started
            is_old = path not in self._new_folders if is_folder else is_old_file
            if is_old and path not in self._by_path and not backup.exists():
                self._by_path[path] = path.rename(backup)
                (path.mkdir if is_folder else path.touch)(stat.S_IMODE(status.st_mode))

    def put_back(self) -> None:
        for path, backup in reversed(self._by_path.items()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            backup.replace(path)
