"""The ways in which the devices' values can stand for one device's: whole, in pieces, or as parts yet to be reduced."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from pipeline.localize.grid import Axes, Blocks, Grid, distinct
from pipeline.localize.operations import REDUCTIONS, reduced
from pipeline.numerics import tolerance
from pipeline.results.location import Difference
from pipeline.runtime.outputs import Array


@dataclass(frozen=True)
class Form:
    dims: tuple[Axes, ...]  # the mesh axes that split each dimension
    owed: tuple[tuple[str, str], ...] = ()  # (collective, axis) that would make it whole
    factor: float = 1.0
    runs: int = 1  # a reshape can merge a split dimension into an outer one: the piece then comes in so many runs

    @property
    def owed_axes(self) -> Axes:
        return tuple(axis for _, axis in self.owed)

    @property
    def is_plain(self) -> bool:
        return not self.owed and self.factor == 1

    def settled(self, blocks: Blocks, grid: Grid) -> Blocks:
        for collective, axis in self.owed:
            blocks = reduced(blocks, grid, collective, (axis,))
        return blocks

    def pieces(self, whole: Array, grid: Grid, devices: int) -> Blocks:
        if self.runs == 1:
            return grid.split([whole] * devices, self.dims)
        dim = next(dim for dim, axes in enumerate(self.dims) if axes and whole.shape[dim] % self.runs == 0)
        folded = whole.reshape((*whole.shape[:dim], self.runs, -1, *whole.shape[dim + 1 :]))
        cut = grid.split([folded] * devices, (*self.dims[:dim], (), *self.dims[dim:]))
        return [piece.reshape((*piece.shape[:dim], -1, *piece.shape[dim + 2 :])) for piece in cut]


def layouts(local: tuple[int, ...], whole: tuple[int, ...], grid: Grid, axes: Axes) -> Iterator[tuple[Axes, ...]]:
    """Every way to split the dimensions of `whole` over some of the axes that gives `local`."""
    if not local or not whole:
        yield from [()] * (local == whole)
        return
    for count in range(len(axes) + 1):
        for chosen in itertools.permutations(axes, count):
            if local[0] * grid.ways(chosen) == whole[0]:
                rest = tuple(axis for axis in axes if axis not in chosen)
                yield from ((chosen, *more) for more in layouts(local[1:], whole[1:], grid, rest))


def find_form(
    blocks: Blocks, whole: Array, grid: Grid, axes: Axes, allowed: float, runs: Iterable[int] = ()
) -> Form | None:
    """The simplest form that fits. One with a factor comes last, and only with a factor that the mesh explains."""
    varying = [axis for axis in axes if grid.varies(blocks, axis)]
    collectives = ["pmax", "pmin"] if whole.dtype == bool else list(REDUCTIONS)
    forms = []
    for dims in layouts(blocks[0].shape, whole.shape, grid, axes):
        loose = [axis for axis in varying if not any(axis in entry for entry in dims)]
        folds = [run for run in runs if _folds(blocks[0].shape, whole.shape, dims, run)]
        for chosen, run in itertools.product(itertools.product(collectives, repeat=len(loose)), (1, *folds)):
            forms.append(Form(dims, tuple(zip(chosen, loose, strict=True)), runs=run))
    for form in forms:
        if _agree(form.settled(blocks, grid), form.pieces(whole, grid, len(blocks)), allowed):
            return form
    sizes = [[size**power for power in (-2.0, -1.0, 0.0, 1.0, 2.0)] for size in grid.shape.values()]
    for form in forms:
        if all(collective == "psum" for collective, _ in form.owed):
            held, pieces = form.settled(blocks, grid), form.pieces(whole, grid, len(blocks))
            if found := _factor(held, pieces, allowed):
                for factor in map(np.prod, itertools.product(*sizes)):
                    if abs(found / factor - 1) < 1e-3 and factor != 1:
                        return replace(form, factor=float(factor))
    return None


def difference(blocks: Blocks, whole: Array, grid: Grid, axes: Axes, allowed: float | Array) -> Difference | None:
    """Under the layout by which least differs."""
    found = []
    for dims in layouts(blocks[0].shape, whole.shape, grid, axes):
        regions = [grid.region(device, whole.shape, dims) for device in range(len(blocks))]
        found.append(compared(list(zip(range(len(blocks)), regions, blocks, strict=True)), whole, allowed))
    least = min(filter(None, found), key=lambda one: one["differing"], default=None)
    if least and not axes and len(distinct(blocks)) == 1:
        least["devices"] = []
    return least


def compared(
    held: list[tuple[int, tuple[slice, ...], Array]], whole: Array, allowed: float | Array
) -> Difference | None:
    """`held` has each device with its region of `whole` and its block. None if nothing differs."""
    wrong, devices, worst = np.zeros(whole.shape, bool), [], (0.0, [0], "", "")
    for device, region, block in held:
        error = tolerance.distance(block, whole[region])
        if (beyond := error > np.broadcast_to(allowed, whole.shape)[region]).any():
            wrong[region] |= beyond
            devices.append(device)
            at = np.unravel_index(np.argmax(error), error.shape)
            if error[at] > worst[0]:
                starts = [part.start for part in region if isinstance(part, slice)] + [0] * len(at)
                index = [int(offset + start) for offset, start in zip(at, starts, strict=False)]
                worst = (error[at], index, str(block[at]), str(whole[region][at]))
    if not devices:
        return None
    return Difference(
        differing=int(wrong.sum()),
        elements=whole.size,
        devices=devices,
        index=worst[1],
        held=worst[2],
        expected=worst[3],
        factor=_factor([block for *_, block in held], [whole[region] for _, region, _ in held], float(np.min(allowed))),
    )


def is_inexact(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def largest(blocks: Blocks) -> float:
    """The greatest finite magnitude."""
    sizes = (np.abs(block) for block in distinct(blocks) if block.dtype != bool)
    return max((float(np.max(size, initial=0, where=np.isfinite(size))) for size in sizes), default=1.0)


def _folds(local: tuple[int, ...], whole: tuple[int, ...], dims: tuple[Axes, ...], runs: int) -> bool:
    dim = next((dim for dim, axes in enumerate(dims) if axes and whole[dim] % runs == 0), None)
    return dim is not None and local[dim] % runs == 0


def _agree(blocks: Blocks, pieces: Blocks, allowed: float) -> bool:
    pairs = {(id(block), id(piece)): (block, piece) for block, piece in zip(blocks, pieces, strict=True)}
    for block, piece in pairs.values():
        corner = (slice(4),) * block.ndim  # most forms fail, and a few elements show it
        for got, wanted in [(block[corner], piece[corner])] * (block.size > 4096) + [(block, piece)]:
            if not (got == wanted).all() and (tolerance.distance(np.asarray(got), np.asarray(wanted)) > allowed).any():
                return False
    return True


def _factor(blocks: Blocks, pieces: Blocks, allowed: float) -> float | None:
    if pieces[0].dtype == bool or not pieces[0].size:
        return None
    at = np.unravel_index(np.argmax(np.abs(pieces[0])), pieces[0].shape)
    factor = float(np.real(np.complex128(blocks[0][at]) / np.complex128(pieces[0][at])))
    if not np.isfinite(factor) or factor == 0:
        return None
    scaled = [np.asarray(piece * factor) for piece in pieces]
    return factor if _agree(blocks, scaled, 2 * allowed * max(1.0, abs(factor))) else None
