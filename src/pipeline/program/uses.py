"""What a program does with its inputs, as far as that limits how they may be changed."""

from collections.abc import Callable, Iterable
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from pipeline.program.bodies import AnyJaxpr
from pipeline.program.flow import Flow
from pipeline.program.graph import Node, Variable, flatten

# The position of the first operand that is an index. A scatter's second is its only one.
_INDEXING = {"gather": slice(1, 2), "dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to")
_THRESHOLDS = (*_COMPARISONS, "max", "min", "clamp")
# Whatever goes into these, what comes out is a valid index, or is no longer a whole number.
_MIXING = ("dot_general", "conv_general_dilated", "ragged_dot_general", "fft", "argmax", "argmin", "sort", "top_k")
_ROUNDING = ("floor", "ceil", "round", "rem")


class Uses:
    """Inputs are positions."""

    def __init__(self, jaxpr: AnyJaxpr) -> None:
        self._graph = flatten(jaxpr)
        self._nodes, self._flow = list(self._graph.walk()), Flow(self._graph)

    @cached_property
    def indices(self) -> frozenset[int]:
        """Ids and positions, and the floats from which they are computed."""
        sinks = [
            operand
            for node in self._nodes
            for operand in node.operands[
                slice(1, 2) if node.name.startswith("scatter") else _INDEXING.get(node.name, slice(0))
            ]
        ]
        return self._inputs(sinks, lambda node: node.name not in (*_MIXING, *_COMPARISONS))

    @cached_property
    def exact(self) -> frozenset[int]:
        """Those for which it may matter that they are whole numbers."""
        sinks = [
            operand
            for node in self._nodes
            if node.name in (*_COMPARISONS, *_ROUNDING) or (node.name == "convert_element_type" and _is_integer(node))
            for operand in node.operands
        ]
        return self._inputs(sinks, lambda node: node.name not in _MIXING)

    @cached_property
    def counters(self) -> frozenset[int]:
        """Integers to which 1 is added."""
        sums = [node for node in self._nodes if node.name == "add" and _is_integer(node)]
        sinks = [v for node in sums if 1 in map(self._flow.number, node.operands) for v in node.operands]
        return self._inputs(sinks, lambda node: len(node.operands) == 1)

    @cached_property
    def in_arithmetic(self) -> frozenset[int]:
        """Integers from which a float is computed, as a learning rate is."""
        casts = (node for node in self._nodes if node.name == "convert_element_type" and _is_float(node.results[0]))
        return self._inputs((node.operands[0] for node in casts), _is_integer)

    @cached_property
    def ending_loops(self) -> frozenset[int]:
        """Those that decide when a `while_loop` ends."""
        return self._inputs(v for node in self._nodes if node.name == "while" for v in node.bodies[0].outputs)

    @cached_property
    def has_thresholds(self) -> bool:
        return any(node.name in _THRESHOLDS and _is_float(node.operands[0]) for node in self._nodes)

    @cached_property
    def tests_for_overflow(self) -> bool:
        """Whether one truth value says if an array is finite. A softmax asks too, but of each row."""
        tests = [result for node in self._nodes if self._asks_if_finite(node) for result in node.results]
        answers = self._flow.downstream(
            tests, lambda node: node.name == "reduce_sum" or not any(map(_is_float, node.operands))
        )
        return any(not variable.shape for variable in answers)

    def _asks_if_finite(self, node: Node) -> bool:
        if node.name == "ne":
            return node.operands[0] is node.operands[1]
        return node.name == "is_finite" or (node.name == "eq" and np.inf in map(self._flow.number, node.operands))

    def _inputs(self, sinks: Iterable[Variable], passes: Callable[[Node], bool] = lambda node: True) -> frozenset[int]:
        reached = self._flow.upstream(sinks, passes)
        return frozenset(position for position, variable in enumerate(self._graph.inputs) if variable in reached)


def _is_float(variable: Variable) -> bool:
    return variable.dtype is not None and jnp.issubdtype(variable.dtype, jnp.floating)


def _is_integer(node: Node) -> bool:
    dtype = node.results[0].dtype
    return dtype is not None and jnp.issubdtype(dtype, jnp.integer)
