"""Everything that rank 0 needs to look into a result by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipeline.localize.forms import is_inexact, largest, perturbed_by_rounding
from pipeline.localize.gathering import Held
from pipeline.localize.limits import Limits
from pipeline.localize.mesh import distinct
from pipeline.localize.simulator import MeshSimulator, MeshValue, Rewrite
from pipeline.localize.steps import Body, Step
from pipeline.numerics import tolerance
from pipeline.program.dtypes import epsilon
from pipeline.runtime.outputs import Array

_FEW_ITERATIONS = 4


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
    variations: Callable[[], Sequence[Callable[[list[Array]], list[Array]]]]  # of the inputs
    is_own_reference: bool  # the program as written, so nothing says what a fix should give
    most_iterations: int | None = None

    @property
    def reference(self) -> Body | None:
        return next(filter(None, (trace() for trace in self.references)), None)

    @property
    def wrong(self) -> list[int]:
        return [position for position, result in enumerate(self.results) if result.error]

    def simulator(self, rewrites: Mapping[Step, Rewrite] = {}) -> MeshSimulator:
        return MeshSimulator(self.sharded(), self.inputs, self.devices, self.limits, rewrites, self.most_iterations)

    def on_one_device(self, body: Body, rewrites: Mapping[Step, Rewrite] = {}) -> MeshSimulator:
        return MeshSimulator(body, self.inputs, 1, self.limits, rewrites, self.most_iterations)

    def shortened(self) -> "Case | None":
        """With only the first iterations of its long loops, if the reference has the same. A ring is not long."""
        most = max(_FEW_ITERATIONS, 2 * self.devices)

        def long_loops(body: Body) -> set[float]:
            lengths = {step.params.get("length", np.inf) for step in body.walk() if step.name in ("scan", "while")}
            return {length for length in lengths if length > most}

        theirs = self.reference
        if not (theirs and long_loops(theirs) and long_loops(theirs) == long_loops(self.sharded())):
            return None
        short = replace(self, most_iterations=most).answered_by(theirs)
        outputs = short.simulator().finish()
        if [value.shards[0].shape for value in outputs] != [result.expected.shape for result in short.results]:
            return None
        held = ([(device, (...,), shard) for device, shard in enumerate(value.shards)] for value in outputs)
        return replace(short, results=[replace(result, held=next(held)) for result in short.results])

    def answered_by(self, right: Body) -> "Case":
        """With that body's results as the expected ones. They may be off as far as rounded inputs move them."""
        random = np.random.default_rng(0)
        perturbed = replace(self, inputs=[perturbed_by_rounding(leaf, random) for leaf in self.inputs])
        runs = [[value.shards[0] for value in case.on_one_device(right).finish()] for case in (self, perturbed)]
        results = []
        for result, expected, moved in zip(self.results, *runs, strict=True):
            allowed = 0.0
            if is_inexact(expected):
                noise = tolerance.finite_gap(expected, moved).largest
                allowed = max(4 * noise, 16 * epsilon(expected.dtype) * largest([expected]))
            held: Held = [(0, (...,), expected)]
            results.append(CheckedOutput(result.path, held, False, expected, np.full(expected.shape, allowed)))
        return replace(self, results=results)

    def wrong_among(self, outputs: Sequence[MeshValue]) -> list[int]:
        if len(outputs) != len(self.results):
            return list(range(len(outputs)))
        pairs = enumerate(zip(outputs, self.results, strict=True))
        return [position for position, (value, result) in pairs if not all(map(result.accepts, distinct(value.shards)))]
