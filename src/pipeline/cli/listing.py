"""The verb `list`."""

import ast
import tempfile
from pathlib import Path

from pipeline.cli.arguments import Arguments
from pipeline.cli.terminal import say
from pipeline.errors import UsageError
from pipeline.launch.inspection import inspect_workloads, parse, strategies_as_written
from pipeline.sweep import catalogue

_IMPORT_TIMEOUT_S = 120


def verb_list(arguments: Arguments) -> int:
    """`list workload=my.py` shows a user's own workloads in place of the built-in ones."""
    own = []
    for override in arguments.overrides:
        key, _, names = override.lstrip("+").partition("=")
        if key != "workload":
            raise UsageError(f"list takes no '{key}'; it takes workload=FILE and --config-dir.")
        own += [catalogue.find_workload(name, [Path.cwd()]) for name in names.strip("[]").split(",")]
    _show_files("Sweeps (+sweep=NAME)", "sweep", arguments)
    say("Workloads (workload=NAME), with their strategies", "bold")
    for path in own or catalogue.built_in_workloads().values():
        module = parse(path)
        strategies = (None if own else strategies_as_written(module)) or _inspected(path)
        say(f"{path.stem:15} {(ast.get_docstring(module) or '').partition(chr(10))[0]}", indent=2)
        say(", ".join(strategies), "cyan", indent=18)
    say()
    _show_files("Clusters (cluster=NAME)", "cluster", arguments)
    _show_files("Targets for plan (target=NAME)", "target", arguments)
    return 0


def _inspected(path: Path) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="shardsweep-") as copies:
        return inspect_workloads({path: [64]}, Path(copies), {}, _IMPORT_TIMEOUT_S)[path.stem].strategies


def _show_files(title: str, group: str, arguments: Arguments) -> None:
    say(title, "bold")
    for name, path in sorted(catalogue.config_files(group, arguments.config_dirs).items()):
        lines = path.read_text("utf-8-sig", "replace").splitlines()
        comments = [line[1:].strip() for line in lines if line.startswith("#") and "@package" not in line]
        say(f"{name:15} {comments[0] if comments else ''}", indent=2)
    say()
