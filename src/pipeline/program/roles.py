"""Which inputs of a program are parameters, optimizer state and data, and which output succeeds which input.

Only the flow of data decides. A loop is read as one iteration: over many, everything depends on a gradient.
"""

import itertools
import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from pipeline.program.equations import Origin
from pipeline.program.graph import Graph, Node, Variable, flatten, is_ref
from pipeline.program.program import Program


@dataclass(frozen=True)
class Roles:
    """Inputs and outputs are positions. Other state, such as running statistics or a key, has only a successor."""

    parameters: frozenset[int]  # a forward pass reads them, and a backward pass gives their successor or gradient
    optimizer_state: frozenset[int]  # no forward pass reads it, and it takes part in the update
    data: frozenset[int]  # the other inputs that have no successor
    successors: Mapping[int, int]  # the output that takes an input's place in the next call


def roles(program: Program) -> Roles:
    """Raises UnknownBodyError for a body that cannot be followed."""
    flow = _Dataflow(flatten(program.jaxpr))
    inputs, outputs = flow.inputs, flow.outputs
    successors = _successors(program, flow)
    read = {n for n, variable in enumerate(inputs) if variable in flow.read}
    updates = flow.updates(outputs[successors[n]] for n in read & successors.keys())
    updated = {n for n, out in successors.items() if outputs[out] in updates}
    trainable = {n for n in read if jnp.issubdtype(program.inputs[n].type.dtype, jnp.inexact)}
    gradients = [out for out, v in enumerate(outputs) if out not in successors.values() and flow.is_gradient(v)]
    differentiated = _matched(program, ((0, n, out) for n in trainable - updated for out in gradients))
    parameters = (trainable & updated) | differentiated.keys()
    used = flow.upstream(outputs[successors[n]] for n in parameters & updated)
    state = {n for n in successors.keys() - read if n in updated or inputs[n] in used}
    data = set(range(len(inputs))) - parameters - successors.keys()
    return Roles(frozenset(parameters), frozenset(state), frozenset(data), successors)


class _Edge(NamedTuple):
    source: Variable
    target: Variable
    origin: Origin | None  # None where an array only enters or leaves a body
    is_sole: bool  # the target is made of the source alone

    @property
    def is_differentiated(self) -> bool:
        return self.origin is not None and self.origin.is_differentiated

    @property
    def is_backward(self) -> bool:
        return self.origin is not None and self.origin.in_backward_pass

    @property
    def keeps_size(self) -> bool:
        return self.origin is None or math.prod(self.source.shape) == math.prod(self.target.shape)

    @property
    def is_view(self) -> bool:
        """Such as a cast or a reshape."""
        return self.is_sole and self.keeps_size


class _Dataflow:
    def __init__(self, graph: Graph) -> None:
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self._edges = list(_edges(graph, {}))
        self._into: dict[Variable, list[_Edge]] = defaultdict(list)
        self._out_of: dict[Variable, list[_Edge]] = defaultdict(list)
        for edge in self._edges:
            self._into[edge.target].append(edge)
            self._out_of[edge.source].append(edge)
        self._cotangents = {edge.target for edge in self._edges if edge.is_backward}
        later = self._downstream(self._cotangents, lambda edge: True)
        operands = {edge.source for edge in self._edges if edge.is_differentiated}
        self.read = self.upstream(operands - later.keys())  # by a forward pass, and not by way of an update

    def upstream(
        self, start: Iterable[Variable], follows: Callable[[_Edge], bool] = lambda edge: True
    ) -> dict[Variable, int]:
        return _distances(start, lambda v: ((e.source, e) for e in self._into[v] if follows(e)))

    def _downstream(self, start: Iterable[Variable], follows: Callable[[_Edge], bool]) -> dict[Variable, int]:
        return _distances(start, lambda v: ((e.target, e) for e in self._out_of[v] if follows(e)))

    def earlier_versions(self, variable: Variable) -> dict[Variable, int]:
        """The arrays of its size that it is computed from, back to a backward pass."""
        return self.upstream([variable], lambda edge: edge.keeps_size and not edge.is_backward)

    def is_gradient(self, variable: Variable) -> bool:
        return not self._cotangents.isdisjoint(self.earlier_versions(variable))

    def updates(self, successors: Iterable[Variable]) -> dict[Variable, int]:
        """What is computed from gradients, as far as the new parameters. What is computed with those is no update."""
        forward = [edge.source for edge in self._edges if edge.is_differentiated and not edge.is_backward]
        ends = self.upstream([*successors, *forward], lambda edge: edge.is_view)

        def follows(edge: _Edge) -> bool:
            if edge.is_differentiated or edge.target.dtype == bool:  # a test for overflow trains no loss scale
                return False
            return edge.source not in ends or (edge.is_view and edge.target in ends)

        return self._downstream(self._cotangents, follows)

    def sources(self, follows: Callable[[_Edge], bool]) -> list[int]:
        """For each output, the inputs that it depends on, as a bit mask."""
        masks = defaultdict(int, {variable: 1 << n for n, variable in enumerate(self.inputs)})
        for edge in filter(follows, self._edges):
            masks[edge.target] |= masks[edge.source]
        return [masks[variable] for variable in self.outputs]


