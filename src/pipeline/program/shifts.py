"""What a program's slices, pads and concatenations along sharded dimensions need from other devices.

Shardings are followed forward from the inputs. A chain of such operations only shifts its first array, so the halo is
the net shift, however far the steps of the chain move the boundaries between shards.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.program.bodies import scan_operands
from pipeline.program.equations import CONSTRAINTS
from pipeline.program.factors import Lowering
from pipeline.program.graph import Graph, Node, Variable
from pipeline.program.meshes import axes_of, size_in_bytes
from pipeline.program.sharding_rules import rule_for

SHIFTS = ("slice", "pad", "concatenate", "split")
ShardedAxes = Sequence[tuple[str, ...]]
_EDGE = 1 / 8  # of a dimension: a piece that is no longer is an edge, and one that lacks no more is the whole


@dataclass
class Shifts:
    halo_bytes: int = 0  # at most, for a device and a call; a loop of unknown length counts once
    shifting: set[str | None] = field(default_factory=set)  # the lines that need it
    cutting: set[str | None] = field(default_factory=set)  # lines that cut a matmul's result across its shards
    other: set[str | None] = field(default_factory=set)  # lines that cut or join other arrays so


class _View(NamedTuple):
    """Element i of an array is element i + offset of `of`."""

    of: Variable
    offsets: tuple[int, ...]


def shifts_of(graph: Graph, inputs: Sequence[ShardedAxes], mesh_shape: Mapping[str, int]) -> Shifts:
    reader = _ShiftReader(mesh_shape)
    reader.layouts.update(zip(graph.inputs, inputs, strict=True))
    reader.lengths = {
        n for each in graph.inputs for n, axes in zip(each.shape, reader.layouts[each], strict=True) if axes
    }
    reader.read(graph, 1)
    reader.resized(graph.outputs)
    reader.found.halo_bytes = sum(reader.halos.values())
    return reader.found


class _ShiftReader:
    def __init__(self, mesh_shape: Mapping[str, int]) -> None:
        self._mesh_shape, self.found = mesh_shape, Shifts()
        self.layouts: dict[Variable, ShardedAxes] = {}
        self.lengths: set[int] = set()  # of the inputs' sharded dimensions
        self.halos: dict[tuple[Variable, int, int], int] = {}  # bytes, by array, dimension and side
        self._views: dict[Variable, list[_View]] = {}
        self._resizers: dict[Variable, str | None] = {}  # the line that gave an array a length that no input has
        self._products: set[Variable] = set()  # results of matmuls, and what is computed from them one by one

    def read(self, graph: Graph, runs: int) -> None:
        for node in graph.nodes:
            if node.name not in SHIFTS:
                self._needed(node.operands, runs)
            if node.name == "shard_map":
                self._given(node.results, node.eqn.params["out_specs"])
            elif node.name in CONSTRAINTS and hasattr(sharding := node.eqn.params[CONSTRAINTS[node.name]], "spec"):
                self._given(node.results, [sharding.spec])
                self.resized(node.operands)
            elif node.bodies:
                self._control_flow(node, runs)
            elif node.results and any(each in self.layouts for each in node.operands):
                self._propagate(node)
                if node.name in SHIFTS:
                    self._shift(node, runs)
        self._needed(graph.outputs, runs)

    def resized(self, variables: Sequence[Variable]) -> None:
        """These are asked for at their new length, so the boundaries of their shards have to move."""
        self.found.other.update(self._resizers[each] for each in variables if each in self._resizers)

    def _given(self, variables: Sequence[Variable], specs: Sequence[Sequence[object]]) -> None:
        for variable, spec in zip(variables, specs, strict=True):
            entries = [*getattr(spec, "partitions", spec), *[None] * len(variable.shape)][: len(variable.shape)]
            self.layouts[variable] = [axes_of(e) if isinstance(e, str | tuple) else () for e in entries]

    def _control_flow(self, node: Node, runs: int) -> None:
        for body in node.bodies:
            carry = scan_operands(node.eqn, body.inputs)[1] if node.name == "scan" else []
            if node.name == "while":
                carry = body.inputs[len(body.inputs) - len(node.results) :]
            self._pass(body.arguments, body.inputs)
            unknown = [each for each in carry if each not in self.layouts]
            self.read(body, runs * node.eqn.params.get("length", 1))
            if node.name == "while" and body is node.bodies[0]:
                continue
            self._pass(body.outputs, carry)
            if any(each in self.layouts for each in unknown):  # it started as a constant
                self.read(body, runs * node.eqn.params.get("length", 1))
            self._pass(body.outputs, node.results)

    def _pass(self, sources: Sequence[Variable], targets: Sequence[Variable]) -> None:
        """Whichever of a pair has more dimensions is a stack of the other."""
        for source, target in zip(sources, targets, strict=False):
            if source in self.layouts and target.shape:
                self.layouts.setdefault(target, [(), *self.layouts[source]][-len(target.shape) :])

    def _propagate(self, node: Node) -> None:
        shapes = [each.shape for each in node.operands], [each.shape for each in node.results]
        rule, axes = rule_for(node.name, *shapes, node.eqn.params), dict[int | None, tuple[str, ...]]()
        for operand, letters in sorted(zip(node.operands, rule.operands, strict=True), key=lambda p: -_size(p[0])):
            for factor, names in zip(letters, self.layouts.get(operand, ()), strict=False):
                if factor is not None and names and not any(set(names) & set(taken) for taken in axes.values()):
                    axes.setdefault(factor, names)
        for result, letters in zip(node.results, rule.results, strict=True):
            if any(layout := [axes.get(factor, ()) for factor in letters]):
                self.layouts[result] = layout
        keeps = rule.lowering in (Lowering.VIEW, Lowering.FUSED) and node.name not in SHIFTS
        if node.name == "dot_general" or (keeps and not self._products.isdisjoint(node.operands)):
            self._products.update(node.results)

    def _shift(self, node: Node, runs: int) -> None:
        for source, result, offsets in _pieces(node):
            layouts = (self.layouts.get(each, ()) for each in (source, result))
            sharded = {d for layout in layouts for d, names in enumerate(layout) if self._ways(names) > 1}
            lengths = [sorted((source.shape[d], result.shape[d])) for d in sharded]
            if any(_EDGE * long < short < (1 - _EDGE) * long - 2 for short, long in lengths):
                is_weights_fault = source in self._products and node.name in ("slice", "split")
                (self.found.cutting if is_weights_fault else self.found.other).add(node.origin.source)
                self._needed([source], runs)
                continue
            if any(offsets[d] or source.shape[d] != result.shape[d] for d in sharded):
                self.found.shifting.add(node.origin.source)
            views = self._views.get(source, [_View(source, (0,) * len(offsets))])
            if any(source.shape[d] <= _EDGE * result.shape[d] for d in sharded):  # the far edge, for a periodic one
                views = []
            moved = [_View(of, tuple(map(sum, zip(before, offsets, strict=True)))) for of, before in views]
            if any(result.shape[d] not in self.lengths for d in sharded):
                self._resizers[result] = node.origin.source
            self._views[result] = list(dict.fromkeys([*self._views.get(result, ()), *moved]))

    def _needed(self, variables: Sequence[Variable], runs: int) -> None:
        for variable in variables:
            for of, offsets in self._views.get(variable, ()):
                layout = self.layouts.get(of, ())
                shard_bytes = size_in_bytes(of.shape, of.dtype) / math.prod(map(self._ways, layout))
                for d in (d for d, names in enumerate(layout) if self._ways(names) > 1):
                    ends = offsets[d], offsets[d] + variable.shape[d] - of.shape[d]
                    plane_bytes = shard_bytes * self._ways(layout[d]) / max(1, of.shape[d])
                    for side, planes in enumerate((-min(ends), max(ends))):
                        size = round(runs * min(plane_bytes * min(planes, variable.shape[d]), shard_bytes))
                        self.halos[of, d, side] = max(size, self.halos.get((of, d, side), 0))

    def _ways(self, names: Sequence[str]) -> int:
        return math.prod(self._mesh_shape.get(name, 1) for name in names)


def _pieces(node: Node) -> Iterator[tuple[Variable, Variable, tuple[int, ...]]]:
    """Each operand with a result that holds it or a part of it, and the offset of that result in the operand."""
    params, rank = node.eqn.params, len(node.results[0].shape)
    if node.name == "slice":
        yield node.operands[0], node.results[0], tuple(params["start_indices"])
    elif node.name == "pad":
        yield node.operands[0], node.results[0], tuple(-low for low, _, _ in params["padding_config"])
    else:
        is_split, start = node.name == "split", 0
        along = params["axis" if is_split else "dimension"]
        for piece in node.results if is_split else node.operands:
            offsets = tuple((start if is_split else -start) * (d == along) for d in range(rank))
            yield (node.operands[0], piece, offsets) if is_split else (piece, node.results[0], offsets)
            start += piece.shape[along]


def _size(variable: Variable) -> int:
    return math.prod(variable.shape)
