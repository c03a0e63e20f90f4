"""Points with other parameters solve other problems, so each set of parameters gets sentences of its own."""

from collections.abc import Callable, Sequence

from pipeline.analysis.selection import by_parameters
from pipeline.results.records import Record
from pipeline.wording import counted

_MOST_SETS = 4


def per_parameters(points: Sequence[Record], sentences_of: Callable[[Sequence[Record]], list[str]]) -> list[str]:
    """Said once if they are the same for every set, and else for each after 'With params.seq=1024:'."""
    said = {label: sentences_of(group) for label, group in by_parameters(points).items()}
    first, *others = said.values()
    if all(sentences == first for sentences in others):
        return first
    own = [f"With {label}: {' '.join(sentences)}" for label, sentences in said.items() if sentences]
    if len(own) > _MOST_SETS:
        own[_MOST_SETS - 1 :] = [f"The table has {counted(len(own) - _MOST_SETS + 1, 'more set')} of parameters."]
    return own
