"""A program's graph as the search reads it: one list of operations, each with its sharding rule, and loops opened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.layouts.factors import Rule, Shape, Work
from pipeline.layouts.rules import Params, rule_for
from pipeline.program.bodies import scan_operands, while_operands
from pipeline.program.graph import Address, Graph, Node, Variable, flatten
from pipeline.program.meshes import axes_of
from pipeline.program.program import Program

_WITH_A_RULE = ("custom_linear_solve",)  # calls that count as one operation
_ASSUMED_TRIPS = 8  # of a loop whose count depends on data


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: np.dtype | None
    runs: float  # how often it is made in one call
    born: int  # it is held from this operation
    dies: int  # to this one

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * int(getattr(self.dtype, "itemsize", 0))


@dataclass(eq=False)
class Operation:
    name: str
    rule: Rule
    operands: list[Value]
    results: list[Value]
    runs: float


@dataclass
class Schedule:
    values: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    kernels: dict[Address, list[Operation]] = field(default_factory=dict)  # an FFT has one for each axis
    loops: dict[Address, tuple[list[Value], list[Value]]] = field(default_factory=dict)  # operands and results
    scanned: list[Value] = field(default_factory=list)  # taken apart, or put together, along the first dimension
    manual_mesh: dict[str, int] | None = None  # of its shard_maps, if it has any


def read_graph(program: Program) -> Schedule:
    reader, flat = _Reader(), flatten(program.jaxpr, opaque=_WITH_A_RULE)
    graph = reader.graph
    graph.inputs = list(map(reader.new, flat.inputs))
    graph.outputs = reader.call(flat, graph.inputs)
    return graph


class _Reader:
    def __init__(self) -> None:
        self.graph = Schedule()
        self._runs = 1.0

    def new(self, like: Variable, shape: Shape | None = None) -> Value:
        now = len(self.graph.operations)
        self.graph.values.append(Value(like.shape if shape is None else shape, like.dtype, self._runs, now, now))
        return self.graph.values[-1]

    def call(self, body: Graph, arguments: Sequence[Value]) -> list[Value]:
        known = {constant: self.new(constant) for constant in body.constants}
        known |= zip(body.inputs, arguments, strict=True)
        for node in body.nodes:
            known |= zip(node.results, self._node(node, [known[each] for each in node.operands]), strict=True)
        return [known[each] for each in body.outputs]

    def _node(self, node: Node, operands: list[Value]) -> list[Value]:
        name, params = node.name, node.eqn.params
        if name == "fft" and params["fft_lengths"]:
            return [self._fft(node, operands[0])]
        results = list(map(self.new, node.results))
        if flow := {"scan": self._scan, "while": self._while, "cond": self._cond}.get(name):
            flow(node, operands, results)
            self.graph.loops[node.address] = operands, results
            return results
        shapes = [value.shape for value in operands], [value.shape for value in results]
        rule = self._manual(Rule(*shapes), params) if name == "shard_map" else rule_for(name, *shapes, params)
        operation = self._add(name, rule, operands, results)
        if rule.work in (Work.PINNED, Work.LOCAL) or any(factor.whole for factor in rule.factors):
            self.graph.kernels[node.address] = [operation]
        return results

    def _add(self, name: str, rule: Rule, operands: list[Value], results: list[Value]) -> Operation:
        self.graph.operations.append(Operation(name, rule, operands, results, self._runs))
        self._hold(operands)
        return self.graph.operations[-1]

    def _hold(self, values: Sequence[Value]) -> None:
        for value in values:
            value.dies = len(self.graph.operations) - 1

    def _copy(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        """Whichever of a pair has more dimensions is a stack of the other."""
        for source, target in zip(sources, targets, strict=True):
            rule = Rule([source.shape], [target.shape], Work.VIEW)
            for back in range(1, min(len(source.shape), len(target.shape)) + 1):
                rule.join([(0, len(source.shape) - back)], [(0, len(target.shape) - back)])
            self._add("carry", rule, [source], [target])

    def _scan(self, node: Node, operands: list[Value], results: list[Value]) -> None:
        (body,), (constants, start, stacks) = node.bodies, scan_operands(node.eqn, operands)
        carried = results[: len(start)]
        self._copy(start, carried)
        slices = list(map(self.new, body.inputs[len(constants) + len(start) :]))
        self._copy(stacks, slices)
        self.graph.scanned += [*stacks, *results[len(carried) :]]
        outside, self._runs = self._runs, self._runs * node.eqn.params["length"]
        self._copy(self.call(body, [*constants, *carried, *slices]), results)
        self._runs = outside
        self._hold([*constants, *stacks, *results])

    def _while(self, node: Node, operands: list[Value], results: list[Value]) -> None:
        tested, constants, start = while_operands(node.eqn, operands)
        self._copy(start, results)
        outside, self._runs = self._runs, self._runs * _ASSUMED_TRIPS
        self._copy(self.call(node.bodies[1], [*constants, *results]), results)
        self._runs = outside
        self._hold([*tested, *constants, *results])

    def _cond(self, node: Node, operands: list[Value], results: list[Value]) -> None:
        for branch in node.bodies:
            self._copy(self.call(branch, operands[1:]), results)

    def _fft(self, node: Node, value: Value) -> Value:
        """One axis after another, so that the split can move in between. A transformed axis is another dimension."""
        (final,) = node.results
        axes = range(len(value.shape) - len(node.eqn.params["fft_lengths"]), len(value.shape))
        wide = np.result_type(final.dtype, np.complex64)
        for axis in axes if node.eqn.params["fft_type"].name.startswith("I") else reversed(axes):
            result = self.new(final, (*value.shape[:axis], final.shape[axis], *value.shape[axis + 1 :]))
            result.dtype = final.dtype if axis == axes[-1] else wide
            rule = Rule([value.shape], [result.shape], Work.LOCAL)
            for dimension in range(len(value.shape)):
                if dimension != axis:
                    rule.through(dimension, even=True)
            rule.join([(0, axis)], [], whole=True)
            rule.join([], [(0, axis)], whole=True)
            self.graph.kernels.setdefault(node.address, []).append(self._add("fft", rule, [value], [result]))
            value = result
        return value

    def _manual(self, rule: Rule, params: Params) -> Rule:
        """The dimensions that a shard_map splits by the same axes are taken for one."""
        self.graph.manual_mesh = dict(params["mesh"].shape)
        sides = [
            [(axes_of(entry), (a, d)) for a, spec in enumerate(params[key]) for d, entry in enumerate(spec) if entry]
            for key in ("in_specs", "out_specs")
        ]
        for axes in dict.fromkeys(axes for side in sides for axes, _ in side):
            operands, results = ([place for named, place in side if named == axes] for side in sides)
            rule.join(operands, results, axes=axes)
        return rule
