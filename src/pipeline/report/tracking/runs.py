"""What a run should hold, whatever MLflow holds now."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.wording import printable

KIND = "kind"
SWEEP = "sweep_id"
ORDER = "order"
PROBLEM = "problem"
PARENT = "mlflow.parentRunId"
COLOUR = "mlflow.runColor"
DESCRIPTION = "mlflow.note.content"
# The UI hides tags that begin with "mlflow.", and these mean nothing to a reader.
KEY = "mlflow.shardsweep.key"
CONTENT = "mlflow.shardsweep.content"
LAYOUT = "mlflow.shardsweep.layout"

RunStatus = Literal["FINISHED", "FAILED", "SCHEDULED"]
Series = dict[int, float]  # step -> value


@dataclass(frozen=True)
class WantedRun:
    key: str  # which run of its sweep this is
    name: str
    status: RunStatus
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, Series] = field(default_factory=dict)
    artifacts: dict[str, bytes | Path] = field(default_factory=dict)


def measured(values: Mapping[str, float | None], step: int = 0) -> dict[str, Series]:
    """Without what was not measured, and without infinities, which MLflow would store as 1.8e308."""
    return {name: {step: float(value)} for name, value in values.items() if value is not None and math.isfinite(value)}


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
