import ast
import doctest
import sys
from pathlib import Path

from pipeline import ops

ROOT = Path(__file__).parents[2]


def test_the_examples_in_the_reference_print_what_it_says():
    failed, attempted = doctest.testfile(str(ROOT / "docs" / "ops.md"), module_relative=False)
    assert attempted
    assert not failed


def test_the_library_imports_only_public_jax_numpy_and_the_standard_library():
    imported = set()
    for path in Path(ops.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    outside = {name for name in imported if not name.startswith("pipeline.ops.")}
    assert {name.split(".")[0] for name in outside} - sys.stdlib_module_names == {"jax", "numpy"}
    assert not [name for name in outside if "._" in name]
