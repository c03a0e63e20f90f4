"""Layouts worth a look: for each shape of mesh, the estimate is walked downhill, and all that it passes is kept."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.classes import dimensions
from pipeline.layouts.estimate import Estimate, Estimator
from pipeline.layouts.sites import Axis, Choice, LayoutAxes, Splits, Storage

Choices = tuple[Choice, ...]

_NAMES = "xyz"
_STORES: tuple[Storage | None, ...] = (None, "weights", "optimizer")
_MOST_CLASSES, _MOST_PAIRS, _MOST_CHOICES, _MOST_SHAPES = 16, 24, 8, 48
_REFINED = 4  # of the meshes, those whose best layout is then changed one class at a time
_PRICE_OF_WORD = 1.004  # of each axis, class and storage: the estimate cannot be trusted on less
_PRICE_OF_EXCESS = 4  # a layout that needs twice the memory that there is counts as 2**4 times slower


@dataclass(frozen=True)
class LayoutCandidate:
    axes: LayoutAxes  # with nothing that has no effect
    estimate: Estimate
    inputs_only: bool = False

    @cached_property
    def wordiness(self) -> float:
        """A factor on its time, so that of two layouts that are about as fast the plainer wins."""
        words = sum(2 + sum(2 - (each.beside is None) for each in a.choices) + bool(a.stores) for a in self.axes)
        return float(_PRICE_OF_WORD**words)

    def cost(self, limit: int | None, time_factor: float = 1, memory_factor: float = 1) -> float:
        excess = max(1, self.estimate.memory_bytes * memory_factor / limit) if limit else 1
        return float(self.estimate.time_s * time_factor * excess**_PRICE_OF_EXCESS * self.wordiness)


class Candidates:
    def __init__(self, anatomy: Anatomy, estimator: Estimator, limit: int | None, expired: Callable[[], bool]) -> None:
        self._anatomy, self._estimator, self._limit, self._expired = anatomy, estimator, limit, expired
        self._known: dict[LayoutAxes, LayoutCandidate] = {}
        self._estimates: dict[tuple[tuple[int, ...], bytes], Estimate] = {}
        self._merges = True
        sites = anatomy.sites
        weight = np.zeros(anatomy.classes.count + 1)
        np.add.at(weight, sites.numbers, estimator.seconds[:, None])
        graph, classes = anatomy.graph, anatomy.classes.of
        steps = {classes.get((value, 0)) for value in graph.scanned}  # of loops, such as the layers
        steps -= {classes[each] for kernel in graph.kernels.values() for each in dimensions(kernel[0])}
        ranked = np.argsort(-weight[:-1], kind="stable").tolist()
        heaviest = [number for number in ranked if number not in steps][:_MOST_CLASSES]
        self._plain = [Choice(number) for number in heaviest]
        pairs = (
            Choice(classes[one], classes[other])
            for value in sorted(graph.inputs, key=lambda value: -value.bytes)
            if len(dimensions(value)) > 2
            for one, other in itertools.permutations(dimensions(value), 2)
        )
        wanted = (pair for pair in dict.fromkeys(pairs) if set(pair) <= set(heaviest) and pair.split != pair.beside)
        self._paired = list(itertools.islice(wanted, _MOST_PAIRS))

    def on(self, devices: int, per_node: int | None, fixed: Mapping[str, int] | None) -> list[LayoutCandidate]:
        """`fixed` is a mesh that must be kept."""
        if fixed:
            meshes = [tuple(Axis(name, length) for name, length in fixed.items())]
        else:
            meshes = [tuple(map(Axis, _NAMES, shape)) for shape in mesh_shapes(devices, per_node)]
        self._known, self._estimates, self._merges = {}, {}, not fixed
        self._candidate(meshes[0])
        probes = [mesh for mesh in meshes if len(mesh) == 2 and mesh[1].length <= (per_node or devices)]
        roles = self._roles(meshes[0], probes[-1:] + probes[:1])
        bests = sorted((self._assign(mesh, roles) for mesh in meshes), key=self._cost)
        for axes in bests[:_REFINED]:
            for position in range(len(axes)):
                axes = self._refine(axes, position, pairs=True)
        plainest: dict[int, LayoutCandidate] = {}  # of those that shard alike, and so share an estimate
        for candidate in self._known.values():
            rival = plainest.get(id(candidate.estimate), candidate)
            plainest[id(candidate.estimate)] = min(rival, candidate, key=lambda each: each.cost(None))
        return list(plainest.values())

    def usual(self, devices: int) -> list[LayoutCandidate]:
        """Data parallelism, with nothing but the inputs' specs as people write it, and FSDP."""
        anatomy = self._anatomy
        of_inputs = {anatomy.classes.of[each] for value in anatomy.graph.inputs for each in dimensions(value)}
        batches = [choice for choice in self._plain if choice.split in of_inputs - anatomy.parameter_classes]
        options = [self._candidate((Axis(_NAMES[0], devices, (batch,)),)) for batch in batches]
        if not (options := [option for option in options if option.axes[0].choices]):
            return []
        parallel = min(options, key=lambda option: option.cost(None))
        fully_sharded = self._candidate((parallel.axes[0]._replace(stores="weights"),))
        return [replace(parallel, inputs_only=True), *([fully_sharded] if fully_sharded.axes[0].stores else [])]

    def _roles(self, flat: LayoutAxes, probes: Sequence[LayoutAxes]) -> list[Choices]:
        """Lists of classes that go well on one axis: grown from each class, alone and beside the best of the rest."""
        longest = max(range(len(flat)), key=lambda position: flat[position].length)
        alone = [self._refine(_with(flat, longest, (seed,), "weights"), longest, pairs=False) for seed in self._plain]
        best = min(alone, key=self._cost, default=flat)
        found = [axes[longest].choices for axes in (*alone, self._refine(best, longest, pairs=True))]
        for probe in dict.fromkeys(probes):
            outer = self._cheapest(_with(probe, 0, choices, "weights") for choices in found)
            grown = [self._refine(_with(outer, 1, (seed,), None), 1, pairs=False) for seed in self._plain]
            grown += [self._refine(axes, 1, pairs=True) for axes in sorted(grown, key=self._cost)[:1]]
            found += [axes[1].choices for axes in grown]
        return list(dict.fromkeys([(), *found, *((seed,) for seed in self._plain)]))

    def _assign(self, axes: LayoutAxes, roles: list[Choices]) -> LayoutAxes:
        """Each axis in turn takes the role and the storage that suit the others best."""
        axes = tuple(axis._replace(stores="weights") for axis in axes)
        for position in sorted(range(len(axes)), key=lambda position: -axes[position].length) * 2:
            axes = self._cheapest(_with(axes, position, choices, axes[position].stores) for choices in roles)
        storings = itertools.product(_STORES, repeat=len(axes))
        return self._cheapest(
            tuple(axis._replace(stores=what) for axis, what in zip(axes, storing, strict=True)) for storing in storings
        )

    def _refine(self, axes: LayoutAxes, position: int, *, pairs: bool) -> LayoutAxes:
        """Adds classes to one axis for as long as that pays."""
        while len(now := axes[position].choices) < _MOST_CHOICES and not self._expired():
            lists = [each for new in self._plain if new not in now for each in ((*now, new), (new, *now))]
            lists += [(new, *now) for new in self._paired if pairs and new not in now]
            longer = self._cheapest([axes, *(_with(axes, position, each, axes[position].stores) for each in lists)])
            if self._cost(longer) >= self._cost(axes):
                break
            axes = longer
        return axes

    def _cheapest(self, options: Iterable[LayoutAxes]) -> LayoutAxes:
        return next(iter(options)) if self._expired() else min(options, key=self._cost)

    def _cost(self, axes: LayoutAxes) -> float:
        return self._candidate(axes).cost(self._limit)

    def _candidate(self, axes: LayoutAxes) -> LayoutCandidate:
        if axes not in self._known:
            splits = self._anatomy.sites.split(axes)
            if self._merges and (merged := _merged(axes, splits)) is not None:
                self._known[axes] = self._candidate(merged)
                return self._known[axes]
            key = tuple(axis.length for axis in axes), splits.columns.astype(np.int8).tobytes()
            if key not in self._estimates:
                self._estimates[key] = self._estimator(axes, splits)
            self._known[axes] = LayoutCandidate(self._plainest(axes, splits), self._estimates[key])
        return self._known[axes]

    def _plainest(self, axes: LayoutAxes, splits: Splits) -> LayoutAxes:
        numbers, plain = self._anatomy.sites.numbers, []
        for axis, columns, turns in zip(axes, splits.columns, splits.turns, strict=True):
            used = set(numbers[turns == 0, columns[turns == 0]].tolist())
            choices = tuple(choice for choice in axis.choices if choice.split in used)
            plain.append(axis._replace(choices=choices, stores=axis.stores if (turns > 0).any() else None))
        return tuple(plain)


