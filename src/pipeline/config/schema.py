"""From plain mappings to dataclasses, with one sentence for whatever is wrong."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from pipeline.config.syntax import as_typed, split_items, split_words
from pipeline.errors import UsageError
from pipeline.privacy import Secrets
from pipeline.wording import suggestion

T = TypeVar("T")
Reader = Callable[[Any], T]

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_SHOWN = 200


def key(read: Reader[T], **default: Any) -> T:
    """A dataclass field whose value `read` converts, or refuses with a ValueError."""
    field: T = dataclasses.field(metadata={"read": read}, **default)
    return field


def readers(cls: Any, prefix: str = "") -> dict[str, Reader[Any]]:
    return {prefix + field.name: field.metadata["read"] for field in dataclasses.fields(cls)}


def build(cls: Any, values: object, prefix: str = "") -> Any:
    known = readers(cls)
    if not isinstance(values, Mapping):
        section = prefix.rstrip(".")
        raise UsageError(f"{section}={as_typed(values)} needs a key, such as {prefix}{next(iter(known))}.")
    refuse_unknown_keys(values, known, prefix)
    for field in dataclasses.fields(cls):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{prefix}{field.name} needs a value; add {prefix}{field.name}=VALUE.")
    return cls(**{name: read_value(prefix + name, value, known[name]) for name, value in values.items()})


def read_value(name: str, value: Any, read: Reader[T], where: str = "") -> T:
    try:
        return read(value)
    except (ValueError, RecursionError) as error:
        problem = str(error) if isinstance(error, ValueError) else "is nested too deeply"
        shown = as_typed(Secrets(inherited=False).public(value, name))
        shown = shown if len(shown) <= _LONGEST_SHOWN else shown[:_LONGEST_SHOWN] + "..."
        raise UsageError(f"{name}={shown}{where} {problem}{'' if problem.endswith(('.', '?')) else '.'}") from None


def refuse_unknown_keys(names: Collection[Any], known: Collection[str], prefix: str = "", where: str = "") -> None:
    for name in map(str, names):
        if name not in known:
            hint = suggestion(name, known).replace("mean '", f"mean '{prefix}")
            raise UsageError(f"unknown key '{prefix}{name}'{where}; {hint}")


def optional(read: Reader[T]) -> Reader[T | None]:
    return lambda value: None if value is None else read(value)


def one_of(*choices: str) -> Reader[str]:
    def read(value: object) -> str:
        if len(split_items(value)) > 1:
            raise ValueError("must be one value, since it is not an axis")
        if str(value).lower() not in choices:
            raise ValueError(f"is not known; {suggestion(str(value), choices)}")
        return str(value).lower()

    return read


def text(value: object) -> str:
    if (
        isinstance(value, bool)
        or not isinstance(value, str | int | float)
        or not str(value).strip()
        or "\0" in str(value)
    ):
        raise ValueError("must be one piece of text, and not empty")
    return str(value)


def names(value: object) -> list[str]:
    """Names or paths, so an item of a list is taken as it is."""
    try:
        return list(dict.fromkeys(text(item) for item in split_items(value)))
    except ValueError:
        raise ValueError("must be a name or a list of names") from None


def words(value: object) -> list[str]:
    if isinstance(value, Mapping):
        raise ValueError("must be a name or a list of names")
    return [] if value is None else list(dict.fromkeys(split_words(value)))


def lines(value: object) -> list[str]:
    return [] if value is None else [text(line) for line in (value if isinstance(value, list) else [value])]


def flag(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "yes", "on", "1")


def number(value: object) -> float:
    try:
        result = float(str(value))
    except ValueError:
        raise ValueError("must be a number") from None
    if not math.isfinite(result) or result < 0:
        raise ValueError("must be finite and not negative")
    return result


def seconds(value: object) -> float:
    """A number, or one with a unit: 500ms, 90s, 10min, 2h."""
    amount = re.fullmatch(rf"(.*?)\s*({'|'.join(_SECONDS)})?", str(value).strip().lower(), re.S)
    try:
        result = number(amount[1]) * _SECONDS[amount[2] or "s"] if amount else 0
    except ValueError:
        result = 0
    if not 0 < result <= 1e8:
        raise ValueError("must be a positive time such as 90, 500ms, 10min or 2h, of 1e8 seconds at most")
    return result


def share(value: object) -> float:
    """0.05 or 5%."""
    result = number(str(value)[:-1]) / 100 if str(value).endswith("%") else number(value)
    if result > 1:
        raise ValueError("must be a share such as 0.05 or 5%, and 1 at most")
    return result


def whole(value: object) -> int:
    if not number(value).is_integer():
        raise ValueError("must be a whole number")
    return int(number(value))


def mapping(value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ValueError("must be a mapping such as {name: value}")
    return {str(name): item for name, item in value.items()}


def variables(value: object) -> dict[str, Any]:
    for name in mapping(value):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
            raise ValueError(f"holds '{name}', which cannot name an environment variable")
    return mapping(value)
