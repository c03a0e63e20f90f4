"""From `key=value` as people type it to an override that Hydra's grammar takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from pipeline.errors import UsageError
from pipeline.sweep import schema
from pipeline.sweep.quantities import parse_counts, split_items

_COUNTS = ("devices", "processes", "size")
_NAMES = ("workload", "strategy", "fail_on")
# Mappings whose keys are the user's to choose.
_OPEN = ("xla_flags", "cluster.env", "cluster.sbatch", "target")


@dataclass(frozen=True)
class Override:
    key: str
    value: str | None  # None deletes the key
    adds: bool = False

    @classmethod
    def parse(cls, argument: str) -> "Override":
        match = re.fullmatch(r"(\+{0,2}|~)([A-Za-z_][\w.\-/]*)(?:=(.*))?", argument, re.S | re.A)
        if match is None or (match[3] is None and match[1] != "~"):
            raise UsageError(f"'{argument}' is not of the form key=value; put quotes around a value with spaces.")
        if match[2].split(".")[0].split("/")[0] == "hydra":
            raise UsageError(f"'{match[2]}' has no effect, since Hydra only composes the config; see `out`, `cluster`.")
        return cls(_lower_case(match[2]), None if match[1] == "~" else match[3], adds=match[1].startswith("+"))

    def check(self, config: Mapping[str, Any], slurm_keys: Mapping[str, Any]) -> None:
        """Refuse a key that the config lacks. Hydra would add `+devcies=2` without a word."""
        node: Any = config
        prefix = ""
        for part in self.key.split("."):
            if prefix.rstrip(".") in _OPEN:
                return
            if prefix == "cluster." and part not in node and part in slurm_keys:
                raise UsageError(f"{self.key} is a SLURM setting; add cluster=slurm.")
            if not isinstance(node, Mapping):
                raise UsageError(f"unknown key '{self.key}'; did you mean '{prefix.rstrip('.')}'?")
            schema.refuse_unknown_keys([part], [*node] if prefix else [*node, "sweep"], prefix)
            node, prefix = node[part], f"{prefix}{part}."

    def for_hydra(self) -> str:
        if self.value is None:
            return f"~{self.key}"
        return f"++{self.key}={self._value_for_hydra(self.value.strip())}"

    def _value_for_hydra(self, value: str) -> str:
        if value.lower() == "null":
            return value
        if self.key in _COUNTS + _NAMES:
            return _quoted(value) if "${" in value else _as_list(self.key, value)
        if value[:1] not in ("[", "{", "'", '"'):
            return value if re.fullmatch(r"true|false|0|[1-9]\d*|\d+\.\d*[1-9]", value, re.I) else _quoted(value)
        try:
            OverridesParser.create().parse_override(f"key={value}")
        except HydraException:
            raise UsageError(
                f"cannot read {self.key}={value}; inside [] and {{}}, put quotes around text with = , : or accents."
            ) from None
        return value


def _as_list(key: str, value: str) -> str:
    items = [value] if key == "workload" and Path(value).is_file() else split_items(value)
    if key in _COUNTS and "per_" not in value.lower():
        return str(schema.read_value(key, value, parse_counts))
    return f"[{','.join(_quoted(str(item)) for item in items)}]"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _lower_case(key: str) -> str:
    for section in _OPEN:
        if key.lower().startswith(section + "."):
            return section + key[len(section) :]
    return key.lower()
