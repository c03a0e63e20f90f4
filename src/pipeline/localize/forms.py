"""The ways in which the devices' values can stand for one device's: replicated, sharded, or as partial results."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from pipeline.localize.mesh import AxisNames, Shards, SimulatedMesh, distinct
from pipeline.localize.operations import REDUCTIONS, reduced
from pipeline.numerics import tolerance
from pipeline.program.dtypes import epsilon
from pipeline.results.location import Difference, Edges, Margin
from pipeline.runtime.outputs import Array

_LEAST_MASK = 1e8


@dataclass(frozen=True)
class Form:
    dims: tuple[AxisNames, ...]  # the mesh axes that shard each dimension
    owed: tuple[tuple[str, str], ...] = ()  # (collective, axis) that would make it whole
    factor: float = 1.0
    runs: int = 1  # a reshape can merge a sharded dimension into an outer one: the shard then comes in so many runs

    @property
    def owed_axes(self) -> AxisNames:
        return tuple(axis for _, axis in self.owed)

    @property
    def is_plain(self) -> bool:
        return not self.owed and self.factor == 1

    def settled(self, shards: Shards, mesh: SimulatedMesh) -> Shards:
        for collective, axis in self.owed:
            shards = reduced(shards, mesh, collective, (axis,))
        return shards

    def shards_of(self, whole: Array, mesh: SimulatedMesh, devices: int) -> Shards:
        if self.runs == 1:
            return mesh.sharded([whole] * devices, self.dims)
        dim = next(dim for dim, axes in enumerate(self.dims) if axes and whole.shape[dim] % self.runs == 0)
        folded = whole.reshape((*whole.shape[:dim], self.runs, -1, *whole.shape[dim + 1 :]))
        cut = mesh.sharded([folded] * devices, (*self.dims[:dim], (), *self.dims[dim:]))
        return [piece.reshape((*piece.shape[:dim], -1, *piece.shape[dim + 2 :])) for piece in cut]


def layouts(
    local: tuple[int, ...], whole: tuple[int, ...], mesh: SimulatedMesh, axes: AxisNames
) -> Iterator[tuple[AxisNames, ...]]:
    """Every way to shard the dimensions of `whole` over some of the axes that gives `local`."""
    if not local or not whole:
        yield from [()] * (local == whole)
        return
    axes = mesh.dividing(axes)
    for count in range(len(axes) + 1):
        for chosen in itertools.permutations(axes, count):
            if local[0] * mesh.ways(chosen) == whole[0]:
                rest = tuple(axis for axis in axes if axis not in chosen)
                yield from ((chosen, *more) for more in layouts(local[1:], whole[1:], mesh, rest))


def find_form(
    shards: Shards, whole: Array, mesh: SimulatedMesh, axes: AxisNames, allowed: float, runs: Iterable[int] = ()
) -> Form | None:
    """The simplest form that fits. One with a factor comes last, and only with a factor that the mesh explains."""
    varying = [axis for axis in axes if mesh.varies(shards, axis)]
    collectives = ["pmax", "pmin"] if whole.dtype == bool else list(REDUCTIONS)
    forms = []
    for dims in layouts(shards[0].shape, whole.shape, mesh, axes):
        loose = [axis for axis in varying if not any(axis in entry for entry in dims)]
        folds = [run for run in runs if _folds(shards[0].shape, whole.shape, dims, run)]
        for chosen, run in itertools.product(itertools.product(collectives, repeat=len(loose)), (1, *folds)):
            forms.append(Form(dims, tuple(zip(chosen, loose, strict=True)), runs=run))
    for form in forms:
        if _agree(form.settled(shards, mesh), form.shards_of(whole, mesh, len(shards)), allowed):
            return form
    sizes = [[mesh.shape[axis] ** power for power in (-2.0, -1.0, 0.0, 1.0, 2.0)] for axis in mesh.dividing(mesh.shape)]
    for form in forms:
        if all(collective == "psum" for collective, _ in form.owed):
            held, pieces = form.settled(shards, mesh), form.shards_of(whole, mesh, len(shards))
            if found := _factor(held, pieces, allowed):
                for factor in map(np.prod, itertools.product(*sizes)):
                    if abs(found / factor - 1) < 1e-3 and factor != 1:
                        return replace(form, factor=float(factor))
    return None


def difference(
    shards: Shards, whole: Array, mesh: SimulatedMesh, axes: AxisNames, allowed: float | Array
) -> Difference | None:
    """Under the layout by which least differs."""
    found = []
    for dims in layouts(shards[0].shape, whole.shape, mesh, axes):
        regions = [mesh.region(device, whole.shape, dims) for device in range(len(shards))]
        found.append(compared(list(zip(range(len(shards)), regions, shards, strict=True)), whole, allowed))
    least = min(filter(None, found), key=lambda one: one["differing"], default=None)
    if least and not axes and len(distinct(shards)) == 1:
        least["devices"] = []
    return least


def compared(
    held: list[tuple[int, tuple[slice, ...], Array]], whole: Array, allowed: float | Array
) -> Difference | None:
    """`held` has each device with its region of `whole` and its shard. None if nothing differs."""
    wrong, devices, worst = np.zeros(whole.shape, bool), [], (0.0, [0], "", "")
    for device, region, shard in held:
        error = tolerance.distance(shard, whole[region])
        if (beyond := error > np.broadcast_to(allowed, whole.shape)[region]).any():
            wrong[region] |= beyond
            devices.append(device)
            at = np.unravel_index(np.argmax(error), error.shape)
            if error[at] > worst[0]:
                starts = [part.start for part in region if isinstance(part, slice)] + [0] * len(at)
                index = [int(offset + start) for offset, start in zip(at, starts, strict=False)]
                worst = (error[at], index, str(shard[at]), str(whole[region][at]))
    if not devices:
        return None
    return Difference(
        differing=int(wrong.sum()),
        elements=whole.size,
        devices=devices,
        index=worst[1],
        held=worst[2],
        expected=worst[3],
        factor=_factor([shard for *_, shard in held], [whole[region] for _, region, _ in held], float(np.min(allowed))),
        edges=_edges(wrong, held[0][2].shape),
    )


def _edges(wrong: Array, shard: tuple[int, ...]) -> Edges | None:
    """The narrowest margins of the shards that hold every wrong element, if they leave most of a shard out."""
    dims = [dim for dim, length in enumerate(shard) if 2 < length < wrong.shape[dim] and not wrong.shape[dim] % length]
    others = tuple(dim for dim in range(wrong.ndim) if dim not in dims)
    if not dims:
        return None
    places = [at % shard[dim] for dim, at in zip(dims, np.nonzero(wrong.any(others)), strict=True)]
    depths = np.array([np.minimum(at + 1, shard[dim] - at) for dim, at in zip(dims, places, strict=True)])

    def margin(number: int, among: Array) -> Margin:
        at, length = places[number][among], shard[dims[number]]
        first, last = at[at < length / 2] + 1, length - at[at >= length / 2]
        return Margin(dim=dims[number], first=int(first.max(initial=0)), last=int(last.max(initial=0)))

    def is_narrow(found: Margin) -> bool:
        return max(found["first"], found["last"]) <= max(1, shard[found["dim"]] // 4)

    numbers, everything = range(len(dims)), np.ones(len(places[0]), bool)
    if margins := [found for number in numbers if is_narrow(found := margin(number, everything))]:
        return Edges(margins=margins, at_corners=len(margins) > 1)
    margins = [margin(number, depths[number] == depths.min(0)) for number in numbers]
    return Edges(margins=margins, at_corners=False) if all(map(is_narrow, margins)) else None


def is_inexact(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def largest(shards: Shards) -> float:
    """The greatest finite magnitude, but for a mask's stand-in for infinity, beside which anything would agree."""
    sizes = [np.abs(shard) for shard in distinct(shards) if shard.dtype != bool]

    def greatest(below: float) -> float:
        return max((float(np.max(size, initial=0, where=size < below)) for size in sizes), default=1.0)

    top = greatest(np.inf)
    rest = greatest(top / 2) if top >= _LEAST_MASK else top
    return rest if 0 < rest < top / _LEAST_MASK**0.5 else top


