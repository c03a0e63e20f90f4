"""Which values of a flat graph depend on which, through every iteration of its loops."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np

from pipeline.program import bodies
from pipeline.program.collectives import CASTS
from pipeline.program.dtypes import is_key
from pipeline.program.graph import Graph, Node, Variable, is_ref

_PASSING_ON = (*CASTS, "convert_element_type", "broadcast_in_dim", "copy")
Passes = Callable[[Node], bool]
_Edge = tuple[Variable, Variable, Node | None]  # with no node where a value only enters or leaves a body


class Flow:
    def __init__(self, graph: Graph) -> None:
        self._makers = {result: node for node in graph.walk() for result in node.results}
        graphs = [graph, *(body for node in graph.walk() for body in node.bodies)]
        self._constants = {variable: value for each in graphs for variable, value in each.constants.items()}
        self._into: dict[Variable, list[tuple[Variable, Node | None]]] = defaultdict(list)
        self._out_of: dict[Variable, list[tuple[Variable, Node | None]]] = defaultdict(list)
        for source, target, node in (edge for each in graph.walk() for edge in _edges(each)):
            self._into[target].append((source, node))
            self._out_of[source].append((target, node))

    def upstream(self, start: Iterable[Variable], passes: Passes = lambda node: True) -> set[Variable]:
        return _reached(start, self._into, passes)

    def downstream(self, start: Iterable[Variable], passes: Passes = lambda node: True) -> set[Variable]:
        return _reached(start, self._out_of, passes)

    def maker(self, variable: Variable) -> Node | None:
        return self._makers.get(variable)

    def origin(self, variable: Variable) -> Variable:
        """What it is a cast or a broadcast of."""
        while (node := self.maker(variable)) and only_passes_on(node):
            variable = node.operands[node.results.index(variable)]
        return variable

    def number(self, variable: Variable) -> float | None:
        """Its value, if that is one real constant."""
        origin = self.origin(variable)
        value = self._constants.get(origin)
        if value is None or origin.shape or origin.dtype is None or isinstance(value, jax.core.Tracer):
            return None
        return None if is_key(origin.dtype) or origin.dtype.kind == "c" else float(np.asarray(value))


def only_passes_on(node: Node) -> bool:
    return node.name in _PASSING_ON


def _reached(
    start: Iterable[Variable], edges: Mapping[Variable, list[tuple[Variable, Node | None]]], passes: Passes
) -> set[Variable]:
    found = set(start)
    waiting = list(found)
    while waiting:
        for other, node in edges.get(waiting.pop(), ()):
            if other not in found and (node is None or passes(node)):
                found.add(other)
                waiting.append(other)
    return found


def _edges(node: Node) -> Iterator[_Edge]:
    changed = [*node.results, *filter(is_ref, node.operands)]
    if node.name in ("optimization_barrier", "device_put", *CASTS):
        yield from ((*pair, node) for pair in zip(node.operands, node.results, strict=True))
        return
    deciding = node.bodies[0].outputs if node.name == "while" else node.operands[:1] if node.name == "cond" else []
    yield from ((source, target, node) for source in (deciding if node.bodies else node.operands) for target in changed)
    for body in node.bodies:
        pairs = list(zip(body.arguments, body.inputs, strict=True))
        pairs += [(inner, outer) for outer, inner in pairs if is_ref(outer)]
        pairs += zip(node.results, _carry(node, body), strict=False)
        if body.outputs is not deciding:
            pairs += zip(body.outputs, node.results, strict=True)
        yield from ((*pair, None) for pair in pairs)


def _carry(node: Node, body: Graph) -> list[Variable]:
    if node.name == "scan":
        return bodies.scan_operands(node.eqn, body.inputs)[1]
    return body.inputs[len(body.inputs) - len(node.results) :] if node.name == "while" else []
