"""Seconds until help, a listing or an error, beside the import of JAX and MLflow: python benchmarks/startup.py"""

import statistics
import sys
import tempfile

from harness import PIPELINE, Figure, report, wall_s

COMMANDS = {"--help": 0, "list": 0, "+devcies=2": 2, "workload=loss size=1.5": 2, "+sweep=qiuck": 2}


def median_s(command, status=0):
    with tempfile.TemporaryDirectory() as scratch:
        return statistics.median(wall_s(command, scratch, status) for _ in range(5))


def figures():
    imports = median_s([sys.executable, "-c", "import jax, mlflow"])
    for arguments, status in COMMANDS.items():
        seconds = median_s([*PIPELINE, *arguments.split()], status)
        yield Figure(f"{arguments}: seconds", seconds, "<", 1, f"{seconds / imports:.2f} of importing JAX and MLflow")


if __name__ == "__main__":
    sys.exit(report(figures()))
