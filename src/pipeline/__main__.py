"""python -m pipeline, or shardsweep: [VERB] [KEY=VALUE ...] [-- python SCRIPT ...]"""

import gc
import sys
from pathlib import Path

from pipeline.cli.main import main


def run() -> int:
    status = main(sys.argv[1:])
    gc.freeze()  # a last collection among MLflow's objects would take a second
    return status


def tool() -> int:
    """With the current folder on the path, as under `python -m`."""
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd())
    return run()


if __name__ == "__main__":
    sys.exit(run())
