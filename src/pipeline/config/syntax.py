"""Lists, mappings and quotes in a typed value: Hydra's grammar, without its demand for quotes around = , : and accents.

A ValueError's text continues a sentence about the value.
"""

import re
from collections.abc import Iterator

_QUOTES = "'\""
_CLOSER = {"[": "]", "(": ")", "{": "}"}
_ENTRY = re.compile(r"""('[^']*'|"[^"]*"|(?!--)[^:=\[\]{}()'"]+?)\s*:(.*)""", re.S)


class Quoted(str):
    """Text that stood in quotes, so that it is neither a number nor several values."""


def parse_value(text: str) -> object:
    """null, a list, a mapping, or else text, which the key's own reader makes a number where it wants one."""
    text = text.strip()
    if text.lower() == "null":
        return None
    if _is_enclosed(text, "["):
        return [parse_value(piece) for piece in split_pieces(text[1:-1])]
    if _is_enclosed(text, "{"):
        return {name: parse_value(value) for name, value in _entries(text[1:-1]).items()}
    return _plain(text)


def split_items(value: object) -> list[object]:
    """The items of a list, or of text such as `a,b`, `[a, "b, c"]` or `choice(a,b)`. Anything else is one item."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [value]
    items: list[object] = []
    for piece in split_pieces(value):
        group = re.sub(r"^choice\s*(?=\()", "", piece, flags=re.I)
        items += split_items(group[1:-1]) if _is_enclosed(group, "[({") else [_plain(piece)]
    return items


def split_words(value: object) -> list[str]:
    """As `split_items`, for items that hold no comma or quote, so that it does not matter how they were grouped.

    YAML cuts `[range(1,5), 8]` at both commas, and a shell may or may not have removed the quotes of '1,2'.
    """
    return [str(item) for item in split_items(re.sub(r"['\"]", "", as_typed(value)))]


def as_typed(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{as_typed(item)}" for name, item in value.items()) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def unmarked(value: object) -> object:
    """With plain text for Quoted, which OmegaConf does not take."""
    if isinstance(value, dict):
        return {str(name): unmarked(item) for name, item in value.items()}
    if isinstance(value, list):
        return [unmarked(item) for item in value]
    return str(value) if isinstance(value, Quoted) else value


def _entries(text: str) -> dict[str, str]:
    entries: dict[str, str] = {}
    for piece in split_pieces(text):
        if not (entry := _ENTRY.fullmatch(piece)):
            raise ValueError("must be a mapping such as {name: value, other: [1, 2]}")
        if (name := _plain(entry[1])) in entries:
            raise ValueError(f"gives '{name}' twice")
        entries[name] = entry[2]
    return entries


def split_pieces(text: str) -> list[str]:
    commas = [position for position in _outer_positions(text) if text[position] == ","]
    pieces = (text[start + 1 : stop].strip() for start, stop in zip([-1, *commas], [*commas, len(text)], strict=True))
    return [piece for piece in pieces if piece]


def _is_enclosed(text: str, openers: str) -> bool:
    """Whether the first character opens what the last one closes, which is not so in `[1],[2]`."""
    return len(text) > 1 and text[0] in openers and next(_outer_positions(text), None) == len(text) - 1


def _outer_positions(text: str) -> Iterator[int]:
    """Of the characters after which no bracket or quote is open."""
    awaited, previous, escaped = list[str](), ",", False
    for position, character in enumerate(text):
        if escaped or character == "\\":
            escaped, previous = not escaped, "\\"
            continue
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif not (awaited and awaited[-1] in _QUOTES):
            if character in _QUOTES and previous in ",:[({":  # elsewhere it is an apostrophe
                awaited.append(character)
            elif character in _CLOSER:
                awaited.append(_CLOSER[character])
        if not awaited:
            yield position
        if not character.isspace():
            previous = character


def _plain(text: str) -> str:
    if _is_enclosed(text, _QUOTES):
        return Quoted(text[1:-1].replace("\\" + text[0], text[0]))
    return re.sub(r"\\([ ,=:()\[\]])", r"\1", text)
