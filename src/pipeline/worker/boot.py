"""What the user's own Python runs for a script's point: PYTHON boot.py ASSIGNMENT LIFELINE, both open files.

It loads Shardsweep by its path, so that nothing that is installed beside it can be imported. With no arguments it
only tells whether this Python will do, and with `gpu` whether it can also compile for one.
It must parse in any Python 3.
"""

import os
import sys

OLDEST_PYTHON, OLDEST_JAX = (3, 11), (0, 10, 2)
UNFIT_EXIT = 78  # EX_CONFIG


def obstacle() -> str:
    """Continues a sentence about the interpreter."""
    if sys.version_info < OLDEST_PYTHON:
        return "is Python {}.{}, and Shardsweep needs {}.{} or newer".format(*(sys.version_info[:2] + OLDEST_PYTHON))
    import importlib.metadata
    import importlib.util
    import re

    if importlib.util.find_spec("jax") is None:
        return "has no JAX; name the Python with which the script runs"
    try:
        version = importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:  # a checkout
        return ""
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_JAX:
        return "has JAX {}, and Shardsweep needs {}.{}.{} or newer".format(version, *OLDEST_JAX)
    return ""


def gpu_obstacle() -> str:
    load_package()
    from pipeline.targets.compiler import command_to_install

    command = command_to_install()
    return "lacks the GPU compiler for its JAX, which needs no GPU or driver; run `" + command + "`" if command else ""


def load_package() -> None:
    import importlib.util
    from pathlib import Path

    spec = importlib.util.spec_from_file_location("pipeline", Path(__file__).parents[1] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["pipeline"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # this file's folder
    problem = obstacle() or (gpu_obstacle() if sys.argv[1:] == ["gpu"] else "")
    if problem:
        sys.stderr.write(sys.executable + " " + problem + ".\n")
        sys.stderr.flush()
        os._exit(UNFIT_EXIT)
    if sys.argv[2:]:
        load_package()
        from pipeline.worker.script import main

        main(int(sys.argv[1]), int(sys.argv[2]))
