"""What a run should hold, whatever MLflow holds now."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.results.axes import PLAIN_AXES, Axes, Role, Value, spelt
from pipeline.results.records import Record, SweepInfo
from pipeline.wording import printable

KIND = "kind"
SWEEP = "sweep_id"
SWEEP_LABEL = "sweep"
ORDER = "order"
PROBLEM = "problem"
NOTE = "note"
PARENT = "mlflow.parentRunId"
COLOUR = "mlflow.runColor"
DESCRIPTION = "mlflow.note.content"
# The UI hides tags that begin with "mlflow.", and these mean nothing to a reader.
KEY = "mlflow.shardsweep.key"
CONTENT = "mlflow.shardsweep.content"
LAYOUT = "mlflow.shardsweep.layout"

RunStatus = Literal["FINISHED", "FAILED", "SCHEDULED"]
MetricHistory = dict[int, float]  # step -> value


@dataclass(frozen=True)
class WantedRun:
    key: str  # which run of its sweep this is
    name: str
    status: RunStatus
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, MetricHistory] = field(default_factory=dict)
    artifacts: dict[str, bytes | Path] = field(default_factory=dict)


def measured(values: Mapping[str, float | None], step: int = 0) -> dict[str, MetricHistory]:
    """Without what was not measured, and without infinities, which MLflow would store as 1.8e308."""
    return {name: {step: float(value)} for name, value in values.items() if value is not None and math.isfinite(value)}


def as_params(axes: Mapping[str, Value]) -> dict[str, str]:
    return {as_key(name): "" if value is None and name in PLAIN_AXES else spelt(value) for name, value in axes.items()}


def as_key(name: str) -> str:
    """MLflow allows few characters in the name of a param or metric."""
    key = re.sub(r"[^\w.-]", "_", name)[:200]
    return key if key == name else f"{key}_{fingerprint(name)[:4]}"


def short_settings(record: Record, roles: Role, varied: Collection[str] | None = None) -> list[str]:
    """Words for a run's name: 'jit', 'model=2'. With `varied`, only those members of a family."""
    return [
        spelt(value) if name in PLAIN_AXES else f"{name.partition('.')[2]}={spelt(value)}"
        for name, value in Axes.of(record).flat(roles).items()
        if (value is not None if name in PLAIN_AXES else varied is None or name in varied)
    ]


def sweep_label(sweep: SweepInfo) -> str:
    """It tells two runs of one sweep apart, and sorts them."""
    return f"{sweep['created'][:19].replace('T', ' ')} {fitted(sweep['name'], 80)}"


def fitted(text: str, limit: int) -> str:
    """Text that any database accepts, within `limit` bytes."""
    encoded = printable(text[: limit + 1]).encode()
    return encoded.decode() if len(encoded) <= limit else encoded[: limit - 3].decode(errors="ignore") + "…"


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def of_sweep(sweep_id: str) -> str:
    """A search condition."""
    quote = '"' if "'" in sweep_id else "'"
    return f"tags.{SWEEP} = {quote}{sweep_id}{quote}"
