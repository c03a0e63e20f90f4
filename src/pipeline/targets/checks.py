"""From a target's keys and values, as a user wrote them, to a `Target`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from pipeline.errors import UsageError
from pipeline.targets.description import Target
from pipeline.targets.measured import parse_measured
from pipeline.wording import listed, suggestion

_KEYS = [field.name for field in dataclasses.fields(Target)]
_COUNTS_OF_64_BITS = {"device_memory_size", "memory_bandwidth", "l2_cache_size"}
_LINKS = ("node_bandwidth", "network_bandwidth", "host_bandwidth")
_SLOWEST_LINK = 10_000  # bytes a second; less is a figure in GB/s that lost its unit
_RATE = re.compile(r"(\d+(?:_\d+)*\.?\d*(?:e\+?\d{1,2})?) ?(?:([kmgt])(i?))?(b|bits?|bytes?)?(/s|ps)?", re.I | re.A)


def parse_target(mapping: Mapping[str, Any]) -> Target:
    """Check a target's keys and values. `dataclasses.asdict` of the result parses back to it."""
    if not isinstance(mapping, Mapping):
        raise UsageError(f"target must be a file of conf/target, such as target=h100, not {mapping!r}.")
    for key in mapping:
        if key not in _KEYS:
            raise UsageError(f"unknown key 'target.{key}'; {suggestion(str(key), _KEYS)}")
    given = {key: _checked(key, value) for key, value in mapping.items() if value is not None}
    missing = [key for key in ("name", "platform") if key not in given]
    if missing or (missing := Target(**given).lacking("compiler") if given["platform"] == "gpu" else []):
        raise UsageError(f"the target lacks {listed(missing)}; copy a file of conf/target to see every key.")
    target = Target(**given)
    if not target.predicts and (idle := [key for key in (*_LINKS, "measured") if key in given]):
        why = "choose a card, such as target=h100"
        if target.platform == "gpu":
            why = f"its file lacks {listed(target.lacking('rate'))}; copy them from a file of conf/target"
        raise UsageError(f"target.{idle[0]} is for predicting time, which target={target.name} cannot: {why}.")
    return target


def _checked(key: str, value: object) -> Any:
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if key == "measured":
        return parse_measured(value)
    if key == "name":
        wanted = "letters, digits, spaces and . _ -, such as h100"
        if isinstance(value, str | int) and re.fullmatch(r"\w[\w .-]*", str(value)):  # YAML reads 4090 as a number
            return str(value)
    elif key == "platform":
        wanted = "cpu or gpu"
        if value in ("cpu", "gpu"):
            return value
    elif key == "compute_capability":
        wanted = "a version such as 9.0"
        if re.fullmatch(r"[1-9][0-9]?(\.[0-9])?", str(value)):
            return f"{float(str(value)):.1f}"
    elif key in _LINKS:
        wanted = "bytes a second for each GPU, such as 25e9, 25GB/s or 200Gbit/s"
        rate = _bytes_per_s(value) if isinstance(value, str) else number
        if _SLOWEST_LINK <= rate < 2**63:
            return float(rate)
    elif key.endswith(("_fraction", "_share")):
        wanted = "above 0 and at most 1"
        if 0 < number <= 1:
            return float(number)
    elif key.endswith(("_ghz", "_tflops", "_us", "_speedup")):
        wanted = "a positive number"
        if 0 < number < math.inf:
            return float(number)
    else:
        bits = 63 if key in _COUNTS_OF_64_BITS else 31
        wanted = f"a positive whole number below 2^{bits}"
        if 0 < number < 2**bits and number == int(number):  # YAML reads 80e9 as a float
            return int(number)
    raise UsageError(f"target.{key} must be {wanted}, not {value!r}.")


def _bytes_per_s(text: str) -> float:
    """Networks are sold in bits, so 400Gb/s is 50GB/s."""
    if not (match := _RATE.fullmatch(text.strip())):
        return math.nan
    digits, prefix, binary, unit, _ = (part or "" for part in match.groups())
    scale = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    in_bits = unit.lower().startswith("bit") or (unit == "b" and (prefix.isupper() or text.endswith("ps")))
    return float(float(digits) * scale / (8 if in_bits else 1))
