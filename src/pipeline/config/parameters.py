"""The values of `params.*`, `mesh.*` and `env.*`. A ValueError's text continues a sentence about the value."""

import contextlib
import json
import re
from collections.abc import Mapping

from pipeline.config import schema
from pipeline.config.quantities import parse_counts, parse_number, parse_range, refuse_thousands
from pipeline.config.syntax import Quoted, as_typed, parse_value, split_pieces, split_words
from pipeline.results.axes import Value

_WORDS: dict[str, Value] = {"true": True, "false": False, "null": None}
_RANGE = re.compile(r"(range|geom)\s*\(", re.I)


def typed(value: object) -> Value:
    """What `build` gets: 2k is a number and true a boolean, unless they are in quotes."""
    if isinstance(value, Mapping):
        return {str(name): typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, Quoted):
        with contextlib.suppress(ValueError):
            return parse_number(str(value))
        return _WORDS.get(str(value).lower(), str(value))
    return str(value)


def alternatives(value: object) -> list[object]:
    """The items of a list, or of text such as `a,b`, `[a,b]` or `choice(a,b)`, each with its own structure."""
    if isinstance(value, list):
        cut = any(type(item) is str and item.count("(") != item.count(")") for item in value)
        return alternatives(as_typed(value)) if cut else value  # YAML cuts [range(1,5)] at its comma
    if not isinstance(value, str) or isinstance(value, Quoted) or not value:
        return [value]
    items = [parse_value(piece) for piece in split_pieces(re.sub(r"^choice\((.*)\)$", r"\1", value, flags=re.S))]
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def parameter_values(value: object) -> list[Value]:
    items = alternatives(value)
    if type(value) is str:
        refuse_thousands(value, [as_typed(item) for item in items])
    values: list[Value] = []
    for item in items:
        values += parse_range(item) if type(item) is str and _RANGE.match(item) else [typed(item)]
    return values


def variable_values(value: object) -> list[str | None]:
    """null leaves the variable as it is."""
    items = alternatives(value)
    if any(isinstance(item, list | dict) or "\0" in str(item) for item in items):
        raise ValueError("must be pieces of text; put quotes around one that holds commas or brackets")
    return [None if item is None else as_typed(item) for item in items]


def axis_lengths(value: object) -> list[int]:
    """-1 takes the devices that the other axes leave."""
    items = split_words(value)
    return [*parse_counts([item for item in items if item != "-1"]), *([-1] if "-1" in items else [])]


def read_params(value: object) -> dict[str, list[Value]]:
    """Their values were given types where they were written."""
    params = {name: items if isinstance(items, list) else [items] for name, items in schema.mapping(value).items()}
    for name, items in params.items():
        if not name.partition(".")[0].isidentifier():
            raise ValueError(f"holds '{name}', which cannot be a keyword of `build`")
        try:
            params[name] = list({json.dumps(item, sort_keys=True, allow_nan=False): item for item in items}.values())
        except (ValueError, TypeError):
            raise ValueError(f"holds in '{name}' what JSON cannot, such as infinity; write it as text") from None
    return params


def read_mesh(value: object) -> dict[str, list[int]]:
    return {name: schema.read_value(f"mesh.{name}", each, axis_lengths) for name, each in schema.mapping(value).items()}


def read_env(value: object) -> dict[str, list[str | None]]:
    variables = schema.variables(value)
    if "XLA_FLAGS" in variables:
        raise ValueError("holds XLA_FLAGS, which has an axis of its own; write xla_flags.NAME=FLAGS")
    return {name: list(dict.fromkeys(variable_values(items))) for name, items in variables.items()}
