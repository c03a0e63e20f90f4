"""What a comparison finds."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from pipeline.results.records import Record

ChangeKind = Literal[
    "wrong",
    "failed",
    "lost",  # was checked or planned, and is now skipped, pending or unchecked
    "outgrown",  # no longer fits
    "larger",
    "chattier",
    "collective",  # that it did not have before
    "changed",  # its outputs
    "untold",  # whether they changed
    "slower",
    "finding",
    "broken",  # wrong or failed on both sides
    "unjudged",
    "removed",
    "added",
    "improved",
    "faster",
]
_ALWAYS_FAILING = ("wrong", "failed", "lost", "outgrown", "larger", "chattier")


@dataclass(frozen=True)
class PointChange:
    kind: ChangeKind
    point: Record  # the new side's, unless it was removed
    detail: str
    code: str | None = None  # what `fail_on` calls it, if not by its kind

    def fails(self, fail_on: Collection[str]) -> bool:
        return self.kind in _ALWAYS_FAILING or (self.code or self.kind) in fail_on


@dataclass(frozen=True)
class SetupDifference:
    """A version, a flag or a piece of hardware that is not the same on both sides."""

    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class SweepComparison:
    matched: int
    changes: list[PointChange]
    differences: list[SetupDifference]
    notes: list[str]  # what could not be judged, and why
    same_values: int  # points whose outputs are as they were
    on_request: list[PointChange]  # no news, unless `fail_on` names them
