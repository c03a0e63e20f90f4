"""The collectives that a point did not have before."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from pipeline.analysis.comparison.changes import PointChange
from pipeline.analysis.selection import grouped
from pipeline.results.records import Collective, Record
from pipeline.wording import counted, listed

_MOST_SHAPES = 3


class _Carried(NamedTuple):
    """One array in a collective. The compiler may merge collectives or separate them, and these stay as they are."""

    kind: str
    source: str | None
    axes: tuple[str, ...]
    shape: tuple[int, ...]


# Lines move with every edit, and shapes with some, so each is tried without the other.
_LIKENESSES: tuple[Callable[[_Carried], Hashable], ...] = (
    lambda array: array,
    lambda array: (array.kind, array.axes, array.shape),
    lambda array: (array.kind, array.source),
    lambda array: (array.kind, array.axes),
)


def new_collectives(old: list[Collective], new: Record) -> Iterator[PointChange]:
    before, after = _carried(old), _carried(new["collectives"] or [])
    for likeness in _LIKENESSES:
        before, after = _unmatched(before, after, likeness), _unmatched(after, before, likeness)
    for (kind, source, axes), arrays in grouped(after, lambda array: array[:3]).items():
        shapes = listed(list(array.shape) for array in arrays)
        what = shapes if len(arrays) <= _MOST_SHAPES else counted(len(arrays), "array")
        along = f" along {listed(axes)}" if axes else ""
        yield PointChange("collective", new, f"{kind} of {what}{along} at {source or 'no line of yours'}", kind)


def _carried(collectives: list[Collective]) -> list[_Carried]:
    return [
        _Carried(each["kind"], each["source"], tuple(each["mesh_axes"] or ()), tuple(shape))
        for each in collectives
        # The CPU's all-to-all returns one array as a piece for each device.
        for shape in (each["result_shapes"][:1] if each["kind"] == "all-to-all" else each["result_shapes"]) or [[]]
    ]


def _unmatched(
    ours: list[_Carried], theirs: list[_Carried], likeness: Callable[[_Carried], Hashable]
) -> list[_Carried]:
    available, left = Counter(map(likeness, theirs)), []
    for array in ours:
        available[likeness(array)] -= 1
        if available[likeness(array)] < 0:
            left.append(array)
    return left
