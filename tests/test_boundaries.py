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
    "private_jax": (set(), {*JAX, "jaxlib"}),
    "results": ({"config"}, {"yaml", "msgspec", "psutil"}),
    "targets": ({"results"}, set()),
    "ops": (set(), JAX),
    "hlo": ({"results"}, JAX),
    "cost": ({"results", "targets", "hlo"}, set()),
    "analysis": ({"results", "targets", "hlo", "findings"}, set()),
    "program": ({"private_jax", "results", "targets"}, JAX),
    "runtime": ({"private_jax", "results", "targets", "program", "hlo"}, JAX),
    "numerics": ({"results", "program", "runtime", "hlo"}, JAX),
    "localize": ({"results", "program", "runtime", "hlo", "numerics"}, JAX),
    "findings": ({"results", "program", "runtime", "hlo", "cost", "analysis"}, JAX),
    "engine": (ENGINE, JAX),
    "layouts": ({*ENGINE, "private_jax", "engine", "frontends"}, JAX),
    "frontends": ({*ENGINE, "private_jax", "engine", "layouts"}, JAX),
    "config": ({"results", "targets"}, {"hydra", "omegaconf", "yaml"}),
    "worker": ({*ENGINE, "private_jax", "engine", "layouts", "frontends"}, JAX),
    "launch": ({"results", "config"}, {"submitit", "psutil"}),
    "report": ({"results", "analysis", "findings"}, {"matplotlib", "numpy", "jinja2", "markupsafe"}),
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


def test_private_jax_is_used_in_one_place():
    users = [
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if re.search(r"jax(lib)?(\.| import )_(?!_)", path.read_text())
    ]
    assert set(users) == {"private_jax"}