def _successors(program: Program, flow: _Dataflow) -> dict[int, int]:
    """Each output takes the nearest input of its type that it is computed from. A gradient succeeds none."""
    direct, indirect = flow.sources(lambda e: not e.is_differentiated), flow.sources(lambda e: not e.is_backward)
    by_type = defaultdict(list)
    for n, leaf in enumerate(program.inputs):
        by_type[leaf.type.shape, leaf.type.dtype].append(n)
    pairs = []
    for out, leaf in enumerate(program.outputs):
        alike = [n for n in by_type[leaf.type.shape, leaf.type.dtype] if indirect[out] >> n & 1]
        versions = flow.earlier_versions(flow.outputs[out]) if alike else {}
        for n in alike:
            distance = versions.get(flow.inputs[n], math.inf)
            pairs.append(((distance == math.inf, not direct[out] >> n & 1, distance), n, out))
    return _matched(program, pairs)


def _matched(program: Program, pairs: Iterable[tuple[object, int, int]]) -> dict[int, int]:
    """From (rank, input, output), the best pairs of one type. In a tie, those at the same place in their pytrees."""
    ranked = []
    for rank, n, out in pairs:
        given, made = program.inputs[n], program.outputs[out]
        if (given.type.shape, given.type.dtype) == (made.type.shape, made.type.dtype):
            ending = sum(itertools.takewhile(bool, map(operator.eq, reversed(given.path), reversed(made.path))))
            ranked.append((rank, not given.donated, -ending, n, out))
    matches: dict[int, int] = {}
    taken = set()
    for *_, n, out in sorted(ranked):
        if n not in matches and out not in taken:
            matches[n] = out
            taken.add(out)
    return dict(sorted(matches.items()))


def _distances(
    start: Iterable[Variable], neighbours: Callable[[Variable], Iterable[tuple[Variable, _Edge]]]
) -> dict[Variable, int]:
    """All that can be reached, with the number of operations on the way."""
    found = dict.fromkeys(start, 0)
    waiting = deque(found)
    while waiting:
        variable = waiting.popleft()
        for other, edge in neighbours(variable):
            if other not in found:
                found[other] = found[variable] + (not edge.is_view)
                (waiting.appendleft if edge.is_view else waiting.append)(other)
    return found


def _edges(graph: Graph, latest: dict[Variable, Variable]) -> Iterator[_Edge]:
    """In the order in which they run. Each write to a reference makes a new variable, which `latest` holds."""

    def now(variables: Iterable[Variable]) -> list[Variable]:
        return [latest.get(variable, variable) for variable in variables]

    for node in graph.nodes:
        operands = now(node.operands)
        written = {ref: Variable(ref.atom) for ref in node.operands if is_ref(ref) and node.name != "get"}
        if not node.bodies:
            yield from _of_operation(node, operands, [*node.results, *written.values()])
        for body in node.bodies[1:] if node.name == "while" else node.bodies:
            yield from (_Edge(*pair, None, True) for pair in zip(now(body.arguments), body.inputs, strict=True))
            yield from _edges(body, latest)
            refs = zip(now(body.inputs), body.arguments, strict=True)
            yield from (_Edge(inner, written[outer], None, True) for inner, outer in refs if outer in written)
            yield from (_Edge(*pair, None, True) for pair in zip(body.outputs, node.results, strict=True))
        latest.update(written)


def _of_operation(node: Node, operands: list[Variable], results: list[Variable]) -> list[_Edge]:
    is_pairwise = [v.shape for v in operands] == [v.shape for v in results] and not any(map(is_ref, results))
    if is_pairwise and node.name != "sort":  # such as a psum of a whole pytree
        return [_Edge(*pair, node.origin, True) for pair in zip(operands, results, strict=True)]
    return [_Edge(source, target, node.origin, len(operands) == 1) for target in results for source in operands]
