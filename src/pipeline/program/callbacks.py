"""A program that can run again and again, on any inputs, without the side effects of its callbacks."""

import functools

import jax
import numpy as np
from jax import Array
from jax.extend import core

from pipeline.program import bodies
from pipeline.program.graph import Graph, Node, Variable, flatten, is_ref
from pipeline.program.program import Program
from pipeline.program.replay import Replay, bind

_WITH_EFFECTS = ("io_callback", "debug_callback")


def without_effects(program: Program) -> Program:
    """Each callback stays, and so does what it costs to send its operands, but it does nothing and returns zeros."""
    if not any(map(_Silence().changes, bodies.equations(program.jaxpr))):
        return program
    return _Silence().apply(program)


def is_silenced(eqn: core.JaxprEqn) -> bool:
    return getattr(eqn.params.get("callback"), "func", None) is _zeros


class _Silence(Replay):
    def changes(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name in _WITH_EFFECTS

    def primitive(self, eqn: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        return bind(eqn, inputs, callback=functools.partial(_zeros, eqn.params.get("result_avals", ())))


def _zeros(types: tuple[jax.core.ShapedArray, ...], *_: object, **__: object) -> list[np.ndarray]:
    return [np.zeros(each.shape, each.dtype) for each in types]


def depends_on_io(program: Program) -> bool:
    """Whether what an `io_callback` returns can reach an output."""
    if not any(eqn.primitive.name == "io_callback" for eqn in bodies.equations(program.jaxpr)):
        return False
    graph = flatten(program.jaxpr)
    reached = {result for node in graph.walk() if node.name == "io_callback" for result in node.results}
    flows = [flow for node in graph.walk() for flow in _flows(node)]
    while further := {v for sources, targets in flows if not reached.isdisjoint(sources) for v in targets} - reached:
        reached |= further
    return not reached.isdisjoint(graph.outputs)


def _flows(node: Node) -> list[tuple[list[Variable], list[Variable]]]:
    """Pairs of sources and the targets that each of them may change."""
    changed = [*node.results, *filter(is_ref, node.operands)]
    if not node.bodies:
        return [(node.operands, changed)]
    deciding = {"while": node.bodies[0].outputs, "cond": node.operands[:1]}.get(node.name, [])
    pairs: list[tuple[Variable, Variable]] = []
    for body in node.bodies:
        pairs += zip(body.arguments, body.inputs, strict=True)
        pairs += ((inner, outer) for inner, outer in zip(body.inputs, body.arguments, strict=True) if is_ref(outer))
        pairs += zip(node.results, _carry(node, body), strict=False)
        if body.outputs is not deciding:
            pairs += zip(body.outputs, node.results, strict=True)
    return [(deciding, changed), *(([source], [target]) for source, target in pairs)]


def _carry(node: Node, body: Graph) -> list[Variable]:
    if node.name == "scan":
        return bodies.scan_operands(node.eqn, body.inputs)[1]
    return body.inputs[len(body.inputs) - len(node.results) :] if node.name == "while" else []
