"""A layout as plain JAX: the inputs' specs, and sharding constraints around expressions of the source.

A constraint in the source also holds for the expression's cotangent, and wherever it is recomputed. `program` has all
of those, so that what is pasted can be planned.
"""

import ast
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
from jax.sharding import AbstractMesh

from pipeline.findings.fixes.spelling import spelt
from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.graph import WITH_A_RULE
from pipeline.layouts.specs import Specs
from pipeline.program.constrain import Constraint, constrain
from pipeline.program.equations import CONSTRAINTS, SourceSpan, text_of
from pipeline.program.factors import Lowering
from pipeline.program.graph import Address, Graph, Node, Variable, flatten
from pipeline.program.program import Program
from pipeline.results.records import Edit


@dataclass(frozen=True)
class _Evaluation:
    """The neighbouring equations that one evaluation of an expression made, or its part of a backward pass."""

    nodes: list[Node]
    value: Variable | None  # the expression's, if that is plain
    incoming: list[Variable]  # of a backward pass: the cotangents

    @property
    def is_transposed(self) -> bool:
        return _is_transposed(self.nodes[0])


class Pasting:
    def __init__(self, anatomy: Anatomy, is_user_file: Callable[[str], bool]) -> None:
        self._anatomy = anatomy
        self._graph = flatten(anatomy.program.jaxpr, functools.cache(is_user_file), WITH_A_RULE)
        self._evaluations: dict[SourceSpan, list[_Evaluation]] = defaultdict(list)
        self._makers = {result: node for node in self._graph.walk() for result in node.results}
        self._read(self._graph)

    def constraints(self, specs: Specs) -> dict[SourceSpan, jax.P]:
        """For each matmul, convolution and lookup, the innermost expression around it that always has one spec."""
        kernels = self._anatomy.graph.kernels
        found: dict[SourceSpan, jax.P] = {}
        spec_of = functools.cache(functools.partial(self._spec, specs))
        for node in self._graph.walk():
            is_kernel = node.address in kernels and kernels[node.address][0].rule.lowering is Lowering.CONSTRAINED
            if is_kernel and not node.origin.in_backward_pass:
                span = next((span for span in node.origin.stack if spec_of(span) is not None), None)
                if span and (spec := spec_of(span)) is not None:
                    found[span] = spec
        return found

    def program(self, mesh: AbstractMesh, around: Constraint, constraints: dict[SourceSpan, jax.P]) -> Program:
        inside: dict[Address, Constraint] = {}

        def add(node: Node, variables: Sequence[Variable], spec: jax.P) -> None:
            old = inside.get(node.address, Constraint([None] * len(node.operands), [None] * len(node.results)))
            operands, results = (
                [spec if variable in variables else before for variable, before in zip(side, specs, strict=True)]
                for side, specs in ((node.operands, old.operands), (node.results, old.results))
            )
            inside[node.address] = replace(old, operands=operands, results=results)

        for span, spec in constraints.items():
            shapes = {each.value.shape for each in self._evaluations[span] if each.value and not each.is_transposed}
            for each in self._evaluations[span]:
                if each.is_transposed:
                    for node in each.nodes:
                        add(node, [variable for variable in each.incoming if variable.shape in shapes], spec)
                elif each.value and each.value.shape in shapes:
                    add(self._makers[each.value], [each.value], spec)
        return constrain(self._anatomy.program, mesh, around, inside)

    @property
    def own_constraints(self) -> list[str]:
        """The lines of those that the program has, which a layout sets aside."""
        nodes = (node for node in self._outside_shard_maps(self._graph) if node.name in CONSTRAINTS)
        return list(dict.fromkeys(node.origin.source for node in nodes if node.origin.source))

    def _outside_shard_maps(self, graph: Graph) -> Iterator[Node]:
        for node in graph.nodes:
            yield node
            for body in node.bodies if node.name != "shard_map" else ():
                yield from self._outside_shard_maps(body)

    def _spec(self, specs: Specs, span: SourceSpan) -> jax.P | None:
        forward = [each for each in self._evaluations[span] if not each.nodes[0].origin.in_backward_pass]
        known = self._anatomy.graph.results  # without those of a loop's condition
        made = ((self._makers[each.value], each.value) for each in forward if each.value)
        flat = [known[maker.address][maker.results.index(value)] for maker, value in made if maker.address in known]
        if not flat or span.expression is None:
            return None
        first, *others = specs.of_values(flat, loosely=True)
        return first if all(other == first for other in others) else None

    def _read(self, graph: Graph) -> None:
        users: dict[Variable, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for operand in node.operands:
                users[operand].append(node)
            for body in node.bodies if node.name != "shard_map" else ():
                self._read(body)
        depth = max((len(node.origin.stack) for node in graph.nodes), default=0)
        for level in range(1, depth + 1):
            calls = itertools.groupby(graph.nodes, lambda node, n=level: (node.origin.stack[::-1][:n], _pass(node)))  # type: ignore[misc]
            for (callers, _), nodes in calls:
                if len(callers) == level:
                    self._evaluations[callers[-1]].append(self._evaluation(list(nodes), users, graph))

    def _evaluation(self, nodes: list[Node], users: dict[Variable, list[Node]], graph: Graph) -> _Evaluation:
        members, made = set(nodes), [result for node in nodes for result in node.results]
        if _is_transposed(nodes[0]):
            outside = (each for node in nodes for each in node.operands if self._makers.get(each) not in members)
            return _Evaluation(
                nodes, None, [v for v in outside if v in self._makers and _is_transposed(self._makers[v])]
            )
        # What only a backward pass takes is a residual.
        onward = [v for v in made if any(u not in members and _pass(u) == _pass(nodes[0]) for u in users[v])]
        onward = onward or [each for each in made if each in graph.outputs or set(users[each]) - members]
        sizable = [each for each in onward if math.prod(each.shape) > 1]
        return _Evaluation(nodes, sizable[0] if len(onward) == len(sizable) == 1 else None, [])


def edits_for(constraints: dict[SourceSpan, jax.P]) -> list[Edit]:
    """Outer expressions before those inside them, so that each edit still finds its text."""
    edits = []
    for span in sorted(constraints, key=lambda span: (span.file, *span.position[:2], *(-n for n in span.position[2:]))):
        assert span.expression is not None
        old = ast.get_source_segment(text_of(span.file), span.expression)
        source = f"{span.source.rpartition(':')[0]}:{span.expression.lineno}"
        edits.append(
            Edit(
                source=source,
                old=old,
                new=f"jax.lax.with_sharding_constraint({old}, {spelt(constraints[span], 'jax.P')})",
            )
        )
    return edits


def _pass(node: Node) -> tuple[bool, bool]:
    return node.origin.in_backward_pass, _is_transposed(node)


def _is_transposed(node: Node) -> bool:
    return node.origin.in_backward_pass and not node.origin.is_recomputed
