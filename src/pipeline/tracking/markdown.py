"""Descriptions are Markdown, in which a user's text must stay text."""

import re

from pipeline.tracking.runs import fitted

# As few as will do, since scripts read descriptions too. Within a word, "_" marks nothing.
_MARKS = re.compile(r"[\\`*~]|\](?=\s*[(\[:])|(?<![^\W_])_|_(?![^\W_])|^[#+>-]")
# The renderer knows no backslash for these. The colons of x[a:b:c] would make an emoji.
_ENTITIES = re.compile(r"<|&(?=#?\w+;)|:(?=[\w+-]+:)|(?<!\S)@(?=\w)")
_LONGEST_DESCRIPTION = 7800
_WIDTH, _WIDEST_CELL = 88, 32  # characters, on a laptop
_MORE = "The artifacts hold the rest."


def text(words: str, limit: int = 1500) -> str:
    line = fitted(" ".join(words.split()), limit)
    return _ENTITIES.sub(lambda match: f"&#{ord(match[0])};", _MARKS.sub(r"\\\g<0>", line))


def code(lines: str, limit: int = 2500) -> str:
    """The end of `lines`, where a traceback names its error. A long line is folded, or it would widen the page."""
    kept = lines.strip("\n") if len(lines) <= limit else "…" + lines[-limit:].rstrip("\n")
    folded = (line[start : start + _WIDTH] for line in kept.splitlines() for start in range(0, len(line) or 1, _WIDTH))
    return "\n".join(f"    {line}" for line in folded)


def table(headings: list[str], rows: list[list[str]], left: list[bool]) -> str:
    """In fixed width, since the UI leaves no room between the cells of a real table."""
    cells = [[_shortened(" ".join(fitted(cell, 200).split())) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(c.ljust(w) if is_left else c.rjust(w) for c, w, is_left in zip(row, widths, left, strict=True))
        for row in cells
    )
    return "\n".join(
        f"    {line if len(line.rstrip()) <= _WIDTH else line[: _WIDTH - 1] + '…'}".rstrip() for line in lines
    )


def _shortened(cell: str) -> str:
    """The end of a path says most."""
    return (
        cell
        if len(cell) <= _WIDEST_CELL
        else f"…{cell[1 - _WIDEST_CELL :]}"
        if " " not in cell
        else f"{cell[: _WIDEST_CELL - 1]}…"
    )


def description(paragraphs: list[str]) -> str:
    """As many whole paragraphs as a tag has room for."""
    size = 0
    for count, paragraph in enumerate(paragraphs):
        size += len(paragraph.encode(errors="backslashreplace")) + 2
        if size > _LONGEST_DESCRIPTION:
            return "\n\n".join([*paragraphs[:count], _MORE])
    return "\n\n".join(paragraphs)
