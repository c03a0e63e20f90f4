"""One look for each strategy, in every chart and in MLflow."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.analysis.selection import by_workload
from pipeline.results.records import Record, Results


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str  # as Matplotlib names it


# From Okabe and Ito's palette, with grey for black, which would vanish in MLflow's dark theme.
_STANDARD = {
    "single": Style("#666666", "s"),
    "jit": Style("#0072B2", "o"),
    "explicit": Style("#56B4E9", "D"),
    "shard_map": Style("#009E73", "^"),
    "pmap": Style("#E69F00", "v"),
    "pmap_unplaced": Style("#D55E00", "X"),
}
# The first is Okabe and Ito's, the others Paul Tol's.
_FURTHER_COLOURS = ("#CC79A7", "#332288", "#DDCC77", "#661100")
_MARKERS = ("P", "*", "<", ">", "p", "h", "d", "o", "s", "^", "v", "D", "X")


def point_styles(results: Results) -> dict[str, Style]:
    """By id, the strategy's. A workload with a single strategy has colours to spare for its meshes."""
    styles = strategy_styles(results)
    return {name: style for points in by_workload(results["points"]).values() for name, style in _own(points, styles)}


def _own(points: Sequence[Record], styles: dict[str, Style]) -> list[tuple[str, Style]]:
    first = styles[points[0]["strategy"]]
    if any(point["strategy"] != points[0]["strategy"] for point in points):
        return [(point["id"], styles[point["strategy"]]) for point in points]
    colours = (*_FURTHER_COLOURS, *(style.colour for style in reversed(_STANDARD.values())))
    looks = [first, *(Style(colour, first.marker) for colour in colours if colour != first.colour)]
    meshes = list(dict.fromkeys(str(point["asked_mesh"]) for point in points))
    return [(point["id"], looks[meshes.index(str(point["asked_mesh"])) % len(looks)]) for point in points]


def strategy_styles(results: Results) -> dict[str, Style]:
    """Strategies that meet in a workload differ in colour while colours last, and in marker after that."""
    workloads: dict[str, set[str]] = defaultdict(set)
    for point in results["points"]:
        workloads[point["strategy"]].add(point["workload"])
    styles: dict[str, Style] = {}
    uses: dict[str, Counter[Style | str]] = defaultdict(Counter)
    for strategy in sorted(workloads, key=lambda name: (name not in _STANDARD, name)):
        company = [uses[workload] for workload in workloads[strategy]]
        style = styles[strategy] = _STANDARD.get(strategy) or _least_used(company)
        for counter in company:
            counter.update((style, style.colour, style.marker))
    return styles


def _least_used(company: list[Counter[Style | str]]) -> Style:
    def uses(look: Style | str) -> int:
        return sum(counter[look] for counter in company)

    colour = min((*_FURTHER_COLOURS, *(style.colour for style in reversed(_STANDARD.values()))), key=uses)
    return Style(colour, min(_MARKERS, key=lambda marker: (uses(Style(colour, marker)), uses(marker))))
