"""A program that can run again and again, on any inputs, without the side effects of its callbacks."""

import functools

import jax
import numpy as np
from jax import Array
from jax.extend import core

from pipeline.program import bodies
from pipeline.program.flow import Flow
from pipeline.program.graph import flatten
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
    returned = [result for node in graph.walk() if node.name == "io_callback" for result in node.results]
    return not Flow(graph).downstream(returned).isdisjoint(graph.outputs)
