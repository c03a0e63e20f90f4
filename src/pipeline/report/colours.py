"""One look for each strategy, in every chart and in MLflow."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from pipeline.sweep.records import Results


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


def strategy_colours(results: Results) -> dict[str, str]:
    return {strategy: style.colour for strategy, style in strategy_styles(results).items()}


def strategy_styles(results: Results) -> dict[str, Style]:
    """Strategies that meet in a workload differ in colour while colours last, and in marker after that."""
    by_workload: dict[str, set[str]] = defaultdict(set)
    for point in results["points"]:
        by_workload[point["workload"]].add(point["strategy"])
    rivals: dict[str, set[str]] = defaultdict(set)
    for strategies in by_workload.values():
        for strategy in strategies:
            rivals[strategy] |= strategies

    styles = {name: style for name, style in _STANDARD.items() if name in rivals}
    colours = [*_FURTHER_COLOURS, *(style.colour for style in reversed(_STANDARD.values()))]
    for strategy in sorted(rivals.keys() - styles.keys()):
        taken = [styles[rival] for rival in rivals[strategy] if rival in styles]
        colour_uses = Counter(style.colour for style in taken)
        marker_uses = Counter(style.marker for style in taken)
        pairs = set(taken)
        colour = min(colours, key=lambda c: colour_uses[c])
        marker = min(_MARKERS, key=lambda m: (Style(colour, m) in pairs, marker_uses[m]))
        styles[strategy] = Style(colour, marker)
    return styles
