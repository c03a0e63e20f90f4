"""What pyproject.toml asks of a user's environment."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imported_libraries():
    names = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - {"pipeline", *sys.stdlib_module_names}


def test_every_import_is_declared_with_a_floor():
    floors = set(re.findall(r"^([\w-]+)>=", "\n".join(PROJECT["dependencies"]), re.M))
    owners = importlib.metadata.packages_distributions()
    assert [name for name in imported_libraries() if floors.isdisjoint(map(str.lower, owners[name]))] == []


def test_nothing_is_required_without_a_reason():
    owners = importlib.metadata.packages_distributions()
    imported = {owner.lower() for name in imported_libraries() for owner in owners[name]}
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    unexplained = {found[1] for line in lines if (found := re.fullmatch(r' +"([\w-]+)>=[^"]*",', line))}
    assert unexplained - imported == set()
