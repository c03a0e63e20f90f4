"""The arrays that a layout treats apart: those that kernels read as weights, and outputs that lie as an input does.

Both go beyond program/roles.py: a program that does not train has weights too, and a gradient lies as its parameter.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax

from pipeline.layouts.classes import Classes
from pipeline.layouts.graph import FlatValue, Schedule
from pipeline.program.factors import Lowering
from pipeline.program.program import Program
from pipeline.program.roles import roles


def reached(graph: Schedule, start: Iterable[FlatValue], *, forward: bool) -> set[FlatValue]:
    """The values that are computed from those, or that those are computed from, and themselves."""
    following: dict[FlatValue, list[FlatValue]] = defaultdict(list)
    for operation in graph.operations:
        for value in operation.operands if forward else operation.results:
            following[value] += operation.results if forward else operation.operands
    seen = set(start)
    waiting = list(seen)
    while waiting:
        fresh = set(following[waiting.pop()]) - seen
        seen |= fresh
        waiting += fresh
    return seen


def weights(graph: Schedule) -> set[FlatValue]:
    """What goes into the kernels and has not come out of one. An optimizer's moments do not go in."""
    kernels = [
        operation
        for each in graph.kernels.values()
        for operation in each
        if operation.rule.lowering is Lowering.CONSTRAINED
    ]
    before = reached(graph, (value for kernel in kernels for value in kernel.operands), forward=False)
    return before - reached(graph, (value for kernel in kernels for value in kernel.results), forward=True)


def state(program: Program, graph: Schedule, classes: Classes) -> dict[int, int]:
    """For each output that takes an input's layout, that input. Both are positions among the leaves.

    They are alike in structure, shapes and types. A lone array must also be donated, or share a class with the input.
    """
    inputs, outputs = (tree.unflatten(range(tree.num_leaves)) for tree in (program.in_tree, program.out_tree))
    donated = {n for n, leaf in enumerate(program.inputs) if leaf.donated}
    successors = roles(program).successors

    def form(node: object, values: Sequence[FlatValue]) -> Hashable:
        return jax.tree.structure(node), *((values[n].shape, values[n].dtype) for n in jax.tree.leaves(node))

    def likeness(node: object, given: object) -> tuple[bool, int, int]:
        pairs = list(zip(jax.tree.leaves(node), jax.tree.leaves(given), strict=True))
        shared = sum(
            classes.of.get((graph.outputs[out], axis), -1) == classes.of.get((graph.inputs[into], axis))
            for out, into in pairs
            for axis in range(len(graph.inputs[into].shape))
        )
        return (
            donated.issuperset(jax.tree.leaves(given)),
            shared,
            sum(successors.get(into) == out for out, into in pairs),
        )

    alike = defaultdict(list)
    for given in _subtrees(inputs):
        alike[form(given, graph.inputs)].append(given)
    ties: dict[int, int] = {}
    taken: set[int] = set()
    for node in _subtrees(outputs):
        leaves = jax.tree.leaves(node)
        if leaves[0] in ties:
            continue
        free = [given for given in alike[form(node, graph.outputs)] if taken.isdisjoint(jax.tree.leaves(given))]
        best = max(free, key=lambda given: likeness(node, given), default=None)
        if best is not None and (len(leaves) > 1 or any(likeness(node, best)[:2])):
            ties |= zip(leaves, jax.tree.leaves(best), strict=True)
            taken.update(jax.tree.leaves(best))
    return ties


def _subtrees(tree: object) -> Iterator[object]:
    """Those that hold an array, each before its own."""
    if jax.tree.leaves(tree):
        yield tree
        if not isinstance(tree, int):
            for child in jax.tree.leaves(tree, is_leaf=lambda node: node is not tree):
                yield from _subtrees(child)
