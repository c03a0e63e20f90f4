"""Sentences about what fits, for points that were compiled and not run."""

from collections.abc import Sequence

from pipeline.analysis.phrases import GridPhrases, capitalised, on_devices, percent, some
from pipeline.analysis.selection import contender, grouped
from pipeline.results.records import Record, Results, fits, needed_bytes
from pipeline.wording import counted, format_bytes

_MOST_SENTENCES = 10
_MOST_CLAUSES = 6
_TIGHT = 0.95  # of the limit


def fitting_sentences(planned: Sequence[Record]) -> list[str]:
    grid = GridPhrases(planned)
    limited = [point for point in planned if fits(point) is not None]
    unlimited = [point for point in planned if fits(point) is None and needed_bytes(point) is not None]
    # A search keeps no further layout unless it fits.
    sentences = _fit_sentences([p for p in limited if not p["layout"] or p["strategy"] == "found_1"], grid)
    if unlimited:
        sentences.append(_needs(unlimited, grid))
    if unknown := sorted({contender(point) for point in planned if needed_bytes(point) is None}):
        sentences.append(f"The compiler gave no memory figure for {some(unknown)}.")
    return sentences


def limit_sentences(results: Results) -> list[str]:
    """Why the limit is not the GPU's memory."""
    target = results["sweep"]["config"]["target"]
    whole, share = target.get("device_memory_size"), target.get("memory_fraction")
    limit = int(whole * share) if whole and share and share < 1 else None
    if limit is None or all(point["memory"]["limit_bytes"] != limit for point in results["points"]):
        return []
    return [
        f"The limit of {format_bytes(limit)} is the {percent(share)} that JAX takes of the {target['name']}'s "
        f"{format_bytes(whole)}. If your job sets XLA_PYTHON_CLIENT_MEM_FRACTION, give target.memory_fraction that "
        "value; NCCL and the other libraries need some of the rest."
    ]


def _need(point: Record) -> int:
    return needed_bytes(point) or 0


def _fit_sentences(points: list[Record], grid: GridPhrases) -> list[str]:
    # What fits on the fewest devices comes first.
    by_name = grouped(sorted(points, key=lambda p: (not fits(p), p["devices"] if fits(p) else _need(p))), contender)
    alike = grouped(by_name, lambda name: _fit_clauses(by_name[name], grid))
    sentences = [f"{'Each of ' if len(names) > 1 else ''}{some(names)} {clauses}." for clauses, names in alike.items()]
    if len(sentences) > _MOST_SENTENCES:
        left_out = sum(len(names) for names in list(alike.values())[_MOST_SENTENCES - 1 :])
        sentences[_MOST_SENTENCES - 1 :] = [f"The report has {left_out:,} more strategies."]
    return sentences


def _fit_clauses(points: list[Record], grid: GridPhrases) -> str:
    by_size = grouped(sorted(points, key=grid.size_of), grid.size_of)
    deciding = [_fewest_or_closest(group) for group in by_size.values()]
    groups = list(grouped(deciding, lambda point: point["devices"] if fits(point) else None).values())
    clauses = [_fit_clause(group, grid, points) for group in groups[-_MOST_CLAUSES:]]
    return "; it ".join(clauses) + ("; the report has the other sizes" if len(groups) > _MOST_CLAUSES else "")


def _fewest_or_closest(points: list[Record]) -> Record:
    if fitting := [point for point in points if fits(point)]:
        return min(fitting, key=lambda point: (point["devices"], _need(point)))
    return min(points, key=lambda point: (_need(point), -point["devices"]))


def _fit_clause(group: list[Record], grid: GridPhrases, points: list[Record]) -> str:
    sizes = f" {grid.at_sizes({grid.size_of(point) for point in group})}" if len(grid.sizes) > 1 or grid.weak else ""
    sizes = sizes.rstrip()
    point = max(group, key=_need) if fits(group[0]) else min(group, key=_need)
    need, limit = format_bytes(_need(point)), format_bytes(point["memory"]["limit_bytes"] or 0)
    devices = counted(point["devices"], "device")
    if not fits(point):
        closest = f"at best {need} per device, on {devices}; the limit is {limit}"
        return f"does not fit on any device count planned{sizes} ({closest})"
    tight = ", with little to spare" if _need(point) > _TIGHT * (point["memory"]["limit_bytes"] or 0) else ""
    on_host = f", and {format_bytes(held)} on the host" if (held := point["memory"]["host_bytes"]) else ""
    figures = f"{'up to ' if len(group) > 1 else ''}{need} of {limit} per device{tight}{on_host}"
    return f"fits on {devices}{sizes} ({figures}){_fewer(group, points, grid)}"


def _fewer(group: list[Record], points: list[Record], grid: GridPhrases) -> str:
    """What is known of fewer devices, at all of the group's sizes."""
    fewest = group[0]["devices"]
    counts = [{p["devices"] for p in points if grid.size_of(p) == grid.size_of(each)} for each in group]
    below = max((count for count in set.intersection(*counts) if count < fewest), default=None)
    if below is None:
        return ", the fewest planned" if fewest > 1 and any(len(each) > 1 for each in counts) else ""
    is_untried = below < fewest - 1 and not any(below < count < fewest for each in counts for count in each)
    return f" but not on {below:,}" + ", with no count between planned" * is_untried


def _needs(points: list[Record], grid: GridPhrases) -> str:
    largest = max(points, key=lambda point: (grid.size_of(point), point["devices"], point["processes"]))
    cell = [p for p in points if all(p[axis] == largest[axis] for axis in ("size", "devices", "processes"))]
    needs = [f"{format_bytes(_need(point))} with {contender(point)}" for point in sorted(cell, key=_need)]
    where = capitalised(f"{grid.at_sizes({grid.size_of(largest)})} on {on_devices(largest)}".lstrip())
    return f"{where}, a device needs {some(needs, 8)}; there is no limit to hold that against."