def mesh_shapes(devices: int, per_node: int | None) -> list[tuple[int, ...]]:
    """Of up to three axes, the flat one first. Where there are more, the last lies within a node."""

    def factorings(count: int, most: int) -> Iterator[tuple[int, ...]]:
        yield (count,)
        for last in range(2, count // 2 + 1) if most > 1 else ():
            if count % last == 0:
                yield from ((*rest, last) for rest in factorings(count // last, most - 1))

    node = min(per_node or devices, devices)

    def suits(shape: tuple[int, ...]) -> bool:
        """No axis holds a part of one node and a part of another, unless the count leaves no choice."""
        spans = [math.prod(shape[start:]) for start in range(1, len(shape))]
        whole = devices % node or all(node % span == 0 or span % node == 0 for span in spans)
        return bool(whole) and (len(shape) < 3 or shape[-1] <= node)

    return sorted(filter(suits, factorings(devices, len(_NAMES))), key=lambda s: (len(s), s[::-1]))[:_MOST_SHAPES]


def _with(axes: LayoutAxes, position: int, choices: Choices, stores: Storage | None) -> LayoutAxes:
    return (*axes[:position], axes[position]._replace(choices=choices, stores=stores), *axes[position + 1 :])


def _merged(axes: LayoutAxes, splits: Splits) -> LayoutAxes | None:
    """With two neighbours that do the same made one, if there are such."""
    for position in range(len(axes) - 1):
        one, other = axes[position : position + 2]
        is_alike = (one.choices, one.stores) == (other.choices, other.stores) and one.choices
        if is_alike or np.array_equal(splits.columns[position], splits.columns[position + 1]):
            both = axes[position]._replace(length=axes[position].length * axes[position + 1].length)
            fewer = (*axes[:position], both, *axes[position + 2 :])
            return tuple(axis._replace(name=name) for axis, name in zip(fewer, _NAMES, strict=False))
    return None
