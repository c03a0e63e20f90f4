"""Finding a sweep, cluster, target or workload by its name or path."""

import ast
import contextlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from pipeline import resources
from pipeline.config import schema
from pipeline.errors import UsageError
from pipeline.wording import suggestion

YAML = (".yaml", ".yml")


def expanded(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises on a name that is too long)


def files_in(folder: Path, suffixes: Sequence[str] = YAML) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix.lower() in suffixes and is_file(path))
    except (OSError, ValueError):
        return []


def config_files(group: str, config_dirs: Sequence[Path] = ()) -> list[Path]:
    """The built-in files of a group, then the user's."""
    folders = dict.fromkeys(folder / group for folder in (resources.CONF, *config_dirs))
    return [path for folder in folders for path in files_in(folder)]


def built_in_workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted(resources.JOBS.glob("[!_]*.py"))}


def names_or_paths(key: str, value: object, bases: Sequence[Path]) -> list[str]:
    """A path may hold commas and brackets, so text that names a file is not split."""
    if isinstance(value, str) and any(is_file(base / expanded(value)) for base in bases):
        return [value]
    return schema.read_value(key, value, schema.names)


def find_config(group: str, name: str, config_dirs: Sequence[Path], asker: Path | None = None) -> Path:
    """`asker` is the file that names it, beside which it is looked for; else it was typed."""
    base = asker.parent if asker else Path.cwd()
    if base.is_relative_to(resources.CONF) and asker:
        config_dirs = ()
    folders = [resources.CONF / group, *(folder / group for folder in config_dirs)]
    if group == "sweep" and name.lower().endswith(".py"):
        raise UsageError(f"a sweep is a YAML file; did you mean 'workload={name}'?")
    if name.lower().endswith(YAML) or "/" in name:
        bases = [base] if name.startswith(".") else [base, *folders[1:], *config_dirs]
        return _existing(f"{group} file", name, YAML, bases, [path.stem for path in config_files(group)])
    nearby = [*config_dirs, base]
    found = _named(name, folders + (nearby if group == "sweep" else []), asker) or _named(name, nearby, asker)
    if not found:
        choices = [path.stem for path in config_files(group, config_dirs)]
        hint = "add --config-dir conf." if _named(name, [base / "conf" / group]) else suggestion(name, choices)
        raise UsageError(f"unknown {group} '{name}'; {hint}")
    first, *others = found
    if is_built_in(first):
        others = [other for other in others if other.read_bytes() != first.read_bytes()]
    if others:
        hider = f"the built-in {group} '{first.stem}'" if is_built_in(first) else first
        raise UsageError(f"{others[0]} is hidden by {hider}; rename it, or give the path of the one you mean.")
    return first


def find_primary(name: str, config_dirs: Sequence[Path]) -> Path | None:
    """The file of --config-name. None stands for our own config.yaml."""
    if name.lower() in ("config", "config.yaml") and not _named("config", config_dirs):
        return None
    folders = [*config_dirs, Path.cwd(), *(folder / "sweep" for folder in (*config_dirs, resources.CONF))]
    return _existing("config file", name, YAML, folders)


def is_built_in(path: Path) -> bool:
    return path.is_relative_to(resources.CONF)


def find_workload(name: str, bases: Sequence[Path]) -> Path:
    built_in = built_in_workloads()
    if name.lower() in built_in:
        return built_in[name.lower()]
    is_a_file = any(is_file(base / f"{name}{suffix}") for base in bases for suffix in (".py", *([""] * ("." in name))))
    if not is_a_file and not name.endswith(".py") and (module := _module_file(name, bases)):
        return module
    if "." not in name and "/" not in name and not is_a_file:
        own = [path.name for base in bases for path in files_in(base, (".py",))]
        near = suggestion(name, [*built_in, *own])
        hint = near if near.endswith("?") else f"give the path of a .py file, or {suggestion(name, built_in)}"
        raise UsageError(f"unknown workload '{name}'; {hint}")
    path = _existing("workload file", name, (".py",), bases, built_in)
    if path.suffix.lower() != ".py":
        hint = f"did you mean '+sweep={name}'?" if path.suffix.lower() in YAML else "put the code in one."
        raise UsageError(f"the workload {path} is not a .py file; {hint}")
    return path


def _module_file(name: str, bases: Sequence[Path]) -> Path | None:
    """Found without importing its packages, since this process runs none of the user's code."""
    top, *below = name.split(".")
    if not all(part.isidentifier() for part in (top, *below)) or top in sys.stdlib_module_names:
        return None
    folders = [base / top for base in bases]
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        if spec and not below and spec.origin and spec.submodule_search_locations is None:
            return Path(spec.origin).resolve() if spec.origin.endswith(".py") else None
        folders += map(Path, spec.submodule_search_locations or ()) if spec else ()
    if not below:
        return None
    folders = [folder.joinpath(*below[:-1]) for folder in folders]
    for folder in folders:
        if is_file(path := folder / f"{below[-1]}.py"):
            return path.resolve()
    if modules := [path.stem for folder in folders for path in files_in(folder, (".py",)) if path.stem[0] != "_"]:
        raise UsageError(f"{name.rpartition('.')[0]} has no module '{below[-1]}'; {suggestion(below[-1], modules)}")
    return None


def parameters_as_written(workload: Path) -> list[str]:
    """The keywords of its `build`, without running it."""
    for node in _statements(workload):
        if isinstance(node, ast.FunctionDef) and node.name == "build":
            return [each.arg for each in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)][1:]
    return []


def mesh_as_written(workload: Path) -> list[str]:
    for node in _statements(workload):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "MESH" and isinstance(node.value, ast.Dict):
            return [str(key.value) for key in node.value.keys if isinstance(key, ast.Constant)]
    return []


def _statements(path: Path) -> list[ast.stmt]:
    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(path.read_bytes()).body
    return []


def _named(name: str, folders: Sequence[Path], other_than: Path | None = None) -> list[Path]:
    paths = (path.resolve() for folder in folders for path in files_in(folder) if path.stem.lower() == name.lower())
    return [path for path in dict.fromkeys(paths) if path != other_than]


def _existing(
    what: str, name: str, suffixes: Sequence[str], bases: Sequence[Path], built_in: Collection[str] = ()
) -> Path:
    for base in bases:
        for suffix in ("", *suffixes):
            if is_file(path := base / expanded(name + suffix)):
                return path.resolve()
    wanted = bases[0] / expanded(name)
    if os.path.isdir(wanted):  # noqa: PTH112
        raise UsageError(f"{wanted} is a folder; name the {what} in it.")
    hint = suggestion(wanted.name, [path.name for path in files_in(wanted.parent, suffixes)])
    if wanted.stem.lower() in built_in:
        hint = f"did you mean the built-in '{wanted.stem.lower()}'?"
    raise UsageError(f"the {what} {wanted} does not exist" + (f"; {hint}" if hint.endswith("?") else "."))
