"""What a value of the sharded program is compared with."""

import difflib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

from pipeline.localize.simulator import Event, MeshSimulator, MeshValue
from pipeline.localize.steps import Body, Step
from pipeline.runtime.outputs import Array

_Moment = tuple[float, ...]  # these sort in the order in which the events of one program come
_Round = tuple[str | None, bool, int | None, int] | None


class Counterparts(Protocol):
    @property
    def against(self) -> Literal["one_device", "reference"]: ...

    def of(self, event: Event) -> Sequence[Array]:
        """The values that the event's result may stand for."""


class OneDeviceRun:
    """The same function traced for one device. It keeps pace with the sharded one, so neither keeps old values."""

    against: Literal["one_device"] = "one_device"

    def __init__(self, sharded: Body, single: Body, simulator: MeshSimulator) -> None:
        self._counterparts = dict(_aligned(sharded, single))
        self._events = simulator.events()
        self._next = next(self._events, None)

    def of(self, event: Event) -> Sequence[Array]:
        if event.step not in self._counterparts:
            return []
        moment = _moment(event, self._counterparts)
        while self._next and _moment(self._next, {}) < moment:
            self._next = next(self._events, None)
        return self._next.result.shards if self._next and _moment(self._next, {}) == moment else []


class Pool:
    """Every value of another program, in which the same value may come anywhere."""

    against: Literal["reference"] = "reference"

    def __init__(self, simulator: MeshSimulator) -> None:
        self._values: list[MeshValue] = []  # which count against the limits for as long as they are kept
        self._by_kind: dict[object, list[Array]] = defaultdict(list)
        self._rounds: set[_Round] = set()
        for value in simulator.inputs:
            self._keep(value, None)
        simulator.finish(lambda event: self._keep(event.result, _round(event)))

    def _keep(self, value: MeshValue, within: _Round) -> None:
        shard = value.shards[0]
        self._values.append(value)
        self._rounds.add(within)
        self._by_kind[shard.dtype, shard.ndim].append(shard)
        self._by_kind[shard.dtype, shard.ndim, within].append(shard)

    def of(self, event: Event) -> Sequence[Array]:
        shard, within = event.result.shards[0], _round(event)
        alike = self._by_kind[shard.dtype, shard.ndim]
        if within and within in self._rounds:  # both run this very loop; its other rounds would only square the work
            alike = [whole for each in (within, None) for whole in self._by_kind[shard.dtype, shard.ndim, each]]
        if event.step.place.manual:
            return [whole for whole in alike if whole.size >= shard.size]
        return [whole for whole in alike if whole.shape == shard.shape]


def _round(event: Event) -> _Round:
    """Of the outermost loop around it."""
    for step, iteration, _ in event.path:
        if step.name != "cond":
            return step.place.source, step.place.backward, step.params.get("length"), iteration
    return None


def _aligned(sharded: Body, single: Body) -> Iterator[tuple[Step, Step]]:
    """The steps that come from the same expression. Shapes and the device count can add steps to either side."""
    for step, counterpart in _paired(sharded.steps, single.steps):
        yield step, counterpart
        if step.params.get("length") == counterpart.params.get("length") and len(step.bodies) == len(
            counterpart.bodies
        ):
            for bodies in zip(step.bodies, counterpart.bodies, strict=True):
                yield from _aligned(*bodies)


def _paired(ours: Sequence[Step], theirs: Sequence[Step], frames: int | None = None) -> Iterator[tuple[Step, Step]]:
    """By their stacks, and what is left by its innermost frame: a script's second run may wrap a function twice."""
    texts = [[(s.name, s.place.stack[:frames], s.place.backward, len(s.outputs)) for s in of] for of in (ours, theirs)]
    if texts[0] == texts[1]:
        yield from zip(ours, theirs, strict=True)
        return
    for kind, start, end, other, other_end in difflib.SequenceMatcher(None, texts[0], texts[1], False).get_opcodes():
        if kind == "equal":
            yield from zip(ours[start:end], theirs[other:other_end], strict=True)
        elif kind == "replace" and frames is None:
            yield from _paired(ours[start:end], theirs[other:other_end], 1)


def _moment(event: Event, counterparts: dict[Step, Step]) -> _Moment:
    around = [n for step, iteration, body in event.path for n in (counterparts.get(step, step).number, iteration, body)]
    return (*around, counterparts.get(event.step, event.step).number, math.inf, event.position)
