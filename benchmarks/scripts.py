"""The CPU time of a script's whole check, with the report and MLflow, against the script's own for three steps.

    python benchmarks/scripts.py [maxtext] [keras]

It installs each library as `make scripts` does.
"""

import sys
import tempfile
from pathlib import Path

import psutil
from harness import PIPELINE, points_in, ratio, report, wall_s

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from public.libraries import HERE, MAXTEXT, maxtext_command, python_of


def cpu_s(command, cwd):
    """Of the whole machine, so that processes that nobody waits for count too."""
    before = psutil.cpu_times()
    wall_s(command, cwd)
    after = psutil.cpu_times()
    return sum(getattr(after, kind) - getattr(before, kind) for kind in ("user", "nice", "system"))


def figures(names):
    for name in names or ("maxtext", "keras"):
        with tempfile.TemporaryDirectory() as scratch:
            if name == "maxtext":
                command = [python_of(name), *maxtext_command(scratch, MAXTEXT.replace("steps=20", "steps=3"))]
            else:
                command = [python_of(name), HERE / "programs/keras_gemma.py"]  # whose data make three steps
            own = cpu_s(["env", "JAX_NUM_CPU_DEVICES=4", *command], scratch)
            ours = cpu_s([*PIPELINE, "devices=4", "out=out", "--", *command], scratch)
            if points_in(Path(scratch, "out"))[0]["status"] != "ok":
                sys.exit(f"{name} is not ok")
        yield ratio(f"{name}: the check / three steps of its own", ours, own, "<", 3)


if __name__ == "__main__":
    sys.exit(report(figures(sys.argv[1:])))
