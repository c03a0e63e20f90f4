"""Whether a file is the user's own or a library's. Lines are given in the former."""

import functools
import importlib.metadata
import linecache
import site
import sys
import sysconfig
from pathlib import Path

from pipeline import resources

# Libraries that models are built from. A checkout of one looks like the user's own code in every other way.
_FRAMEWORKS = frozenset(
    {"jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum", "flax", "equinox", "haiku", "keras", "penzai"}
    | {"haliax", "optax", "chex", "orbax", "einops", "einx", "jaxtyping", "beartype", "typeguard", "treescope"}
    | {"jmp", "diffrax", "lineax", "optimistix", "jaxopt", "distrax", "jraph", "rlax", "blackjax", "numpyro"}
)
_INSTALLED = [
    Path(str(folder)).resolve()
    for folder in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), resources.PACKAGE)
]


class UsersFiles:
    """Tells which files are the user's, and remembers them, so that their lines can be quoted."""

    def __init__(self) -> None:
        self._paths: dict[str, set[str]] = {}

    def __call__(self, filename: str) -> bool:
        # Code typed at a prompt or in a notebook has a name such as <stdin>.
        if owned := not filename.startswith("<frozen") and not is_library(Path(filename).absolute()):
            self._paths.setdefault(Path(filename).name, set()).add(filename)
        return owned

    def text_at(self, source: str) -> str | None:
        name, _, number = source.rpartition(":")
        paths = list(self._paths.get(name, ()))
        return (linecache.getline(paths[0], int(number)).strip() or None) if len(paths) == 1 else None


@functools.cache
def is_library(path: Path) -> bool:
    if path.is_relative_to(resources.JOBS):
        return False
    if {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.resolve().is_relative_to, _INSTALLED)):
        return True
    for entry in (Path(entry).absolute() for entry in sys.path):
        if entry in path.parents[1:] and path.relative_to(entry).parts[0] in _FRAMEWORKS:
            return True
        if entry in path.parents and path.relative_to(entry).parts[0] in _installed_in(entry):
            return True
    return False


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """What `pip install --target` put there. An editable install leaves no RECORD beside the source."""
    installed = (d for d in importlib.metadata.distributions(path=[str(folder)]) if d.read_text("RECORD"))
    return frozenset(file.parts[0] for distribution in installed for file in distribution.files or ())
