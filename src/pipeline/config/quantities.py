"""Numbers and ranges as people type them. A ValueError's text continues a sentence about the value."""

import itertools
import re
import sys
from fractions import Fraction

from pipeline.config.syntax import as_typed, split_words

MAX_POINTS = 100_000
LARGEST_COUNT = 2**63 - 1

_NUMBER = re.compile(r"([+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s*([kmgt]i?)?", re.I | re.A)
_POWER = re.compile(r"(\d{1,6})\s*\*\*\s*(\d{1,3})", re.A)
_CALL = re.compile(r"(\w+)\s*\((.*)\)", re.S)
_SPAN = re.compile(r"(\d+)\s*(?:-|\.\.\.?|:|to)\s*(\d+)", re.A)
_LONGEST = 200  # characters; Python refuses to convert thousands of digits


def parse_count(value: object) -> int:
    """A positive whole number: 1e6, 1_000_000, 2**20, 64k, 64Ki, 1M or 3*2**10."""
    if re.fullmatch(r"[1-9]\d{0,2}(\.000)+", str(value).strip()):
        raise ValueError(f"could be read in two ways; write {str(value).strip().replace('.', '_')} for thousands")
    number = _number(value)
    if number.denominator != 1 or number < 1:
        raise ValueError("is not a positive whole number")
    if number > LARGEST_COUNT:
        raise ValueError("is too large")
    return int(number)


def parse_bytes(value: object) -> int:
    """A count that may end in B: 80GB, 40GiB."""
    return parse_count(re.sub(r"\s*[bB]$", "", value.strip()) if isinstance(value, str) else value)


def parse_number(text: str) -> int | float:
    """Whole unless it is written as a fraction: 2k and 1e6, but 1.0 and 1e-3. 007 is a name."""
    if re.match(r"[+-]?0\d", text) or abs(number := _number(text)) > sys.float_info.max:
        raise ValueError("is not a number")
    whole = number.denominator == 1 and ("." not in text or text[-1].isalpha())
    return int(number) if whole and abs(number) <= LARGEST_COUNT else float(number)


def parse_range(text: str) -> list[int]:
    call = _CALL.fullmatch(text)
    if call is None or call[1].lower() not in ("range", "geom"):
        raise ValueError("is not a known range; use range(start, stop, step) or geom(first, last, factor)")
    values = _arithmetic(call[2]) if call[1].lower() == "range" else _geometric(call[2])
    if not values:
        raise ValueError("has no values, so the grid would be empty")
    return values


def parse_counts(value: object) -> list[int]:
    """One count or several, each once: 1,2,4 or [1,2,4], range(1,5), geom(1k,1M,10)."""
    items = split_words(value)
    refuse_thousands(as_typed(value), items)
    counts: dict[int, None] = {}
    for item in items:
        try:
            counts |= dict.fromkeys(_expanded(item))
        except ValueError as error:
            raise ValueError(f"holds {item}, which {error}" if len(items) > 1 else str(error)) from None
        _refuse_long(len(counts))
    return list(counts)


def refuse_thousands(text: str, items: list[str]) -> None:
    """1,000 and 65,536 look like one number, where 128,256 and [65,536] look like two."""
    if any(a.isdigit() and re.fullmatch(r"0\d\d", b) for a, b in itertools.pairwise(items)):
        raise ValueError("has a comma inside a number, but commas part values; write 1_000 or 1k for 1,000")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){1,6}", text.strip(), re.A) and int("".join(items)).bit_count() == 1:
        raise ValueError(f"could be one number or several; write {'_'.join(items)} or [{','.join(items)}]")


def _expanded(item: str) -> list[int]:
    if span := _SPAN.fullmatch(item[:_LONGEST]):
        raise ValueError(f"is not a range; write range({int(span[1])},{int(span[2]) + 1}) to include both ends")
    if item.count("(") != item.count(")") or "[" in item or "]" in item:
        raise ValueError("has a bracket that is not matched")
    if re.search(r"\d[\s;]+\d", item):
        raise ValueError("needs commas between values, and no space inside a number")
    values = parse_range(item) if _CALL.fullmatch(item) else [parse_count(item)]
    if min(values) < 1:
        raise ValueError(f"includes {min(values)}, which is not a positive whole number")
    return values


def _number(value: object) -> Fraction:
    if len(str(value)) > _LONGEST:
        raise ValueError("is too long for a number")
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


def _arguments(text: str, function: str, names: tuple[str, str, str], default: int) -> list[Fraction]:
    words = split_words(text)
    if len(words) not in (2, 3):
        raise ValueError(f"must be {function}({', '.join(names[:2])}) or {function}({', '.join(names)})")
    try:
        return [_number(word) for word in (*words, default)[:3]]
    except ValueError as error:
        raise ValueError(f"has an argument that {error}") from None


def _arithmetic(text: str) -> list[int]:
    """As Python's and Hydra's: without `stop` itself."""
    numbers = _arguments(text, "range", ("start", "stop", "step"), default=1)
    if any(number.denominator != 1 or abs(number) > LARGEST_COUNT for number in numbers) or numbers[2] == 0:
        raise ValueError("needs whole numbers below 2**63, and a step other than 0")
    values = range(*map(int, numbers))
    _refuse_long((values[-1] - values[0]) // values.step + 1 if values else 0)
    return list(values)


def _geometric(text: str) -> list[int]:
    """From the first value up to and including the last, by a factor that is 2 unless given."""
    value, last, factor = _arguments(text, "geom", ("first", "last", "factor"), default=2)
    if value < 1 or last > LARGEST_COUNT:
        raise ValueError("must lie between 1 and 2**63")
    if factor < Fraction(101, 100):
        raise ValueError("needs a factor of at least 1.01")
    values = []
    while round(value) <= last:
        values.append(round(value))
        value *= factor
    return values


def _refuse_long(length: int) -> None:
    if length > MAX_POINTS:
        raise ValueError(f"has {length:,} values, above the limit of {MAX_POINTS:,} points")
