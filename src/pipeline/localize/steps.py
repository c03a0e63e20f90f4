"""A graph as the simulator runs it: a `shard_map` is opened, and becomes a step for each array in and out."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax.extend import core

from pipeline.localize.limits import CannotLocalizeError
from pipeline.localize.mesh import AxisNames, SimulatedMesh
from pipeline.program import collectives
from pipeline.program.bodies import scan_operands
from pipeline.program.equations import SourceSpan
from pipeline.program.graph import Graph, Node, Variable
from pipeline.runtime.outputs import Array, to_host

# These say where a value lies or what its type is, and leave its elements alone.
_UNCHANGED = {
    *collectives.CASTS,
    *("reshard", "sharding_constraint", "layout_constraint", "device_put"),
    *("copy", "name", "optimization_barrier", "stop_gradient"),
}


@dataclass(frozen=True)
class Place:
    stack: tuple[SourceSpan, ...]  # innermost first
    backward: bool = False
    mesh: SimulatedMesh = field(default_factory=lambda: SimulatedMesh({}))
    manual: tuple[str, ...] = ()  # the mesh axes along which each device has a value of its own
    differentiated: bool = False

    @property
    def source(self) -> str | None:
        return self.stack[0].source if self.stack else None

    @property
    def axes(self) -> AxisNames:
        """The manual ones that have several devices."""
        return self.mesh.dividing(self.manual)


@dataclass(eq=False)
class Step:
    number: int  # in the order of the program's text
    name: str
    params: dict[str, Any]
    inputs: list[int]  # slots
    outputs: list[int]
    place: Place
    eqn: core.JaxprEqn | None = None
    bodies: list["Body"] = field(default_factory=list)
    computation: Callable[..., list[Array]] | None = field(default=None, init=False)  # so a changed copy has none

    @property
    def bit(self) -> int:
        return 1 << self.number

    @cached_property
    def result_bytes(self) -> int:
        avals: list[Any] = [variable.aval for variable in self.eqn.outvars] if self.eqn else []
        return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)


@dataclass(eq=False)
class Body:
    inputs: list[int]
    steps: list[Step]
    outputs: list[int]

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.walk()

    @cached_property
    def last_uses(self) -> dict[int, Step]:
        uses = {slot: step for step in self.steps for slot in (*step.outputs, *step.inputs)}
        return {slot: step for slot, step in uses.items() if slot not in self.outputs}


def steps_of(graph: Graph, devices: int) -> Body:
    return _StepReader(devices).body(graph, Place(()))


class _StepReader:
    def __init__(self, devices: int) -> None:
        self._devices = devices
        self._slots, self._numbers = itertools.count(), itertools.count()
        self._steps: list[Step] = []
        # JAX lifts a closed-over array to the top. It becomes a step only where it is used, and so gets that line.
        self._constants: dict[int, Array] = {}

    def body(self, graph: Graph, place: Place, *, carried: int = 0, scanned: int = 0, decides: bool = False) -> Body:
        around, self._steps = self._steps, []
        inputs = [next(self._slots) for _ in graph.inputs]
        whole = len(inputs) - scanned
        items = [self._add("take", [slot], place)[0] for slot in inputs[whole:]]
        outputs = self._inline(graph, [*inputs[:whole], *items], place)
        if decides:
            outputs = self._add("decide", outputs, place)
        outputs = [self._made(slot, place) for slot in outputs]
        made = {slot: step.place for step in self._steps for slot in step.outputs}
        for position, slot in enumerate(outputs[:carried] if place.manual else ()):  # where a ring passes it on
            outputs[position] = self._add("carry", [slot], made.get(slot, place), position=position)[0]
        steps, self._steps = self._steps, around
        return Body(inputs, _needed(_with_pmeans(steps), outputs), outputs)

    def _add(self, name: str, inputs: list[int], place: Place, count: int = 1, /, **params: Any) -> list[int]:
        inputs, outputs = [self._made(slot, place) for slot in inputs], [next(self._slots) for _ in range(count)]
        self._steps.append(Step(next(self._numbers), name, params, inputs, outputs, place))
        return outputs

    def _constant(self, variable: Variable, value: Any) -> int:
        is_literal = isinstance(variable.atom, core.Literal)
        self._constants[slot := next(self._slots)] = np.asarray(value, variable.dtype) if is_literal else to_host(value)
        return slot

    def _made(self, slot: int, place: Place) -> int:
        return self._add("constant", [], place, value=self._constants[slot])[0] if slot in self._constants else slot

    def _inline(self, graph: Graph, inputs: Sequence[int], outer: Place) -> list[int]:
        slots = {variable: self._constant(variable, value) for variable, value in graph.constants.items()}
        slots.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            place = replace(
                outer,
                stack=node.origin.stack,
                backward=node.origin.is_transposed,
                differentiated=node.origin.is_differentiated,
            )
            slots.update(zip(node.results, self._node(node, [slots[v] for v in node.operands], place), strict=True))
        return [slots[variable] for variable in graph.outputs]

    def _node(self, node: Node, inputs: list[int], place: Place) -> list[int]:
        name, params = collectives.PLAIN.get(node.name, node.name), node.eqn.params
        if name == "pvary" and place.backward:  # all that there is of a psum's gradient, which a fix may have to scale
            return [self._add("psum_gradient", [slot], place)[0] for slot in inputs]
        if name in _UNCHANGED:
            return inputs
        given = self._constants.get(inputs[0]) if name == "convert_element_type" else None
        if given is not None and given.dtype.kind == np.dtype(params["new_dtype"]).kind == "i":
            # Some versions of JAX convert an index that is a literal, and others do not.
            self._constants[slot := next(self._slots)] = given.astype(params["new_dtype"])
            return [slot]
        if name == "custom_partitioning":
            return self._inline(node.bodies[0], inputs, place)
        if name == "shard_map":
            return self._shard_map(node, inputs, place)
        bodies = []
        if name == "scan":
            consts, carry, stacked = scan_operands(node.eqn, inputs)
            params = params | {"consts": len(consts), "carry": len(carry)}
            bodies = [self.body(node.bodies[0], place, carried=len(carry), scanned=len(stacked))]
        elif name == "while":
            bodies = [self.body(node.bodies[0], place, decides=True), self.body(node.bodies[1], place)]
        elif name == "cond":
            inputs = [*self._add("decide", inputs[:1], place), *inputs[1:]]
            bodies = [self.body(branch, place) for branch in node.bodies]
        outputs = self._add(name, inputs, place, len(node.results), **params)
        self._steps[-1].eqn, self._steps[-1].bodies = node.eqn, bodies
        return outputs

    def _shard_map(self, node: Node, inputs: list[int], place: Place) -> list[int]:
        mesh, params = SimulatedMesh(dict(node.eqn.params["mesh"].shape)), node.eqn.params
        if mesh.size != self._devices:
            raise CannotLocalizeError(f"the shard_map at {place.source} has a mesh of {mesh.size} devices of its own")
        outside = replace(place, mesh=mesh)
        manual = tuple(axis for axis in mesh.shape if axis in (*place.manual, *params["newly_manual_axes"]))
        inside = replace(outside, manual=manual)
        shards = [
            self._add("enter", [slot], inside, spec=spec, position=position, of_strategy=not place.stack)[0]
            if slot not in self._constants or any(spec)
            else slot
            for position, (slot, spec) in enumerate(zip(inputs, params["in_specs"], strict=True))
        ]
        results = list(zip(self._inline(node.bodies[0], shards, inside), params["out_specs"], strict=True))
        # The shard_map around `per_shard` has no line. What it returns is charged to the line that made it.
        made = {} if place.stack else {slot: step.place for step in self._steps for slot in step.outputs}
        return [
            self._add("leave", [slot], at, spec=spec, position=position, manual=manual, of_strategy=not place.stack)[0]
            for position, (slot, spec) in enumerate(results)
            for at in [replace(outside, stack=made.get(slot, outside).stack)]
        ]


def _with_pmeans(steps: list[Step]) -> list[Step]:
    """JAX writes a pmean as a psum and a division, both from one expression."""
    producers = {slot: step for step in steps for slot in step.outputs}
    merged = []
    for step in steps:
        total, count = map(producers.get, step.inputs) if step.name == "div" else (None, None)
        if total and count and (total.name, count.name) == ("psum", "constant") and total.place == step.place:
            step = replace(total, number=step.number, name="pmean", outputs=step.outputs)
        merged.append(step)
    return merged


def _needed(steps: list[Step], outputs: list[int]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            kept.append(step)
            wanted.update(step.inputs)
    return kept[::-1]
