"""A program's graph as the search reads it: one list of operations, each with its sharding rule, and loops opened."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.program.bodies import scan_operands, while_operands
from pipeline.program.factors import Lowering, Shape, ShardingRule
from pipeline.program.graph import Address, Graph, Node, Variable, flatten
from pipeline.program.meshes import axes_of
from pipeline.program.program import Program
from pipeline.program.sharding_rules import Params, rule_for

WITH_A_RULE = ("custom_linear_solve",)  # calls that count as one operation
_ADDING = ("add", "add_any", "convert_element_type", "transpose", "reshape", "carry")
_ASSUMED_TRIPS = 8  # of a loop whose count depends on data


@dataclass(eq=False)
class FlatValue:
    shape: Shape
    dtype: np.dtype | None
    runs: float  # how often it is made in one call
    born: int  # it is held from this operation
    dies: int  # to this one

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * int(getattr(self.dtype, "itemsize", 0))


@dataclass(eq=False)
class Op:
    name: str
    rule: ShardingRule
    operands: list[FlatValue]
    results: list[FlatValue]
    runs: float


@dataclass
class Schedule:
    values: list[FlatValue] = field(default_factory=list)
    operations: list[Op] = field(default_factory=list)
    inputs: list[FlatValue] = field(default_factory=list)
    outputs: list[FlatValue] = field(default_factory=list)
    kernels: dict[Address, list[Op]] = field(default_factory=dict)  # an FFT has one for each axis
    loops: dict[Address, tuple[list[FlatValue], list[FlatValue]]] = field(default_factory=dict)  # operands and results
    results: dict[Address, list[FlatValue]] = field(default_factory=dict)
    scanned: list[FlatValue] = field(default_factory=list)  # taken apart, or put together, along the first dimension
    # Results that a scan only adds up, with its length. XLA sums those over devices once, after the loop.
    accumulated: dict[FlatValue, int] = field(default_factory=dict)
    manual_mesh: dict[str, int] | None = None  # of its shard_maps, if it has any


def read_graph(program: Program) -> Schedule:
    reader, flat = _OpReader(), flatten(program.jaxpr, opaque=WITH_A_RULE)
    graph = reader.graph
    graph.inputs = list(map(reader.new, flat.inputs))
    graph.outputs = reader.call(flat, graph.inputs)
    return graph


class _OpReader:
    def __init__(self) -> None:
        self.graph = Schedule()
        self._runs = 1.0

    def new(self, like: Variable, shape: Shape | None = None) -> FlatValue:
        now = len(self.graph.operations)
        self.graph.values.append(FlatValue(like.shape if shape is None else shape, like.dtype, self._runs, now, now))
        return self.graph.values[-1]

    def call(self, body: Graph, arguments: Sequence[FlatValue]) -> list[FlatValue]:
        known = {constant: self.new(constant) for constant in body.constants}
        known |= zip(body.inputs, arguments, strict=True)
        for node in body.nodes:
            self.graph.results[node.address] = self._node(node, [known[each] for each in node.operands])
            known |= zip(node.results, self.graph.results[node.address], strict=True)
        return [known[each] for each in body.outputs]

    def _node(self, node: Node, operands: list[FlatValue]) -> list[FlatValue]:
        name, params = node.name, node.eqn.params
        if name == "fft" and params["fft_lengths"]:
            return [self._fft(node, operands[0])]
        results = list(map(self.new, node.results))
        if flow := {"scan": self._scan, "while": self._while, "cond": self._cond}.get(name):
            flow(node, operands, results)
            self.graph.loops[node.address] = operands, results
            return results
        shapes = [value.shape for value in operands], [value.shape for value in results]
        rule = self._manual(ShardingRule(*shapes), params) if name == "shard_map" else rule_for(name, *shapes, params)
        operation = self._add(name, rule, operands, results)
        if rule.lowering in (Lowering.CONSTRAINED, Lowering.LOCAL) or any(factor.whole for factor in rule.factors):
            self.graph.kernels[node.address] = [operation]
        return results

    def _add(self, name: str, rule: ShardingRule, operands: list[FlatValue], results: list[FlatValue]) -> Op:
        self.graph.operations.append(Op(name, rule, operands, results, self._runs))
        self._hold(operands)
        return self.graph.operations[-1]

    def _hold(self, values: Sequence[FlatValue]) -> None:
        for value in values:
            value.dies = len(self.graph.operations) - 1

    def _copy(self, sources: Sequence[FlatValue], targets: Sequence[FlatValue]) -> None:
        """Whichever of a pair has more dimensions is a stack of the other."""
        for source, target in zip(sources, targets, strict=True):
            rule = ShardingRule([source.shape], [target.shape], Lowering.VIEW)
            for back in range(1, min(len(source.shape), len(target.shape)) + 1):
                rule.join([(0, len(source.shape) - back)], [(0, len(target.shape) - back)])
            self._add("carry", rule, [source], [target])

    def _scan(self, node: Node, operands: list[FlatValue], results: list[FlatValue]) -> None:
        (body,), (constants, start, stacks) = node.bodies, scan_operands(node.eqn, operands)
        carried = results[: len(start)]
        self._copy(start, carried)
        slices = list(map(self.new, body.inputs[len(constants) + len(start) :]))
        self._copy(stacks, slices)
        self.graph.scanned += [*stacks, *results[len(carried) :]]
        outside, self._runs = self._runs, self._runs * node.eqn.params["length"]
        first, given = len(self.graph.operations), self.call(body, [*constants, *carried, *slices])
        for value in _added_up(self.graph.operations[first:], carried, given):
            self.graph.accumulated[value] = self.graph.accumulated.get(value, 1) * node.eqn.params["length"]
        self._copy(given, results)
        self._runs = outside
        self._hold([*constants, *stacks, *results])

    def _while(self, node: Node, operands: list[FlatValue], results: list[FlatValue]) -> None:
        tested, constants, start = while_operands(node.eqn, operands)
        self._copy(start, results)
        outside, self._runs = self._runs, self._runs * _ASSUMED_TRIPS
        self._copy(self.call(node.bodies[1], [*constants, *results]), results)
        self._runs = outside
        self._hold([*tested, *constants, *results])

    def _cond(self, node: Node, operands: list[FlatValue], results: list[FlatValue]) -> None:
        for branch in node.bodies:
            self._copy(self.call(branch, operands[1:]), results)

    def _fft(self, node: Node, value: FlatValue) -> FlatValue:
        """One axis after another, so that the sharding can move in between. A transformed axis is another dimension."""
        (final,) = node.results
        axes = range(len(value.shape) - len(node.eqn.params["fft_lengths"]), len(value.shape))
        wide = np.result_type(final.dtype, np.complex64)
        for axis in axes if node.eqn.params["fft_type"].name.startswith("I") else reversed(axes):
            result = self.new(final, (*value.shape[:axis], final.shape[axis], *value.shape[axis + 1 :]))
            result.dtype = final.dtype if axis == axes[-1] else wide
            rule = ShardingRule([value.shape], [result.shape], Lowering.LOCAL)
            for dimension in range(len(value.shape)):
                if dimension != axis:
                    rule.through(dimension, even=True)
            rule.join([(0, axis)], [], whole=True)
            rule.join([], [(0, axis)], whole=True)
            self.graph.kernels.setdefault(node.address, []).append(self._add("fft", rule, [value], [result]))
            value = result
        return value

    def _manual(self, rule: ShardingRule, params: Params) -> ShardingRule:
        """The dimensions that a shard_map shards by the same axes are taken for one."""
        self.graph.manual_mesh = dict(params["mesh"].shape)
        sides = [
            [(axes_of(entry), (a, d)) for a, spec in enumerate(params[key]) for d, entry in enumerate(spec) if entry]
            for key in ("in_specs", "out_specs")
        ]
        for axes in dict.fromkeys(axes for side in sides for axes, _ in side):
            operands, results = ([place for named, place in side if named == axes] for side in sides)
            rule.join(operands, results, axes=axes)
        return rule


def _added_up(body: Sequence[Op], carried: Sequence[FlatValue], given: Sequence[FlatValue]) -> list[FlatValue]:
    """The arrays from which only sums and moves lead to a carry that nothing else in the body reads."""
    makers = {result: operation for operation in body for result in operation.results}
    uses = Counter(operand for operation in body for operand in operation.operands)
    found = []
    for before, after in zip(carried, given, strict=False):
        terms = [after]
        for term in terms:
            if (maker := makers.get(term)) and maker.name in _ADDING:
                terms += [operand for operand in maker.operands if uses[operand] == 1 and operand not in terms]
        found += terms if before in terms else []
    return found
