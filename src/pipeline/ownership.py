"""Whose code a file is, and how a line of it is written.

Lines are given in the program's files: the user's own, and installed models such as MaxText. General frameworks are
passed over, since `flax/linen/linear.py:287` is every dense layer of every model. Only the stacks of a compiled program
reach into them, where nothing else tells its operations apart (hlo/frames.py).
"""

import collections
import functools
import importlib.metadata
import linecache
import site
import sys
import sysconfig
import traceback
from pathlib import Path

from pipeline import resources

_JAX = frozenset({"jax", "jaxlib", "jax_plugins", "numpy", "ml_dtypes", "opt_einsum"})
# Libraries that models are built from. A checkout of one looks like the user's own code in every other way.
_FRAMEWORKS = frozenset(
    {"scipy", "flax", "equinox", "haiku", "keras", "penzai", "haliax", "optax", "chex", "orbax", "einops", "einx"}
    | {"jaxtyping", "beartype", "typeguard", "treescope", "jmp", "diffrax", "lineax", "optimistix", "jaxopt"}
    | {"distrax", "jraph", "rlax", "blackjax", "numpyro"}
)
_SITES = [Path(str(folder)).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_placed: dict[str, set[str]] = collections.defaultdict(set)


def place(filename: str, line: int) -> str:
    """`loss.py:21` in the user's own files, and `maxtext/layers/moe.py:5793` in installed code."""
    source = f"{_short_name(filename)}:{line}"
    _placed[source].add(filename)
    return source


def files_at(source: str) -> set[str]:
    """The files for which `place` has returned this text in this process."""
    return set(_placed.get(source, ()))


class UsersFiles:
    """Tells which files are the program's, and remembers all that it saw, so that their lines can be quoted."""

    def __init__(self) -> None:
        self._paths: dict[str, set[str]] = collections.defaultdict(set)

    def __call__(self, filename: str) -> bool:
        if not is_outside_jax(filename):
            return False
        self._paths[_short_name(filename)].add(filename)
        return not is_framework(filename)

    def text_at(self, source: str) -> str | None:
        name, _, number = source.rpartition(":")
        paths = self._paths.get(name, set())
        texts = {linecache.getline(path, int(number)).rstrip() for path in paths & files_at(source) or paths}
        return (texts.pop() or None) if len(texts) == 1 else None


@functools.cache
def is_outside_jax(filename: str) -> bool:
    """Nor in NumPy, the standard library or Shardsweep. Code typed at a prompt has a name such as <stdin>, and is."""
    path = Path(filename).absolute()
    if filename.startswith("<frozen") or _is_ours(path):
        return False
    package = package_of(filename)
    return package not in _JAX if package else not is_library(path)


def is_installed_model(filename: str) -> bool:
    """Installed code that is neither JAX nor a general framework."""
    return is_outside_jax(filename) and package_of(filename) not in {None, *_FRAMEWORKS}


def is_framework(filename: str) -> bool:
    return package_of(filename) in _FRAMEWORKS


@functools.cache
def is_engine(filename: str) -> bool:
    """Shardsweep's own, apart from what a program calls: `ops`, and the wrappers within JAX."""
    path = Path(filename).resolve()
    return _is_ours(path) and path.relative_to(resources.PACKAGE).parts[0] not in ("ops", "private_jax")


def calling_packages() -> set[str]:
    """The installed packages on the stack, such as a test runner."""
    return {package for frame, _ in traceback.walk_stack(None) if (package := package_of(frame.f_code.co_filename))}


@functools.cache
def package_of(filename: str) -> str | None:
    """None for what is not installed."""
    within = _installed_path(Path(filename).absolute())
    return within.parts[0] if within else None


@functools.cache
def is_library(path: Path) -> bool:
    """Whether it is anything but the user's own."""
    return _is_ours(path) or _installed_path(path) is not None or path.resolve().is_relative_to(_STANDARD_LIBRARY)


@functools.cache
def _short_name(filename: str) -> str:
    within = _installed_path(Path(filename).absolute())
    return within.as_posix() if within else Path(filename).name


def _is_ours(path: Path) -> bool:
    return path.resolve().is_relative_to(resources.PACKAGE) and not path.resolve().is_relative_to(resources.JOBS)


@functools.cache
def _installed_path(path: Path) -> Path | None:
    """From the folder that it is installed in."""
    if path.is_relative_to(resources.JOBS):
        return None
    if folder := next((each for each in path.parents if each.name in ("site-packages", "dist-packages")), None):
        return path.relative_to(folder)
    if folder := next(filter(path.resolve().is_relative_to, _SITES), None):
        return path.resolve().relative_to(folder)
    for entry in (Path(entry).absolute() for entry in sys.path):
        if entry in path.parents:
            top, *rest = path.relative_to(entry).parts
            if (rest and top in _JAX | _FRAMEWORKS) or top in _installed_in(entry):
                return Path(top, *rest)
    return None


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """What `pip install --target` put there. An editable install leaves no RECORD beside the source."""
    installed = (d for d in importlib.metadata.distributions(path=[str(folder)]) if d.read_text("RECORD"))
    return frozenset(file.parts[0] for distribution in installed for file in distribution.files or ())
