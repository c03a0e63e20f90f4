"""Everything that rank 0 needs to look into a result by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.localize.forms import is_inexact, largest
from pipeline.localize.gathering import Held
from pipeline.localize.limits import Limits
from pipeline.localize.mesh import distinct
from pipeline.localize.simulator import MeshSimulator, MeshValue, Rewrite
from pipeline.localize.steps import Body, Step
from pipeline.numerics import tolerance
from pipeline.program.dtypes import epsilon
from pipeline.runtime.outputs import Array


@dataclass(frozen=True)
class CheckedOutput:
    """One output, as the devices gave it and as it should be."""

    path: str
    held: Held
    is_misshapen: bool  # or of another dtype
    expected: Array
    allowed: Array

    @cached_property
    def error(self) -> float:
        """The largest beyond its tolerance."""
        if self.is_misshapen:
            return np.inf
        errors = ((tolerance.distance(shard, self.expected[region]), region) for _, region, shard in self.held)
        return max(float(np.max(error, initial=0, where=error > self.allowed[region])) for error, region in errors)

    def accepts(self, whole: Array) -> bool:
        """A run that is made step by step rounds in its own way, so it gets more room, but far less than the error."""
        if whole.shape != self.expected.shape or whole.dtype != self.expected.dtype:
            return False
        slack = 0.0
        if is_inexact(whole):
            slack = min(64 * epsilon(whole.dtype) * largest([self.expected]), (self.error or np.inf) / 10)
        room = np.minimum(3 * self.allowed, (self.error or np.inf) / 4)
        return bool(np.all(tolerance.distance(whole, self.expected) <= self.allowed + np.maximum(room, slack)))


@dataclass(frozen=True)
class Case:
    devices: int
    inputs: Sequence[Array]
    results: list[CheckedOutput]
    replicas_differ: bool
    limits: Limits
    # Each is traced when it is first asked for.
    sharded: Callable[[], Body]
    single: Callable[[], Body | None]  # the same function on a mesh of one device
    references: Sequence[Callable[[], Body | None]]

    def simulator(self, rewrites: Mapping[Step, Rewrite] = {}) -> MeshSimulator:
        return MeshSimulator(self.sharded(), self.inputs, self.devices, self.limits, rewrites)

    def on_one_device(self, body: Body, rewrites: Mapping[Step, Rewrite] = {}) -> MeshSimulator:
        return MeshSimulator(body, self.inputs, 1, self.limits, rewrites)

    def wrong_among(self, outputs: Sequence[MeshValue]) -> list[int]:
        if len(outputs) != len(self.results):
            return list(range(len(outputs)))
        pairs = enumerate(zip(outputs, self.results, strict=True))
        return [position for position, (value, result) in pairs if not all(map(result.accepts, distinct(value.shards)))]
