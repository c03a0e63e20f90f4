"""A jaxpr as a flat graph. Calls are inlined, so only control flow and `shard_map` keep bodies of their own."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from pipeline.program import bodies
from pipeline.program.bodies import AnyJaxpr, Kind
from pipeline.program.equations import Origin, shape_of

# An equation's id, after those of the equations around it: one jaxpr may be called twice.
Address = tuple[int, ...]


@dataclass(eq=False)
class Variable:
    atom: core.Var | core.Literal  # where it is made

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.atom)

    @property
    def dtype(self) -> np.dtype | None:
        """None for a token."""
        return getattr(self.atom.aval, "dtype", None)


@dataclass(eq=False)
class Node:
    eqn: core.JaxprEqn
    address: Address
    origin: Origin
    operands: list[Variable]
    results: list[Variable]
    bodies: list["Graph"]  # a while has its condition first, and a cond its branches

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


@dataclass(eq=False)
class Graph:
    inputs: list[Variable]
    arguments: list[Variable]  # of a body: the operands that its inputs stand for, in a loop at first
    constants: dict[Variable, ArrayLike] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def is_ref(variable: Variable) -> bool:
    return isinstance(variable.atom.aval, jax.ref.AbstractRef)


def flatten(jaxpr: AnyJaxpr, is_user_file: Callable[[str], bool] | None = None, opaque: Collection[str] = ()) -> Graph:
    """Origins have lines only with `is_user_file`. Calls of the `opaque` primitives stay nodes.

    Raises UnknownBodyError for a body that the table does not know.
    """
    return _Flattener(is_user_file, opaque).graph(jaxpr, [], (), Origin())


def flatten_equation(eqn: core.JaxprEqn, is_user_file: Callable[[str], bool] | None = None) -> Graph:
    """With an input for each operand."""
    graph = Graph(list(map(Variable, eqn.invars)), [])
    graph.outputs = _Flattener(is_user_file, ()).add(graph, eqn, graph.inputs, (id(eqn),), Origin())
    return graph


class _Flattener:
    def __init__(self, is_user_file: Callable[[str], bool] | None, opaque: Collection[str]) -> None:
        self._is_user_file, self._opaque = is_user_file, opaque

    def graph(self, jaxpr: AnyJaxpr, arguments: list[Variable], address: Address, origin: Origin) -> Graph:
        graph = Graph(list(map(Variable, bodies.opened(jaxpr).invars)), arguments)
        graph.outputs = self._inline(graph, jaxpr, graph.inputs, address, origin)
        return graph

    def add(
        self, graph: Graph, eqn: core.JaxprEqn, operands: list[Variable], address: Address, origin: Origin
    ) -> list[Variable]:
        if bodies.kind_of(eqn) in bodies.CALLS and eqn.primitive.name not in self._opaque:
            return self._inline(graph, *bodies.called(eqn, operands), address, origin)
        inner = [self.graph(*body, address, origin) for body in _bodies_of(eqn, operands)]
        graph.nodes.append(Node(eqn, address, origin, operands, list(map(Variable, eqn.outvars)), inner))
        return graph.nodes[-1].results

    def _inline(
        self, graph: Graph, jaxpr: AnyJaxpr, inputs: Sequence[Variable], address: Address, caller: Origin
    ) -> list[Variable]:
        def constant(atom: core.Var | core.Literal, value: ArrayLike) -> Variable:
            graph.constants[variable := Variable(atom)] = value
            return variable

        def read(atoms: Sequence[core.Var | core.Literal]) -> list[Variable]:
            return [constant(atom, atom.val) if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        body = bodies.opened(jaxpr)
        known = {var: constant(var, x) for var, x in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True)}
        known.update(zip(body.invars, inputs, strict=True))
        for eqn in body.eqns:
            origin = caller.within(eqn, self._is_user_file)
            results = self.add(graph, eqn, read(eqn.invars), (*address, id(eqn)), origin)
            known.update(zip(eqn.outvars, results, strict=True))
        return read(body.outvars)


def _bodies_of(eqn: core.JaxprEqn, operands: list[Variable]) -> list[tuple[AnyJaxpr, list[Variable]]]:
    """Each with the operands that it gets. A combiner of scalars, or a kernel on references, is one operation."""
    kind, params = bodies.kind_of(eqn), eqn.params
    if kind in (Kind.SCAN, Kind.SHARD_MAP):
        return [(params["jaxpr"], operands)]
    if kind is Kind.WHILE:
        tested, stepped, carry = bodies.while_operands(eqn, operands)
        return [(params["cond_jaxpr"], [*tested, *carry]), (params["body_jaxpr"], [*stepped, *carry])]
    if kind is Kind.COND:
        return [(branch, operands[1:]) for branch in params["branches"]]
    return [bodies.called(eqn, operands)] if eqn.primitive.name == "custom_partitioning" else []
