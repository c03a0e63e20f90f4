"""Halos, and all else that only moves elements: the way by which the wrong ones came.

An edge or a halo has no counterpart on one device, and a shard that is rolled is wrong until its edge is replaced. So
moved elements are judged only when something is computed from them. Each carries its route: the steps that moved it.
A fault lies where wrong elements pass and no right one does.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.localize.divergences import Note, divergence_at
from pipeline.localize.forms import compared, largest
from pipeline.localize.mesh import AxisNames, Shards, SimulatedMesh
from pipeline.localize.operations import evaluate
from pipeline.localize.simulator import Event, MeshValue
from pipeline.localize.steps import Step
from pipeline.numerics import tolerance
from pipeline.program.dtypes import epsilon
from pipeline.results.location import Divergence
from pipeline.runtime.outputs import Array

# With the operands whose elements are moved. The others say where to.
MOVES = {
    **dict.fromkeys(("slice", "concatenate", "pad", "rev", "split", "reshape", "squeeze", "transpose"), slice(None)),
    **dict.fromkeys(("ppermute", "all_gather", "all_to_all", "broadcast_in_dim", "stack"), slice(None)),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}
_Leg = tuple[Step, int]  # and which of its operands; -1 for what it fills in


@dataclass(frozen=True)
class _Moved:
    routes: Shards
    wrong: Shards  # none if it has no counterpart
    divergence: Divergence | None


class Routes:
    """It watches a `Lockstep`. Routes are numbered, and the numbers moved by the same steps as the elements."""

    def __init__(self) -> None:
        self._routes: list[tuple[_Leg, ...]] = [()]
        self._numbers: dict[tuple[int, _Leg], int] = {}
        self._moved = WeakKeyDictionary[MeshValue, _Moved]()
        self.divergence: Divergence | None = None  # of the first wrong ones that were used
        self._right: set[int] = set()
        self._wrong: set[int] = set()

    def at_fault(self) -> list[Step]:
        """In the program's order."""
        right = {leg for number in self._right - self._wrong for leg in self._routes[number]}
        steps = {leg[0] for number in self._wrong for leg in self._routes[number] if leg not in right}
        return sorted(steps, key=lambda step: step.number)

    def watch(self, event: Event, operands: list[Note], wholes: Sequence[Array]) -> None:
        step, shards = event.step, event.result.shards
        if step.name not in MOVES or not step.place.axes or shards[0].dtype not in (np.float32, np.float64):
            for used in filter(None, map(self._moved.get, event.operands)):
                self.divergence = self.divergence or used.divergence
                for numbers, mask in zip(used.routes, used.wrong, strict=False):
                    self._wrong.update(np.unique(numbers[mask]).tolist())
                    self._right.update(np.unique(numbers[~mask]).tolist())
            return
        moved = list(range(len(operands)))[MOVES[step.name]]
        if any(event.operands[n] not in self._moved and not operands[n].is_sound for n in moved):
            return
        given = [self._left(v, (step, n)) if n in moved else v.shards for n, v in enumerate(event.operands)]
        filled = self._number(0, (step, -1))
        arrived = evaluate(step, given, len(shards))[event.position]
        routes = [np.where(numbers > 0, numbers, filled).astype(int) for numbers in arrived]
        self._moved[event.result] = _Moved(routes, *self._judged(event, wholes))

    def _left(self, value: MeshValue, leg: _Leg) -> Shards:
        """The routes of its elements with one more leg, in the value's own type."""
        routes = self._moved[value].routes if value in self._moved else [np.zeros_like(s, int) for s in value.shards]
        table = np.zeros(len(self._routes), value.shards[0].dtype)
        for number in np.unique(routes).tolist():
            table[number] = self._number(number, leg)
        return [np.asarray(table[numbers]) for numbers in routes]

    def _number(self, before: int, leg: _Leg) -> int:
        if (before, leg) not in self._numbers:
            self._numbers[before, leg] = len(self._routes)
            self._routes.append((*self._routes[before], leg))
        return self._numbers[before, leg]

    def _judged(self, event: Event, wholes: Sequence[Array]) -> tuple[Shards, Divergence | None]:
        """Against the counterpart that fits best. If half the elements differ, it is another value altogether."""
        shards, mesh = event.result.shards, event.step.place.mesh
        varying = tuple(axis for axis in event.step.place.axes if mesh.varies(shards, axis))
        allowed, fits = 16 * epsilon(shards[0].dtype) * largest(shards), []
        for whole in (whole for whole in wholes if (whole.ndim, whole.dtype) == (shards[0].ndim, shards[0].dtype)):
            for regions in _windows(shards[0].shape, whole.shape, mesh, varying):
                held = list(zip(itertools.count(), regions, shards))
                fits.append(([tolerance.distance(shard, whole[at]) > allowed for _, at, shard in held], held, whole))
        if not fits:
            return [], None
        wrong, held, whole = min(fits, key=lambda fit: np.mean(fit[0]))
        if np.mean(wrong) >= 0.5:
            return [], None
        difference = compared(held, whole, allowed)
        return wrong, difference and divergence_at(event) | {"difference": difference}


def _windows(
    local: tuple[int, ...], whole: tuple[int, ...], mesh: SimulatedMesh, axes: AxisNames
) -> Iterator[list[tuple[slice, ...]]]:
    """Each device's region, for every way to shard over all the axes. Shards with halos overlap."""
    for chosen in itertools.product(range(len(local)), repeat=len(axes)):
        dims = [[axis for axis, at in zip(axes, chosen, strict=True) if at == dim] for dim in range(len(local))]
        strides = [(w - n) // max(1, mesh.ways(over) - 1) for n, w, over in zip(local, whole, dims, strict=True)]
        layout = list(zip(local, strides, dims, strict=True))
        if whole == tuple(n + stride * (mesh.ways(over) - 1) for n, stride, over in layout) and all(
            n / 3 <= stride <= n for n, stride, over in layout if over
        ):
            starts = ([mesh.index(device, over) * stride for _, stride, over in layout] for device in range(mesh.size))
            yield [tuple(slice(start, start + n) for start, n in zip(at, local, strict=True)) for at in starts]
