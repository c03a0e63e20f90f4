"""Where in the code the parts of a record come from."""

import itertools
from collections.abc import Iterable

from pipeline.results.records import CodeOrigin, Collective, CollectivePart, Record


def parts_of(collective: Collective) -> list[CollectivePart]:
    """One for a collective that XLA did not merge."""
    return collective["parts"] or [
        CollectivePart(
            source=collective["source"],
            stack=collective["stack"],
            scope=collective["scope"],
            result_bytes=collective["result_bytes"],
            sent_bytes=collective["sent_bytes"],
        )
    ]


def origin_at(record: Record, source: str | None) -> CodeOrigin:
    """With the stack of the largest collective at that line, or else of its buffers."""
    parts = [part for collective in record["collectives"] or [] for part in parts_of(collective)]
    parts.sort(key=lambda part: -(part["result_bytes"] or 0))
    candidates: Iterable[Iterable[CodeOrigin]] = (parts, record["memory"]["at_peak"] or [])
    for origins in candidates:
        if source and (found := [origin for origin in origins if origin["source"] == source]):
            return CodeOrigin(
                source=source, stack=found[0]["stack"], scope=shared_scope(each["scope"] for each in found)
            )
    return CodeOrigin(source=source, stack=[], scope=None)


def lines_of(origin: CodeOrigin) -> list[str]:
    """Its source, and the lines of the helpers that this calls."""
    source, stack = origin["source"], origin["stack"]
    if source is None:
        return []
    return stack[stack.index(source) :] if source in stack else [source]


def shared_scope(scopes: Iterable[str | None]) -> str | None:
    """`block_*/gate` for `block_0/gate` and `block_1/gate`; None if they have nothing in common."""
    names = list({scope or "" for scope in scopes})
    if len(names) <= 1:
        return next(iter(names), None) or None
    start = _common_start(names).partition("*")[0]
    ending = _common_start([name[len(start) :][::-1] for name in names])[::-1]
    ending = "".join(ending.rpartition("*")[2].partition("/")[1:])  # whole names only
    if not start.rpartition("/")[2].endswith(tuple("_-.0123456789")):  # not half a word
        start = "".join(start.rpartition("/")[:2])
    return f"{start}*{ending}" if start or ending else None


def _common_start(texts: list[str]) -> str:
    alike = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in alike)
