"""Finding a sweep, cluster, target or workload by its name or path."""

from collections.abc import Sequence
from pathlib import Path

from pipeline import resources
from pipeline.errors import UsageError
from pipeline.wording import suggestion

_YAML = (".yaml", ".yml")


def config_files(group: str, config_dirs: Sequence[Path] = ()) -> dict[str, Path]:
    """The group's files by name. A user's file that a built-in's name would hide is left to `find_config`."""
    folders = [folder / group for folder in (*config_dirs, resources.CONF)]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*")) if path.suffix in _YAML}


def built_in_workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted(resources.JOBS.glob("[!_]*.py"))}


def find_config(group: str, name: str, config_dirs: Sequence[Path], base: Path) -> Path:
    if name.lower().endswith(_YAML) or "/" in name:
        return _existing(f"{group} file", name, _YAML, [base])
    folders = [resources.CONF / group, *(folder / group for folder in config_dirs)]
    if group == "sweep":
        folders += [*config_dirs, base]
    found = {
        path.resolve(): None
        for folder in folders
        for path in folder.glob("*")
        if path.suffix in _YAML and path.stem.lower() == name.lower()
    }
    if not found:
        raise UsageError(f"unknown {group} '{name}'; {suggestion(name, config_files(group, config_dirs))}")
    first, *others = found
    if others:
        hider = f"the built-in {group} '{first.stem}'" if first.is_relative_to(resources.CONF) else first
        raise UsageError(f"{others[0]} is hidden by {hider}; rename it, or give the path of the one you mean.")
    return first


def find_workload(name: str, bases: Sequence[Path]) -> Path:
    if name.lower().endswith(".py") or "/" in name:
        return _existing("workload file", name, (".py",), bases)
    built_in = built_in_workloads()
    if name.lower() in built_in:
        return built_in[name.lower()]
    own = [path.name for base in bases for path in base.glob("*.py")]
    hint = suggestion(f"{name}.py", own) if f"{name}.py" in own else suggestion(name, built_in)
    raise UsageError(f"unknown workload '{name}'; {hint}")


def _existing(what: str, name: str, suffixes: Sequence[str], bases: Sequence[Path]) -> Path:
    for base in bases:
        for suffix in ("", *suffixes):
            path = base / Path(name + suffix).expanduser()
            if path.is_file():
                return path.resolve()
    wanted = bases[0] / Path(name).expanduser()
    neighbours = [path.name for path in wanted.parent.glob("*") if path.suffix in suffixes]
    hint = suggestion(wanted.name, neighbours)
    raise UsageError(f"the {what} {wanted} does not exist" + (f"; {hint}" if hint.endswith("?") else "."))
