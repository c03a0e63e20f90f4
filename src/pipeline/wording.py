"""Numbers and lists as they appear in sentences."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence

_SUFFIXES = (("G", 10**9), ("Gi", 2**30), ("M", 10**6), ("Mi", 2**20), ("k", 10**3), ("Ki", 2**10))


def format_bytes(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("µs", "ms", "s"))


def format_count(value: float) -> str:
    """In the notation that `size=` accepts, and rounded only where the exact number would be too long."""
    if value < 1000:
        return f"{value:.3g}"
    exact = short_size(round(value))
    if not exact.isdigit() and len(exact.rstrip("kKMGi")) <= 3:
        return exact
    step, suffix = (10**9, "G") if value >= 10**9 else (10**6, "M")
    return f"{value / step:.4g}{suffix}" if value >= step else f"{value:,.0f}"


def short_size(size: int) -> str:
    """As a sweep would spell it, and exactly."""
    return next(
        (f"{size // step}{suffix}" for suffix, step in _SUFFIXES if size >= step and size % step == 0), str(size)
    )


def format_amount(value: float) -> str:
    """At least three significant digits: '0.25', '91,000', '1.23e+12'."""
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def format_throughput(per_s: float, unit: str) -> str:
    return f"{format_amount(per_s)} {unit}/s"


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while power < len(units) - 1 and abs(value) >= step - 0.5:
        value, power = value / step, power + 1
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits} {units[power]}"


def counted(count: int, noun: str) -> str:
    """'1 device', '4 processes'."""
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    """'a, b and c'."""
    *most, last = [str(item) for item in items] or [""]
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def sentences_in(text: str) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z])", text)


def first_few(items: Sequence[object], most: int) -> str:
    """'a, b and 7 more'."""
    return listed([*items[:most], f"{len(items) - most:,} more"] if items[most:] else items)


def mesh_in_words(mesh: Mapping[str, int], separator: str = ", ") -> str:
    """'data=2, model=4'. Axes of length 1 shard nothing and are left out, so it is empty for one device."""
    return separator.join(f"{axis}={length}" for axis, length in mesh.items() if length != 1)


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The end of a sentence about an unknown name: the nearest choice, or else all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    if nearest:
        return f"did you mean '{by_lower[nearest[0]]}'?"
    return f"choose from {listed(by_lower.values(), 'or')}." if by_lower else "there is none to choose from."


def printable(text: str) -> str:
    """Text with control characters spelled out, so that a user's name or error cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, longest_line: int = 2000, most_lines: int = 200) -> str:
    """The beginning and end of a text that would flood a terminal or a table."""
    lines = text.splitlines(keepends=True)
    if len(lines) > most_lines:
        cut = f"[{len(lines) - most_lines:,} lines are left out; the log has them]\n"
        lines = [*lines[: most_lines * 3 // 4], cut, *lines[-most_lines // 4 :]]
    return "".join(
        line if len(line) <= longest_line else f"{line[:longest_line]} [cut; the log has all of it]\n" for line in lines
    )
