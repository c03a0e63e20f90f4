"""From plain mappings to dataclasses, with one sentence for whatever is wrong."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from pipeline.errors import UsageError
from pipeline.sweep.quantities import split_items
from pipeline.wording import suggestion

T = TypeVar("T")
Reader = Callable[[Any], T]

# What other tools call our keys.
_ALSO_KNOWN_AS = {
    "timeout_min": "time",
    "mem_gb": "memory",
    "mem": "memory",
    "additional_parameters": "sbatch",
    "array_parallelism": "max_jobs",
    "cpus": "cpus_per_task",
    "gpus": "gpus_per_node",
}


def key(read: Reader[T], **default: Any) -> T:
    """A dataclass field whose value `read` converts, or refuses with a ValueError."""
    field: T = dataclasses.field(metadata={"read": read}, **default)
    return field


def build(cls: Any, values: object, prefix: str = "") -> Any:
    if not isinstance(values, Mapping):
        raise UsageError(f"{prefix.rstrip('.')} must hold keys and values, not {values!r}.")
    readers = {field.name: field.metadata["read"] for field in dataclasses.fields(cls)}
    refuse_unknown_keys(values, readers, prefix)
    return cls(**{name: read_value(prefix + name, value, readers[name]) for name, value in values.items()})


def read_value(name: str, value: object, read: Reader[T]) -> T:
    try:
        return read(value)
    except ValueError as error:
        shown = f"[{','.join(map(str, value))}]" if isinstance(value, list) else value
        sentence = f"{name}={'null' if value is None else shown} {error}"
        raise UsageError(sentence if sentence.endswith((".", "?")) else sentence + ".") from None


def refuse_unknown_keys(names: Collection[Any], known: Collection[str], prefix: str = "", where: str = "") -> None:
    for name in map(str, names):
        if name not in known:
            meant = _ALSO_KNOWN_AS[name] if _ALSO_KNOWN_AS.get(name) in known else name
            hint = suggestion(meant, known).replace("mean '", f"mean '{prefix}")
            raise UsageError(f"unknown key '{prefix}{name}'{where}; {hint}")


def optional(read: Reader[T]) -> Reader[T | None]:
    return lambda value: None if value is None else read(value)


def one_of(*choices: str) -> Reader[str]:
    def read(value: object) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"is not known; {suggestion(str(value), choices)}")
        return str(value).lower()

    return read


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        raise ValueError("must be one piece of text")
    return str(value)


def names(value: object) -> list[str]:
    return list(dict.fromkeys(text(item) for item in split_items(value)))


def lines(value: object) -> list[str]:
    return [text(line) for line in (value if isinstance(value, list) else [value])]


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
    if not 0 < number(value) <= 1e8:
        raise ValueError("must be a positive number of seconds, 1e8 at most")
    return number(value)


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