def perturbed_by_rounding(array: Array, random: np.random.Generator) -> Array:
    """By a few units in the last place of float32 or wider. A narrower type is upcast before it is computed with."""
    if not is_inexact(array) or array.dtype.itemsize < 4:
        return array
    return np.asarray(array * (1 + 8 * epsilon(array.dtype) * random.uniform(-1, 1, array.shape)), array.dtype)


def _folds(local: tuple[int, ...], whole: tuple[int, ...], dims: tuple[AxisNames, ...], runs: int) -> bool:
    dim = next((dim for dim, axes in enumerate(dims) if axes and whole[dim] % runs == 0), None)
    return dim is not None and local[dim] % runs == 0


def _agree(shards: Shards, pieces: Shards, allowed: float) -> bool:
    pairs = {(id(shard), id(piece)): (shard, piece) for shard, piece in zip(shards, pieces, strict=True)}
    for shard, piece in pairs.values():
        corner = (slice(4),) * shard.ndim  # most forms fail, and a few elements show it
        for ours, theirs in [(shard[corner], piece[corner])] * (shard.size > 4096) + [(shard, piece)]:
            if (ours == theirs).all():
                continue
            got, wanted = np.asarray(ours), np.asarray(theirs)
            own = 4 * epsilon(wanted.dtype) * tolerance.magnitude(wanted) if is_inexact(wanted) else 0.0
            if (tolerance.distance(got, wanted) > np.maximum(allowed, own)).any():
                return False
    return True


def _factor(shards: Shards, pieces: Shards, allowed: float) -> float | None:
    if pieces[0].dtype == bool or not pieces[0].size:
        return None
    at = np.unravel_index(np.argmax(np.abs(pieces[0])), pieces[0].shape)
    factor = (complex(shards[0][at]) / complex(pieces[0][at])).real if pieces[0][at] else 0.0
    if not np.isfinite(factor) or factor == 0:
        return None
    scaled = [np.asarray(piece * factor) for piece in pieces]
    return factor if _agree(shards, scaled, 2 * allowed * max(1.0, abs(factor))) else None
