"""The import rules of docs/architecture.md."""

import re
import subprocess
import sys

import pytest

from pipeline.resources import PACKAGE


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
    users = [path.name for path in PACKAGE.rglob("*.py") if re.search(r"jax(lib)?(\.| import )_", path.read_text())]
    assert users == ["private_jax.py"]
