"""The import rules of docs/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest

from pipeline.resources import PACKAGE

JAX = {"jax", "numpy"}
ENGINE = {"results", "targets", "program", "runtime", "hlo", "cost", "numerics", "localize", "analysis", "findings"}
SWEEP = {"results", "targets", "analysis", "findings", "config", "launch", "report", "tracking"}
UNDER_MLFLOW = {"fastapi", "requests", "sqlalchemy", "starlette", "urllib3", "uvicorn", "yaml"}
# For each package: the others that it may import, and the libraries.
PACKAGES = {
    "results": ({"config"}, {"yaml", "msgspec"}),
    "targets": ({"results"}, set()),
    "ops": (set(), JAX),
    "hlo": ({"results"}, JAX),
    "cost": ({"results", "targets", "hlo"}, set()),
    "analysis": ({"results", "targets", "hlo", "findings"}, set()),
    "program": ({*ENGINE, "frontends"}, JAX),
    "runtime": ({*ENGINE, "frontends"}, JAX),
    "numerics": ({*ENGINE, "frontends"}, JAX),
    "localize": ({*ENGINE, "frontends"}, JAX),
    "findings": ({*ENGINE, "frontends"}, JAX),
    "engine": ({*ENGINE, "frontends"}, JAX),
    "layouts": ({*ENGINE, "engine", "frontends"}, JAX),
    "frontends": ({*ENGINE, "engine", "layouts"}, JAX),
    "config": ({"results", "targets"}, {"hydra", "omegaconf", "yaml"}),
    "worker": ({*ENGINE, "engine", "layouts", "frontends"}, {*JAX, "psutil"}),
    "launch": ({"results", "config"}, {"submitit", "psutil"}),
    "report": ({"results", "analysis", "findings"}, {"matplotlib", "jinja2", "markupsafe"}),
    "tracking": ({"results", "analysis", "report"}, {"mlflow", "filelock", *UNDER_MLFLOW}),
    "sweep": (SWEEP, {"filelock"}),
    "cli": ({*SWEEP, "sweep", "frontends"}, {"rich"}),
}


def imports_of(package):
    for path in (PACKAGE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (f"{start}{alias.name}".split(".") for alias in node.names)


def test_every_package_is_in_the_table():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(PACKAGES)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_the_table_allows(package):
    packages, libraries = PACKAGES[package]
    names = list(imports_of(package))
    assert {name[1] for name in names if name[0] == "pipeline"} & set(PACKAGES) <= {package, *packages}
    assert {name[0] for name in names} - {"pipeline", *sys.stdlib_module_names} <= libraries


@pytest.mark.parametrize(
    ("modules", "barred"),
    [
        ("pipeline.worker.__main__, pipeline.worker.batch", {"mlflow", "hydra", "matplotlib"}),
        ("pipeline.launch.shepherd", {"jax", "mlflow", "hydra"}),
        ("pipeline.cli.start, pipeline.cli.drive, pipeline.cli.manage, pipeline.cli.finish", {"jax", "mlflow"}),
    ],
)
def test_a_process_imports_only_what_it_needs(modules, barred):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert barred & set(loaded.split()) == set()


def test_private_jax_is_used_in_one_module():
    users = [
        path.name for path in PACKAGE.rglob("*.py") if re.search(r"jax(lib)?(\.| import )_(?!_)", path.read_text())
    ]
    assert users == ["private_jax.py"]
