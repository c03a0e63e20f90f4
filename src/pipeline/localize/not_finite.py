"""Where the first NaN or infinity arises that reaches an output. One that is masked out on the way is left behind."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.localize.divergences import operation
from pipeline.localize.forms import is_inexact
from pipeline.localize.simulator import Event, MeshSimulator, MeshValue
from pipeline.localize.steps import Step
from pipeline.results.location import NotFinite
from pipeline.runtime.outputs import Array


@dataclass(frozen=True)
class _Origin:
    order: int
    step: Step | None = None
    input: str | None = None
    after: "_Origin | None" = None  # the infinity that became this NaN


def described(outputs: Sequence[tuple[str, Array]]) -> NotFinite | None:
    """Without its origin. None if every output is finite."""
    counts = {path: int(array.size - np.isfinite(array).sum()) for path, array in outputs if is_inexact(array)}
    affected = [(path, array) for path, array in outputs if counts.get(path)]
    if not affected:
        return None
    first = affected[0][1][~np.isfinite(affected[0][1])][0]
    return NotFinite(
        outputs=[path for path, _ in affected],
        count=sum(counts.values()),
        elements=sum(array.size for _, array in affected),
        value="nan" if any(np.isnan(array).any() for _, array in affected) else "inf" if first.real > 0 else "-inf",
        source=None,
        operation=None,
        backward=False,
        input=None,
        infinity_source=None,
    )


def add_origin(found: NotFinite, simulator: MeshSimulator, input_names: Sequence[str]) -> NotFinite:
    nans, infinities = WeakKeyDictionary[MeshValue, _Origin](), WeakKeyDictionary[MeshValue, _Origin]()
    kinds, order = ((infinities, np.isinf), (nans, np.isnan)), itertools.count()
    for (value, name), (origins, test) in itertools.product(zip(simulator.inputs, input_names, strict=True), kinds):
        if is_inexact(value.shards[0]) and test(value.shards[0]).any():
            origins[value] = _Origin(next(order), input=name)

    def watch(event: Event) -> None:
        shard = event.result.shards[0]
        for origins, test in kinds if is_inexact(shard) else ():
            if (hit := test(shard)).any():
                operands = _that_reach(event, hit)
                before = _earliest(infinities, operands) if origins is nans else None
                origins[event.result] = _earliest(origins, operands) or _Origin(next(order), event.step, after=before)

    outputs = simulator.finish(watch)
    origin = _earliest(nans if found["value"] == "nan" else infinities, outputs)
    if origin is None:
        return found
    found = found.copy()
    found["input"] = origin.input
    if origin.step:
        found["source"], found["operation"] = origin.step.place.source, operation(origin.step)
        found["backward"] = origin.step.place.backward
    if origin.after and origin.after.step:
        found["infinity_source"] = origin.after.step.place.source
    return found


def _that_reach(event: Event, hit: Array) -> list[MeshValue]:
    """The operands that may have given the elements in `hit`."""
    if event.step.name == "select_n":
        which = np.broadcast_to(event.operands[0].shards[0], hit.shape)[hit]
        return [case for number, case in enumerate(event.operands[1:]) if (which == number).any()]
    return event.operands


def _earliest(origins: WeakKeyDictionary[MeshValue, _Origin], values: Sequence[MeshValue]) -> _Origin | None:
    return min((origins[value] for value in values if value in origins), key=lambda one: one.order, default=None)
