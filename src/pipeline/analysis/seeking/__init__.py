"""`size=max` and `devices=min`: which point to plan next. It follows from the records alone, so a sweep can resume."""

from collections.abc import Callable

from pipeline.analysis.seeking.brackets import Bracket, best_layout, brackets, stepping_stones
from pipeline.analysis.seeking.counts import next_count
from pipeline.analysis.seeking.sizes import next_size

__all__ = ["Bracket", "best_layout", "brackets", "next_value", "stepping_stones"]

_MOST_REFUSALS = 4


def next_value(bracket: Bracket, is_allowed: Callable[[int], bool], gpus_per_node: int) -> int | None:
    """None once there is nothing more to plan, and while a point is pending."""
    is_known = len(bracket.planned) + len(bracket.refused) == len(bracket.values)
    if not is_known or len(bracket.refused) >= _MOST_REFUSALS:
        return None
    return next_size(bracket, is_allowed) if bracket.axis == "size" else next_count(bracket, is_allowed, gpus_per_node)
