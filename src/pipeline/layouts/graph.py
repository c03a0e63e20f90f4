"""A traced function as one flat list of operations, with calls and loops opened."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from pipeline.layouts.factors import Rule, Shape, Work
from pipeline.layouts.rules import rule_for
from pipeline.program.meshes import axes_of

Path = tuple[int, ...]  # an equation's id, after those of the equations around it: one jaxpr may be called twice

_CALLS = {"jit", "remat2", "call", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_ASSUMED_TRIPS = 8  # of a loop whose count depends on data


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: Any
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
class Graph:
    values: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    kernels: dict[Path, list[Operation]] = field(default_factory=dict)  # to pin; an FFT has one for each axis
    loops: dict[Path, tuple[list[Value], list[Value]]] = field(default_factory=dict)  # operands and results
    scanned: list[Value] = field(default_factory=list)  # taken apart, or put together, along the first dimension
    manual_mesh: dict[str, int] | None = None  # of its shard_maps, if it has any


def read_graph(program: ClosedJaxpr) -> Graph:
    reader = _Reader()
    graph = reader.graph
    graph.inputs = [reader.new(var.aval) for var in program.jaxpr.invars]
    graph.outputs = reader.call(program, graph.inputs, ())
    return graph


class _Reader:
    def __init__(self) -> None:
        self.graph = Graph()
        self._runs = 1.0

    def new(self, aval: Any, shape: Shape | None = None) -> Value:
        now = len(self.graph.operations)
        shape = tuple(getattr(aval, "shape", ())) if shape is None else shape
        self.graph.values.append(Value(shape, getattr(aval, "dtype", None), self._runs, now, now))
        return self.graph.values[-1]

    def call(self, program: Any, arguments: Sequence[Value], path: Path) -> list[Value]:
        jaxpr: Jaxpr = getattr(program, "jaxpr", program)
        known: dict[Var, Value] = {var: self.new(var.aval) for var in jaxpr.constvars}
        known |= zip(jaxpr.invars, arguments, strict=True)

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [self.new(atom.aval) if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            results = self._equation(equation, read(equation.invars), (*path, id(equation)))
            known |= zip(equation.outvars, results, strict=True)
        return read(jaxpr.outvars)

    def _equation(self, equation: JaxprEqn, operands: list[Value], path: Path) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.call(
                next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), operands, path
            )
        if name == "fft" and params["fft_lengths"]:
            return [self._fft(equation, operands[0], path)]
        results = [self.new(var.aval) for var in equation.outvars]
        flows: dict[str, Callable[[JaxprEqn, list[Value], list[Value], Path], None]]
        flows = {"scan": self._scan, "while": self._while, "cond": self._cond}
        if name in flows:
            flows[name](equation, operands, results, path)
            self.graph.loops[path] = operands, results
            return results
        shapes = [value.shape for value in operands], [value.shape for value in results]
        rule = self._manual(Rule(*shapes), params) if name == "shard_map" else rule_for(name, *shapes, params)
        operation = self._add(name, rule, operands, results)
        if rule.work in (Work.PINNED, Work.LOCAL) or any(factor.whole for factor in rule.factors):
            self.graph.kernels[path] = [operation]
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

    def _scan(self, equation: JaxprEqn, operands: list[Value], results: list[Value], path: Path) -> None:
        body = equation.params["jaxpr"]
        # Stacks have one dimension more outside the body than inside it, and what is carried has not.
        carried = [result for result, aval in zip(results, body.out_avals, strict=True) if result.shape == aval.shape]
        unstacked = [value for value, aval in zip(operands, body.in_avals, strict=True) if value.shape == aval.shape]
        constants, stacks = unstacked[: len(unstacked) - len(carried)], operands[len(unstacked) :]
        self._copy(unstacked[len(constants) :], carried)
        slices = [self.new(aval) for aval in body.in_avals[len(unstacked) :]]
        self._copy(stacks, slices)
        self.graph.scanned += [*stacks, *results[len(carried) :]]
        outside, self._runs = self._runs, self._runs * equation.params["length"]
        self._copy(self.call(body, [*constants, *carried, *slices], path), results)
        self._runs = outside
        self._hold([*constants, *stacks, *results])

    def _while(self, equation: JaxprEqn, operands: list[Value], results: list[Value], path: Path) -> None:
        constants = operands[: len(operands) - len(results)]
        self._copy(operands[len(constants) :], results)
        outside, self._runs = self._runs, self._runs * _ASSUMED_TRIPS
        body = equation.params["body_jaxpr"]
        own = constants[len(operands) - len(body.in_avals) :]
        self._copy(self.call(body, [*own, *results], path), results)
        self._runs = outside
        self._hold([*constants, *results])

    def _cond(self, equation: JaxprEqn, operands: list[Value], results: list[Value], path: Path) -> None:
        for branch in equation.params["branches"]:
            self._copy(self.call(branch, operands[1:], path), results)

    def _fft(self, equation: JaxprEqn, value: Value, path: Path) -> Value:
        """One axis after another, so that the split can move in between. A transformed axis is another dimension."""
        final: Any = equation.outvars[0].aval
        axes = range(len(value.shape) - len(equation.params["fft_lengths"]), len(value.shape))
        wide = np.result_type(final.dtype, np.complex64)
        for axis in axes if equation.params["fft_type"].name.startswith("I") else reversed(axes):
            result = self.new(final, (*value.shape[:axis], final.shape[axis], *value.shape[axis + 1 :]))
            result.dtype = final.dtype if axis == axes[-1] else wide
            rule = Rule([value.shape], [result.shape], Work.LOCAL)
            for dimension in range(len(value.shape)):
                if dimension != axis:
                    rule.through(dimension, even=True)
            rule.join([(0, axis)], [], whole=True)
            rule.join([], [(0, axis)], whole=True)
            self.graph.kernels.setdefault(path, []).append(self._add("fft", rule, [value], [result]))
            value = result
        return value

    def _manual(self, rule: Rule, params: Any) -> Rule:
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
