"""A program run one step at a time in this process, which plays every device.

It does what the program says, without the partitioner. It needs no other rank, so it cannot leave one waiting.
"""

import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.localize.limits import Limits
from pipeline.localize.mesh import Shards, distinct
from pipeline.localize.operations import evaluate
from pipeline.localize.steps import Body, Step
from pipeline.runtime.outputs import Array

# Comparing a value takes a few copies of it, some in double precision.
_WORKING_COPIES = 6

Rewrite = Callable[[Step, list[Shards]], list[Shards]]  # in the place of `evaluate`
Path = tuple[tuple[Step, int, int], ...]  # for each loop or cond around a step: it, the iteration, and which body


@dataclass(eq=False)
class MeshValue:
    shards: Shards  # a watcher may replace them
    history: int = 0  # the bits of the steps that it came through
    producer: Step | None = None


@dataclass(frozen=True)
class Event:
    """One result of a step. A loop or a cond has the values that its body ended with as operands."""

    path: Path
    step: Step
    position: int
    operands: list[MeshValue]
    result: MeshValue


Events = Generator[Event, None, list[MeshValue]]


class MeshSimulator:
    def __init__(
        self,
        body: Body,
        inputs: Sequence[Array],
        devices: int,
        limits: Limits,
        rewrites: Mapping[Step, Rewrite] = {},
        most_iterations: int | None = None,  # of each loop, which then ends early
    ) -> None:
        self._most_iterations = most_iterations
        self._body, self._devices, self.limits, self._rewrites = body, devices, limits, rewrites
        self.inputs = [MeshValue([array] * devices) for array in inputs]
        self.outputs: list[MeshValue] = []

    def events(self) -> Generator[Event]:
        self.outputs = yield from self._run(self._body, self.inputs, ())

    def finish(self, watch: Callable[[Event], None] = lambda _: None) -> list[MeshValue]:
        with np.errstate(all="ignore"):
            for event in self.events():
                watch(event)
        return self.outputs

    def computed(self, step: Step, operands: list[Shards]) -> list[Shards]:
        rewrite = self._rewrites.get(step)
        return rewrite(step, operands) if rewrite else evaluate(step, operands, self._devices)

    def _run(self, body: Body, inputs: Sequence[MeshValue], path: Path) -> Events:
        values = dict(zip(body.inputs, inputs, strict=True))
        for step in body.steps:
            operands = [values[slot] for slot in step.inputs]
            self.limits.require(_WORKING_COPIES * step.result_bytes * (self._devices if step.place.manual else 1))
            run = {"scan": self._scan, "while": self._while, "cond": self._cond}.get(step.name, self._plain)
            values.update(zip(step.outputs, (yield from run(step, operands, path)), strict=True))
            for slot in {*step.inputs, *step.outputs}:
                if body.last_uses.get(slot) is step:
                    del values[slot]
        return [values[slot] for slot in body.outputs]

    def _plain(self, step: Step, operands: list[MeshValue], path: Path) -> Events:
        if step.name == "take":
            loop, iteration, _ = path[-1]
            row = loop.params["length"] - 1 - iteration if loop.params["reverse"] else iteration
            results = [_each(lambda shard: shard[row, ...], operands[0].shards)]
        else:
            results = self.computed(step, [operand.shards for operand in operands])
        return (yield from self._announce(step, path, [(operands, shards) for shards in results]))

    def _scan(self, step: Step, operands: list[MeshValue], path: Path) -> Events:
        first, count = step.params["consts"], step.params["carry"]
        consts, carry, stacked = operands[:first], operands[first : first + count], operands[first + count :]
        rows = []
        for iteration in range(step.params["length"])[: self._most_iterations]:
            results = yield from self._run(step.bodies[0], [*consts, *carry, *stacked], (*path, (step, iteration, 0)))
            carry = results[:count]
            rows.append(results[count:])
        rows += rows[-1:] * (step.params["length"] - len(rows))
        ends = [([value], value.shards) for value in carry]
        for column in zip(*(rows[::-1] if step.params["reverse"] else rows), strict=True):
            ends.append((list(column), _each(lambda *items: np.stack(items), *(value.shards for value in column))))
        if not rows:
            assert step.eqn is not None
            avals: list[Any] = [variable.aval for variable in step.eqn.outvars[count:]]
            ends += [([], [np.zeros(aval.shape, aval.dtype)] * self._devices) for aval in avals]
        return (yield from self._announce(step, path, ends))

    def _while(self, step: Step, operands: list[MeshValue], path: Path) -> Events:
        first, second = step.params["cond_nconsts"], step.params["cond_nconsts"] + step.params["body_nconsts"]
        carry, decisions = operands[second:], list[MeshValue]()
        while True:
            tested, stepped = ((*path, (step, len(decisions), body)) for body in (0, 1))
            decisions += yield from self._run(step.bodies[0], [*operands[:first], *carry], tested)
            going = decisions[-1].shards
            if not any(shard.any() for shard in going) or len(decisions) - 1 == self._most_iterations:
                return (yield from self._announce(step, path, [([v, *decisions], v.shards) for v in carry]))
            results = yield from self._run(step.bodies[1], [*operands[first:second], *carry], stepped)
            if not all(shard.all() for shard in going):  # some devices, or under vmap some rows, have finished
                ends = [
                    ([new, old, decisions[-1]], _each(_unless_finished, going, new.shards, old.shards))
                    for new, old in zip(results, carry, strict=True)
                ]
                results = yield from self._announce(step, (*path, (step, len(decisions) - 1, 2)), ends)
            carry = results

    def _cond(self, step: Step, operands: list[MeshValue], path: Path) -> Events:
        taken = [int(np.clip(shard, 0, len(step.bodies) - 1)) for shard in operands[0].shards]
        results = {}
        for branch in sorted(set(taken)):
            results[branch] = yield from self._run(step.bodies[branch], operands[1:], (*path, (step, 0, branch)))
        ends = [
            (
                [*(values[position] for values in results.values()), operands[0]],
                [results[branch][position].shards[device] for device, branch in enumerate(taken)],
            )
            for position in range(len(step.outputs))
        ]
        return (yield from self._announce(step, path, ends))

    def _announce(self, step: Step, path: Path, results: list[tuple[list[MeshValue], Shards]]) -> Events:
        values = []
        for position, (operands, shards) in enumerate(results):
            value = MeshValue(shards, step.bit, step)
            for operand in operands:
                value.history |= operand.history
            size = sum(shard.nbytes for shard in distinct(shards))
            self.limits.held_bytes += size
            weakref.finalize(value, self.limits.release, size)
            values.append(value)
            yield Event(path, step, position, operands, value)
        return values


def _each(compute: Callable[..., Array], *operands: Shards) -> Shards:
    """For every device, but once for those that share their operands."""
    own = list(zip(*operands, strict=True))
    results = {key: compute(*arrays) for key, arrays in {tuple(map(id, arrays)): arrays for arrays in own}.items()}
    return [results[tuple(map(id, arrays))] for arrays in own]


def _unless_finished(going: Array, new: Array, old: Array) -> Array:
    return np.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)
