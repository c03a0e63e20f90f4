"""Importing a workload from the sweep's own copy of its source.

The first import of any of the user's files copies it into the sweep folder, and every later import, in any job, reads
that copy. So an edit never mixes two versions in one sweep. Modules keep their real `__file__`, to find data by.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType

from pipeline.ownership import calling_packages, is_installed_model, is_library, package_of
from pipeline.results.copies import QUOTED, write_copy

_OUTSIDE = "_outside"  # holds the user's modules that are not below the workload's folder


class FrozenSource(importlib.abc.MetaPathFinder):
    def __init__(self, path: Path, copies: Path) -> None:
        self.path = path
        self._copies = copies
        self._files: set[str] = set()
        self._modules: set[str] = set()
        self._folders: list[str] = []
        self._callers = calling_packages()  # on every stack, and no part of the workload

    def load(self) -> ModuleType:
        sys.path.append(str(self._copies))  # for a neighbour that has since been deleted
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        return self.load_file(self.path, "_workload")

    def load_file(self, path: Path, prefix: str) -> ModuleType:
        self._folders.append(str(path.parent))
        name = _module_name(path, prefix)
        return _executed(path, name, self._loader(name, path))

    def unload(self) -> None:
        """The next workload may have neighbours of the same names."""
        sys.meta_path.remove(self)
        for entry in (*self._folders, str(self._copies)):
            if entry in sys.path:
                sys.path.remove(entry)
        for name in self._modules:
            sys.modules.pop(name, None)

    def is_user_file(self, filename: str) -> bool:
        return filename in self._files or (is_installed_model(filename) and package_of(filename) not in self._callers)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path, target)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        origin = Path(spec.loader.path).absolute()
        if not is_library(origin):
            spec.loader = self._loader(fullname, origin)
        return spec

    def _loader(self, name: str, origin: Path) -> "_CopyLoader":
        if origin.is_relative_to(self._copies):
            copy = origin
        elif origin.is_relative_to(self.path.parent):
            copy = self._copies / origin.relative_to(self.path.parent)
        else:
            copy = self._copies / _OUTSIDE / origin.resolve().relative_to(origin.anchor)
        if not copy.exists():
            write_copy(copy, origin, origin.read_bytes())
        self._files.add(str(origin))
        self._modules.add(name)
        return _CopyLoader(name, str(origin), copy.read_bytes())


class _CopyLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, content: bytes) -> None:
        super().__init__(name, path)
        self._content = content

    def get_code(self, fullname: str) -> CodeType:
        code = compile(self._content, self.path, "exec", dont_inherit=True)
        # Tracebacks quote the copy. With no modification time, linecache never goes back to the file.
        lines = importlib.util.decode_source(self._content).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._content), None, lines, self.path)
        return code


def import_beside(path: Path) -> ModuleType:
    """One workload from within another. In a sweep it is copied like any module of the user's."""
    for finder in sys.meta_path:
        if isinstance(finder, FrozenSource):
            return finder.load_file(path, f"_within_{finder.path.stem}")
    return _executed(path, _module_name(path, "_workload"), None)


def _module_name(path: Path, prefix: str) -> str:
    """Within the package that the file lies in, so that its relative imports work.

    Not its own name, which may be that of a module in use, such as `random` or `collectives`.
    """
    top = next((folder for folder in path.parents if not (folder / "__init__.py").exists()), path.parent)
    roots = {Path(entry).resolve() for entry in sys.path}
    root = next((folder for folder in (top, *top.parents) if folder in roots and folder != path.parent), top)
    package = path.parent.relative_to(root).parts
    if not package or not all(part.isidentifier() for part in (*package, path.stem)):
        return f"{prefix}_{path.stem}"
    if root not in roots:
        sys.path.append(str(root))
    return ".".join([*package, f"{prefix}_{path.stem}"])


def _executed(path: Path, name: str, loader: importlib.abc.Loader | None) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def edited_files(path: Path, copies: Path) -> list[Path]:
    """The user's files that no longer equal the sweep's copies."""
    edited = []
    for copy in sorted(copies.rglob("*.py")):
        first, *rest = copy.relative_to(copies).parts
        origin = Path(path.anchor, *rest) if first == _OUTSIDE else path.parent.joinpath(first, *rest)
        if first != QUOTED and origin.is_file() and origin.read_bytes() != copy.read_bytes():
            edited.append(origin)
    return edited
