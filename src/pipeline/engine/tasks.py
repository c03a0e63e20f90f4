"""What a frontend gives the engine for one point."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from pipeline.failures import PointError
from pipeline.numerics.problem import Candidate
from pipeline.results.points import Point
from pipeline.results.records import Record, StepInfo, Throughput
from pipeline.runtime.context import Context


@dataclass(frozen=True)
class Description:
    expected: Sequence[str] = ()
    source: str | None = None
    work: Throughput | None = None
    step: StepInfo | None = None

    def added_to(self, record: Record) -> Record:
        return record | {
            "expected": list(self.expected),
            "source": self.source,
            "throughput": self.work,
            "step": self.step,
        }


@dataclass(frozen=True)
class Task:
    """Its functions run the user's code, so the engine calls them as stages."""

    point: Point
    context: Context
    devices: Sequence[jax.Device]
    describe: Callable[[], Description]
    candidate: Callable[[], Candidate]
    own_failure: PointError | None = None  # of a script, after it had called its step
