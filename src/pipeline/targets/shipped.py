"""The targets of conf/target by name, for callers that have neither Hydra nor a YAML library."""

import json

from pipeline.errors import UsageError
from pipeline.resources import CONF
from pipeline.targets.checks import parse_target
from pipeline.targets.description import Target
from pipeline.wording import suggestion


def builtin_target(name: str, **changes: object) -> Target:
    """`changes` are keys of the target, such as `network_bandwidth=25e9`."""
    files = {path.stem: path for path in sorted((CONF / "target").glob("*.yaml"))}
    if name not in files:
        raise UsageError(f"unknown target {name!r}; {suggestion(str(name), files)}")
    # These files keep to one `key: value` on a line, where a value is a bare word or JSON.
    lines = (line.partition("#")[0].partition(":") for line in files[name].read_text(encoding="utf-8").splitlines())
    values = {key: _value(text.strip()) for key, _, text in lines if text}
    return parse_target(values | changes)


def _value(text: str) -> object:
    return text if text[0].isalpha() and text != "null" else json.loads(text)
