"""How often the verdict and the line are right, on generated sharded programs and one mutant of each.

    python benchmarks/mutants.py [--count 500] [--first 0] [--shard 0/1] [--keep FOLDER]

Each seed gives a right program and a mutant, and both go through `pipeline.check` with default settings. A mutant that
leaves the function as it is counts as a right program. Exits 1 on a false alarm, a missed fault, or fewer than 90% of
right lines.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jax

# Most of the time is LLVM's, and its optimizations have no part in how a program is partitioned.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import mutants  # noqa: E402

RATES = {
    "False alarms": "right wrong",
    "Faults missed": "fault ok",
    "Right line": "line right",
    "Edits that fail when pasted": "edit wrong",
}
SEEDS_BETWEEN_CLEARINGS = 25  # JAX keeps every compiled program


def outcomes(seed: int, folder: Path) -> list[str]:
    sample, started = mutants.sample(seed), time.monotonic()
    right, mutant = (
        mutants.checked(text, folder / f"{name}_{seed}.py", has_reference=sample.has_reference)
        for name, text in (("right", sample.right), ("mutant", sample.mutant))
    )
    found = [f"right {right['status']}", f"{'fault' if sample.changes_function else 'right'} {mutant['status']}"]
    line = mutants.line_named(mutant)
    if found[1] == "fault wrong":
        holds = mutants.edit_holds(sample, mutant)
        # A sum that is missing can be taken at several lines, of which only the mutated one counts as right.
        found.append(
            "line right" if line in sample.lines else "line other, with a right edit" if holds else "line wrong"
        )
        found += [] if holds is None else ["edit right" if holds else "edit wrong"]
    facts = [sample.kind, sample.dtype, "fresh" if sample.fresh else "trained", *["reference"] * sample.has_reference]
    print(
        f"{seed:>5} {' '.join(facts)}, {sample.mutation.kind} at {sample.mutation.line}: {', '.join(found)}"
        f"{f' ({line})' if line else ''}, {time.monotonic() - started:.1f} s",
        flush=True,
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=500, help="of seeds")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--shard", default="0/1", help="I/N takes the I-th of N parts of the seeds, from 0")
    parser.add_argument("--seeds", type=int, nargs="+", help="just these")
    parser.add_argument("--keep", type=Path, help="a folder for the programs, each a workload")
    options = parser.parse_args()
    part, parts = map(int, options.shard.split("/"))
    start, stop = (options.first + options.count * each // parts for each in (part, part + 1))
    seeds: dict[str, list[int]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        for number, seed in enumerate(options.seeds or range(start, stop), 1):
            for outcome in outcomes(seed, folder):
                seeds[outcome].append(seed)
            if number % SEEDS_BETWEEN_CLEARINGS == 0:
                jax.clear_caches()

    def total(kind: str) -> int:
        return sum(len(found) for outcome, found in seeds.items() if outcome.startswith(kind))

    for label, outcome in RATES.items():
        kind = outcome.split()[0]
        count, unchecked = len(seeds[outcome]), len(seeds[f"{kind} unchecked"])
        apart = f"; {unchecked} unchecked" * (kind in ("right", "fault"))
        print(f"{label}: {count} of {total(kind)} ({count / max(1, total(kind)):.1%}){apart}")
    for outcome, found in sorted(seeds.items()):
        if found and outcome not in ("right ok", "fault wrong", "line right", "edit right"):
            print(f"{outcome}: seeds {' '.join(map(str, found))}")
    sys.exit(bool(seeds["right wrong"] or seeds["fault ok"]) or len(seeds["line right"]) < 0.9 * total("line"))


if __name__ == "__main__":
    main()
