"""Numbers, lists and ranges as people type them. A ValueError's text continues a sentence about the value."""

import re
from fractions import Fraction

MAX_POINTS = 100_000
_LARGEST = 2**63 - 1

_NUMBER = re.compile(r"([+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s*([kmgt]i?)?", re.I | re.A)
_POWER = re.compile(r"(\d{1,6})\s*(?:\*\*|\^)\s*(\d{1,3})", re.A)
_RANGE = re.compile(r"(range|geom)\s*\((.*)\)", re.I | re.S)
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})*,0\d\d(,\d{3})*")
_CLOSER = {"[": "]", "(": ")", "{": "}"}


def parse_count(value: object) -> int:
    """A positive whole number: 1e6, 1_000_000, 2**20, 64k, 64Ki, 1M or 3*2**10."""
    number = _number(value)
    if number.denominator != 1 or number < 1:
        raise ValueError("is not a positive whole number")
    if number > _LARGEST:
        raise ValueError("is too large")
    return int(number)


def parse_bytes(value: object) -> int:
    """A count that may end in B: 80GB, 40GiB."""
    return parse_count(re.sub(r"\s*[bB]$", "", value.strip()) if isinstance(value, str) else value)


def parse_counts(value: object) -> list[int]:
    """One count or several, each once: 1,2,4 or [1,2,4], range(1,5), geom(1k,1M,10)."""
    if isinstance(value, str) and _THOUSANDS.fullmatch(value.strip()):
        raise ValueError(f"could be one number or several; write {value.strip().replace(',', '_')} for one")
    counts: list[int] = []
    for item in split_items(value):
        call = _RANGE.fullmatch(item) if isinstance(item, str) else None
        if call is None:
            counts.append(parse_count(item))
        else:
            expand = _arithmetic if call[1].lower() == "range" else _geometric
            counts.extend(expand(split_items(call[2])))
    return list(dict.fromkeys(counts))


def split_items(value: object) -> list[object]:
    """The items of a list, or of text such as `a,b` or `[a, "b, c"]`. Anything else is one item."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    return [_unquoted(item) for item in _split_at_commas(text) if item]


def _split_at_commas(text: str) -> list[str]:
    items, awaited = [""], list[str]()
    for character in text:
        quoted = bool(awaited) and awaited[-1] in "'\""
        if character == "," and not awaited:
            items.append("")
            continue
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif character in "'\"" and not items[-1].strip():  # elsewhere it is an apostrophe
            awaited.append(character)
        elif character in _CLOSER and not quoted:
            awaited.append(_CLOSER[character])
        items[-1] += character
    return [item.strip() for item in items]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _number(value: object) -> Fraction:
    product = Fraction(1)
    for factor in re.split(r"(?<!\*)\*(?!\*)", str(value)):
        if power := _POWER.fullmatch(factor.strip()):
            product *= int(power[1]) ** int(power[2])
        elif number := _NUMBER.fullmatch(factor.strip()):
            suffix = (number[2] or "").lower()
            unit = (1024 if suffix.endswith("i") else 1000) ** ("kmgt".index(suffix[0]) + 1) if suffix else 1
            product *= Fraction(number[1].replace("_", "")) * unit
        else:
            raise ValueError("is not a number such as 4096, 1e6, 2**20, 64k or 64Ki")
    return product


def _arithmetic(arguments: list[object]) -> list[int]:
    if len(arguments) not in (2, 3):
        raise ValueError("needs range(start, stop) or range(start, stop, step)")
    values = range(*map(parse_count, arguments))
    _refuse_long(len(values))
    return list(values)


def _geometric(arguments: list[object]) -> list[int]:
    """From the first value up to and including the last, by a factor that is 2 unless given."""
    if len(arguments) not in (2, 3):
        raise ValueError("needs geom(first, last) or geom(first, last, factor)")
    first, last = map(parse_count, arguments[:2])
    factor = _number(arguments[2]) if len(arguments) == 3 else Fraction(2)
    if factor < Fraction(101, 100):
        raise ValueError("needs a factor of at least 1.01")
    values, value = [], Fraction(first)
    while round(value) <= last:
        values.append(round(value))
        value *= factor
    return values


def _refuse_long(length: int) -> None:
    if length > MAX_POINTS:
        raise ValueError(f"has {length:,} values, above the limit of {MAX_POINTS:,} points")
