"""The verb `list`."""

import ast
import tempfile
from pathlib import Path

from pipeline.cli.arguments import CommandLine
from pipeline.cli.terminal import say
from pipeline.config import catalogue
from pipeline.config.groups import Groups
from pipeline.config.settings import parse_override
from pipeline.config.yaml_files import read_text
from pipeline.errors import UsageError
from pipeline.launch.inspection import inspect_workloads, parse, strategies_as_written

_IMPORT_TIMEOUT_S = 120
_DEEPEST_GROUP = 3


def verb_list(arguments: CommandLine) -> int:
    """`list workload=my.py` shows a user's own workloads in place of the built-in ones."""
    own = []
    for setting in (setting for override in arguments.overrides for setting in parse_override(override)):
        if setting.key != "workload":
            raise UsageError(f"list takes no '{setting.key}'; it takes workload=FILE and --config-dir.")
        names = catalogue.names_or_paths("workload", setting.value, setting.bases)
        own += [catalogue.find_workload(name, setting.bases) for name in names]
    paths = own or list(catalogue.built_in_workloads().values())
    # Before anything is printed, since a user's file may be refused.
    strategies = {path: (None if own else strategies_as_written(path)) or _inspected(path) for path in paths}
    _show_files("Sweeps (+sweep=NAME)", "sweep", arguments)
    say("Workloads (workload=NAME), with their strategies and axes", "bold")
    for path in paths:
        say(f"{path.stem:15} {(ast.get_docstring(parse(path)) or '').partition(chr(10))[0]}", indent=2)
        say(", ".join(strategies[path]), "cyan", indent=18)
        if parameters := catalogue.parameters_as_written(path):
            say(", ".join(f"params.{name}" for name in parameters), "cyan", indent=18)
        if mesh := catalogue.mesh_as_written(path):
            say(", ".join(f"mesh.{name}" for name in mesh), "cyan", indent=18)
    say()
    groups = Groups(arguments.config_dirs)
    for group in groups.own:
        _show_group(group, groups)
    _show_files("Clusters (cluster=NAME)", "cluster", arguments)
    _show_files("Targets for plan (target=NAME)", "target", arguments)
    return 0


def _inspected(path: Path) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="shardsweep-") as copies:
        return inspect_workloads({path: [64]}, Path(copies), {}, _IMPORT_TIMEOUT_S, {path: []})[path.stem].strategies


def _show_group(group: str, groups: Groups) -> None:
    if options := groups.options(group):
        say(f"Files for `build` ({'' if '/' in group else '+'}{group}=NAME)", "bold")
        for name in options:
            path = groups.file(f"{group}/{name}")
            say(f"{name:15} {_first_comment(path) if path else ''}".rstrip(), indent=2)
        say()
    for name in groups.below(group) if group.count("/") < _DEEPEST_GROUP else ():
        _show_group(f"{group}/{name}", groups)


def _first_comment(path: Path) -> str:
    lines = read_text(path).splitlines()
    return next((line[1:].strip() for line in lines if line.startswith("#") and "@package" not in line), "")


def _show_files(title: str, group: str, arguments: CommandLine) -> None:
    say(title, "bold")
    paths = catalogue.config_files(group, arguments.config_dirs)
    for path in sorted(paths, key=lambda path: path.stem.lower()):
        first = next(other for other in paths if other.stem.lower() == path.stem.lower())
        if first == path:
            say(f"{path.stem:15} {_first_comment(path)}".rstrip(), indent=2)
        elif read_text(first) != read_text(path):
            say(f"{path} has the same name; rename it, or give its path.", "yellow", indent=18)
    say()
