"""A layout's time and memory in under a millisecond, without a compiler. It only chooses what is worth compiling."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.graph import FlatValue, Op, Schedule
from pipeline.layouts.roles import reached
from pipeline.layouts.sites import Integers, LayoutAxes, Splits
from pipeline.layouts.speeds import EXCHANGE, GATHER, REDUCE, SCATTER, SHIFT, Speeds
from pipeline.program.factors import Letters, Lowering

Floats = NDArray[np.float64]

# Weights and their gradients can travel while other layers compute: this share of that travel, behind this share of
# the computation.
_HIDDEN_TRAVEL, _HIDING_COMPUTE = 0.6, 0.5
_GATHERED_SHARE = 0.5  # of the moves that the compiler may do by gathering, those that it does
_STILL = -1000


class Estimate(NamedTuple):
    time_s: float
    compute_s: float
    memory_bytes: float


class _Move(NamedTuple):
    """An array on its way from one site to another."""

    source: int
    target: int
    columns: tuple[tuple[int, int], ...]  # for each of its dimensions, the column at either site, or -1
    summed: tuple[int, ...]  # the source's columns that leave partial results
    bytes: int
    read: bool  # by a kernel
    added_up: int = 1  # over as many steps, before an all-reduce


class Estimator:
    def __init__(self, anatomy: Anatomy, speeds: Speeds) -> None:
        self._anatomy, self._sites, self._speeds = anatomy, anatomy.sites, speeds
        graph, sites = anatomy.graph, anatomy.sites
        held = _held(graph)
        self.seconds = np.zeros(sites.count)  # of each site, on one device
        for operation in graph.operations:
            if operation.rule.flops:
                rate = speeds.flops(operation.operands[0].dtype)
                self.seconds[sites.of[operation]] += operation.runs * operation.rule.flops / rate
        for value in held:  # written once and read once
            self.seconds[sites.of[value]] += value.runs * 2 * value.bytes / speeds.bandwidth
        reused = {graph.outputs[out] for out, into in anatomy.state.items() if anatomy.program.inputs[into].donated}
        lives = Counter[tuple[int, int, int]]()
        for value in held.keys() - (reused - set(graph.inputs)):
            lives[sites.of[value], *held[value]] += value.bytes
        self._lives = np.array(sorted((*life, size) for life, size in lives.items()), np.int64).reshape(-1, 4).T
        self._tabulate(self._moves())
        self._halos = self._find_halos()

    def __call__(self, axes: LayoutAxes, splits: Splits) -> Estimate:
        links = self._speeds.links([axis.length for axis in axes])
        ways = splits.ways.prod(axis=1)
        seconds, reading_s, passing = self._move(axes, splits, links)
        compute_s = float((self.seconds / ways).sum()) + reading_s
        hidden_s = min(_HIDDEN_TRAVEL * seconds[self._of_weights].sum(), _HIDING_COMPUTE * compute_s)
        moving_s = float(seconds.sum() - hidden_s)
        site, born, dies, size = self._lives
        local, ticks = size / ways[site], len(self._anatomy.graph.operations) + 2
        peak = (np.bincount(born, local, ticks) - np.bincount(dies + 1, local, ticks)).cumsum().max()
        return Estimate(compute_s + moving_s + self._shift(splits, ways, links), compute_s, float(peak + passing))

    def _move(self, axes: LayoutAxes, splits: Splits, links: Floats) -> tuple[Floats, float, float]:
        """Seconds for each move, seconds for kernels to read their operands, and the largest array in passage."""
        rows = np.arange(len(self._bytes))
        bits = np.zeros((SHIFT, len(rows)), np.int64)
        message, arrived, scattered = self._bytes.copy(), self._bytes.copy(), np.ones(len(rows))
        courses = []  # of each axis that moves: from which column to which
        for position, axis in enumerate(axes):
            has, wants = splits.columns[position, self._sources], splits.columns[position, self._targets]
            ends_split, summed = self._in_target[rows, wants], self._summed[rows, has]
            changes = (self._mapped[rows, has] != -2) & ((self._mapped[rows, has] != wants) | ~ends_split)
            kind = np.where(summed, np.where(ends_split, SCATTER, REDUCE), np.where(ends_split, EXCHANGE, GATHER))
            bits[kind, rows] |= (summed | changes).astype(np.int64) << position
            arrived /= np.where(ends_split, axis.length, 1)
            message /= np.where(ends_split & ~summed, axis.length, 1)
            scattered *= np.where(ends_split & summed, axis.length, 1)
            arrives = ends_split & (self._mapped[rows, has] == -2)
            courses.append(np.where(changes | arrives, has * (self._sites.width + 1) + wants, _STILL))
        seconds = np.zeros(len(rows))
        for which in range(SHIFT):
            start, each = links[which, bits[which]].T
            seconds += (
                (start + each * message / scattered) / self._added_up if which == REDUCE else start + each * message
            )
        # An exchange on one axis while another does something else makes the compiler gather the whole array.
        taken = np.array(courses)
        mixed = (bits[EXCHANGE] > 0) & ((taken != _STILL) & (taken != taken.max(axis=0))).any(axis=0)
        start, each = links[GATHER, -1]
        seconds = np.where(mixed, np.maximum(seconds, _GATHERED_SHARE * (start + each * self._bytes)), seconds)
        moved = bits.any(axis=0)
        reading = (self._runs * arrived)[self._read].sum() / self._speeds.bandwidth
        return seconds * self._runs, float(reading), float(message[moved].max(initial=0))

    def _shift(self, splits: Splits, ways: Integers, links: Floats) -> float:
        site, column, share, size, runs = self._halos
        site, column = site.astype(np.int64), column.astype(np.int64)
        bits = ((splits.columns[:, site] == column) << np.arange(len(splits.columns))[:, None]).sum(axis=0)
        start, each = links[SHIFT, bits].T
        return float(runs @ (start + each * size / ways[site] * np.minimum(1, share * splits.ways[site, column])))

    def _moves(self) -> dict[_Move, float]:
        """With how often each is made. Constants are made where they are needed, and two like reads share a move."""
        graph, of, classes = self._anatomy.graph, self._sites.of, self._anatomy.classes.of
        varying = reached(graph, graph.inputs, forward=True)
        moves: dict[_Move, float] = {}
        seen = set()

        def add(move: _Move, runs: float) -> None:
            moves[move] = moves.get(move, 0) + runs

        for operation in graph.operations:
            rule = operation.rule
            company = frozenset(classes[operation, factor] for factor in range(len(rule.factors)))
            for value, letters in zip(operation.operands, rule.operands, strict=True):
                if value in varying and value.shape and (value, company, tuple(letters)) not in seen:
                    seen.add((value, company, tuple(letters)))
                    columns = tuple(enumerate(_columns(value, letters)))
                    read = rule.lowering is Lowering.CONSTRAINED and operation.name != "gather"
                    add(_Move(of[value], of[operation], columns, (), value.bytes, read), operation.runs)
            kept = {factor for letters in rule.results for factor in letters}
            summed = tuple(factor for factor in range(len(rule.factors)) if factor not in kept)
            for value, letters in zip(operation.results, rule.results, strict=True):
                if value in varying:
                    columns = tuple((factor, column) for column, factor in enumerate(_columns(value, letters)))
                    steps = graph.accumulated.get(value, 1)
                    runs = value.runs if operation.name == "carry" else operation.runs
                    add(_Move(of[operation], of[value], columns, summed, value.bytes, False, steps), runs)
        for value, destination in zip(graph.outputs, self._anatomy.destinations, strict=True):
            columns = tuple((column, column) for column in range(sum(length > 1 for length in value.shape)))
            add(_Move(of[value], of[destination], columns, (), value.bytes, False), 1)
        return moves

    def _tabulate(self, moves: dict[_Move, float]) -> None:
        # One column more than the sites have, which -1, for no sharding, then finds.
        shape = len(moves), self._sites.width + 1
        self._mapped = np.full(shape, -2)  # the target's column; -1 if it has none; -2 if the array has no such
        self._in_target, self._summed = np.zeros(shape, bool), np.zeros(shape, bool)
        for row, move in enumerate(moves):
            self._summed[row, list(move.summed)] = True
            for source, target in move.columns:
                self._mapped[row, source], self._in_target[row, target] = target, True
        self._mapped[:, -1], self._in_target[:, -1] = -2, False

        def field(name: str, dtype: type) -> Any:
            return np.array([getattr(move, name) for move in moves], dtype)

        self._sources, self._targets = field("source", int), field("target", int)
        self._bytes, self._read, self._runs = field("bytes", float), field("read", bool), np.array([*moves.values()])
        self._added_up, stored = field("added_up", float), self._sites.is_stored
        self._of_weights = stored[self._sources] != stored[self._targets]

    def _find_halos(self) -> Floats:
        graph, halos = self._anatomy.graph, Counter[tuple[float, ...]]()
        varying = reached(graph, graph.inputs, forward=True)
        for operation in graph.operations:
            for column, factor in enumerate(operation.rule.factors):
                if factor.halo and varying.intersection(operation.operands):
                    sides = (max(value.bytes for value in side) for side in (operation.operands, operation.results))
                    share = min(factor.halo, _shortest(operation, column)) / factor.length
                    halos[self._sites.of[operation], column, share, max(sides)] += round(operation.runs)
        return np.array([(*halo, runs) for halo, runs in halos.items()], float).reshape(-1, 5).T


def _shortest(operation: Op, factor: int) -> int:
    """A slice sends no more than it takes."""
    pairs = zip(operation.results, operation.rule.results, strict=True)
    lengths = [value.shape[letters.index(factor)] for value, letters in pairs if factor in letters]
    return min(lengths, default=operation.rule.factors[factor].halo if operation.rule.flops else 1)


def _columns(value: FlatValue, letters: Letters) -> Sequence[int]:
    return [-1 if factor is None else factor for length, factor in zip(value.shape, letters, strict=True) if length > 1]


def _held(graph: Schedule) -> dict[FlatValue, tuple[int, int]]:
    """The values that are written to memory, each with the first and the last operation during which it is there.

    The rest are fused into their users, and keep their own operands alive until then.
    """
    end = len(graph.operations)
    dies = {value: value.dies for value in graph.values} | dict.fromkeys([*graph.inputs, *graph.outputs], end)
    needed, held = set(graph.outputs), set(graph.inputs)
    held.update(value for _, results in graph.loops.values() for value in results)
    for operation in reversed(graph.operations):
        lowering = operation.rule.lowering
        wanted = not needed.isdisjoint(operation.results)
        if lowering is Lowering.VIEW or (lowering is Lowering.FUSED and not wanted):
            stays = operation.name == "carry" and operation.results[0] in held
            for value in () if stays else operation.operands:
                dies[value] = max([dies[value], *(dies[result] for result in operation.results)])
        else:
            held.update(operation.results)
        if lowering in (Lowering.CONSTRAINED, Lowering.LOCAL) or (lowering is Lowering.VIEW and wanted):
            needed.update(operation.operands)
    return {value: (value.born, max(value.born, dies[value])) for value in graph.values if value in held}
