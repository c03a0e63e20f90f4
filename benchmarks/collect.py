"""How long `collect` takes, whether it grows linearly in time and memory, and whether a repeat logs anything again.

    python benchmarks/collect.py [--points 1000 10000] [--keep DIR]

Measuring 10,000 points would take hours. So this runs a real sweep of 10, and copies its records and programs to
further sizes. Each folder is collected twice through the command line, into a fresh SQLite database. The cost of the
10 points, which is mostly start-up, is taken off before the ratios. Exits 1 if a target is missed.
"""

import argparse
import dataclasses
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import PIPELINE, Figure, report

from pipeline.results.files import write_atomically, write_json
from pipeline.results.folder import SweepFolder

SEED = ("workload=loss", "strategy=[jit,explicit,shard_map,pmap,pmap_unplaced]", "devices=[1,2]", "size=1024")
SEED_POINTS = 10
MOST_S_PER_1000 = 60  # MLflow's client takes several transactions for each run
MOST_OVER_LINEAR = 1.5


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mib: float  # of the largest process


def enlarge(seed: SweepFolder, path: Path, count: int) -> None:
    copies = [
        (point, dataclasses.replace(point, size=point.size * multiple))
        for multiple in range(1, count // SEED_POINTS + 1)
        for point in seed.manifest.points
    ]
    folder = SweepFolder(path)
    folder.create(dataclasses.replace(seed.manifest, points=[copy for _, copy in copies]), seed.source)
    for point, copy in copies:
        record = seed.read_record(point.id)
        assert record and record["check"], f"{point} did not run"
        record |= {"id": copy.id, "size": copy.size, "check": record["check"] | {"size": copy.size}}
        write_json(path / "points" / f"{copy.id}.json", record, durable=False)
        program = (seed.path / "programs" / f"{point.id}.txt").read_text()
        write_atomically(path / "programs" / f"{copy.id}.txt", program, durable=False)


def collect(folder: Path, database: Path) -> Cost:
    start = time.perf_counter()
    command = [*PIPELINE, "collect", str(folder), f"tracking.uri=sqlite:///{database}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"collect {folder} exited with {os.waitstatus_to_exitcode(status)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 2**20)


def logged(database: Path) -> tuple[str, dict[Path, int]]:
    """The database's bytes, and when each artifact was written."""
    with database.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    artifacts = database.with_name(f"{database.stem}-artifacts").rglob("*")
    return digest, {path: path.stat().st_mtime_ns for path in artifacts}


def measure(root: Path, counts: list[int]) -> Iterator[Figure]:
    seed = [*PIPELINE, *SEED, "timing.samples=30", "tracking.uri=none", f"out={root / 'seed'}"]
    subprocess.run(seed, stdout=subprocess.DEVNULL, check=True)
    costs: dict[str, dict[int, Cost]] = {"first": {}, "repeat": {}}
    for count in (SEED_POINTS, *counts):
        folder, database = root / str(count), root / f"{count}.db"
        enlarge(SweepFolder(root / "seed"), folder, count)
        costs["first"][count] = collect(folder, database)
        before = logged(database)
        costs["repeat"][count] = collect(folder, database)
        for label, by_count in costs.items():
            cost = by_count[count]
            figures = f"{cost.wall_s:6.1f} s, {cost.cpu_s:6.1f} s of CPU, {cost.peak_mib:5.0f} MiB"
            print(f"{count:>7,} points, {label:<6} {figures}", flush=True)
        yield Figure(f"repeats of {count:,} points that logged again", logged(database) != before, "<", 1)
        if count == 1000:
            yield Figure("seconds for 1,000 points", costs["first"][count].wall_s, "<", MOST_S_PER_1000)
    small, large = counts
    linear = (large - SEED_POINTS) / (small - SEED_POINTS)
    for label, by_count in costs.items():
        for name in ("cpu_s", "peak_mib"):
            base, low, high = (getattr(by_count[count], name) for count in (SEED_POINTS, small, large))
            growth = (high - base) / max(low - base, 0.05 * base)
            yield Figure(
                f"{label}: growth of {name} over linear", growth / linear, "<", MOST_OVER_LINEAR, f"{growth:.1f}x"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, nargs=2, default=[1000, 10_000], help="two multiples of 10")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the sweeps and databases")
    options = parser.parse_args()
    small, large = options.points
    if not SEED_POINTS < small < large or small % SEED_POINTS or large % SEED_POINTS:
        parser.error("--points takes two multiples of 10 above 10, the smaller first")
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(measure((options.keep or Path(scratch)).resolve(), options.points)))


if __name__ == "__main__":
    main()
