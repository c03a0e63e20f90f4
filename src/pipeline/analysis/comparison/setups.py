"""The versions, flags and hardware that differ between two sweeps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pipeline.analysis.comparison.changes import SetupDifference
from pipeline.results.records import Record, SweepInfo


def setup_differences(old: SweepInfo, new: SweepInfo, pairs: Sequence[tuple[Record, Record]]) -> list[SetupDifference]:
    before, after = _setup(old, (was for was, _ in pairs)), _setup(new, (now for _, now in pairs))
    differences = [SetupDifference(name, before.get(name), after.get(name)) for name in {**before, **after}]
    return [difference for difference in differences if difference.old != difference.new]


def _setup(sweep: SweepInfo, points: Iterable[Record]) -> dict[str, str]:
    """Versions come from both the submitting machine and the workers, which on a cluster can differ."""
    seen: dict[str, set[str]] = defaultdict(set)
    seen["kind of sweep"].add(sweep["verb"])
    if sweep["commit"]:
        seen["commit"].add(sweep["commit"])
    for package, version in sweep["versions"].items():
        seen[package].add(version)
    for name, flags in sweep["xla_flags"].items():
        seen[name if name == "XLA_FLAGS" else f"flags {name}"].add(flags)
    for point in points:
        if (place := point["environment"]) is None:
            continue
        seen["devices"].add(place["device_kind"])
        if point["platform"] == "cpu" and point["time"]:
            seen["CPU cores"].add(str(place["cpu_count"]))
        for package, version in place["versions"].items():
            seen[package].add(version)
        if point["xla_flags"] is None and place["xla_flags"]:
            seen["XLA_FLAGS"].add(place["xla_flags"])
    return {name: ", ".join(sorted(values)) for name, values in seen.items()}
