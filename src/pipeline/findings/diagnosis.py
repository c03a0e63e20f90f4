"""What one rule has found in a record."""

from dataclasses import dataclass

from pipeline.results.records import Record


@dataclass(frozen=True)
class Diagnosis:
    code: str
    message: str
    source: str | None
    remedy: str | None = None  # the code in `message` that can be pasted
    causes: tuple["Diagnosis", ...] = ()  # those of which it is only the effect


def subject(record: Record) -> str:
    return record["source"] or record["workload"]
