"""A jaxpr as a flat list of steps: calls are inlined, and `shard_map` becomes a step for each array in and out."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import CodeType
from typing import Any

import numpy as np
from jax.extend import core

from pipeline import ownership
from pipeline.localize.grid import Grid
from pipeline.localize.limits import UntoldError
from pipeline.program import collectives
from pipeline.program.bodies import CALLS, called, kind_of, scan_operands
from pipeline.program.equations import OWN_BACKWARD
from pipeline.runtime.outputs import Array, to_host

# These say where a value lies or what its type is, and leave its elements alone.
_UNCHANGED = {
    *collectives.CASTS,
    *("reshard", "sharding_constraint", "layout_constraint", "device_put"),
    *("copy", "name", "optimization_barrier", "stop_gradient"),
}


@dataclass(frozen=True)
class Frame:
    """An expression in the user's code."""

    file: str
    line: int
    end: tuple[int | None, int | None]  # line and column
    column: int | None

    def __str__(self) -> str:
        return ownership.place(self.file, self.line)


@dataclass(frozen=True)
class Place:
    stack: tuple[Frame, ...]  # innermost first
    backward: bool = False
    grid: Grid = field(default_factory=lambda: Grid({}))
    manual: tuple[str, ...] = ()  # the mesh axes along which each device has a value of its own

    @property
    def source(self) -> str | None:
        return str(self.stack[0]) if self.stack else None

    def within(self, eqn: core.JaxprEqn, is_user_file: Callable[[str], bool]) -> "Place":
        names, traceback = str(eqn.source_info.name_stack), eqn.source_info.traceback
        raw: Iterable[tuple[CodeType, int]] = zip(*traceback.raw_frames(), strict=True) if traceback else ()
        own = [_frame(code, offset) for code, offset in raw if is_user_file(code.co_filename)]
        backward = (self.backward or "transpose(" in names) and OWN_BACKWARD not in names
        return replace(self, stack=tuple(dict.fromkeys((*own, *self.stack))), backward=backward)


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

    @property
    def bit(self) -> int:
        return 1 << self.number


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


def flattened(jaxpr: core.ClosedJaxpr, devices: int, is_user_file: Callable[[str], bool]) -> Body:
    return _Flattener(devices, is_user_file).body(jaxpr, Place(()))


def flattened_equation(eqn: core.JaxprEqn, devices: int, is_user_file: Callable[[str], bool]) -> Body:
    """With an input for each operand."""
    return _Flattener(devices, is_user_file).alone(eqn)


class _Flattener:
    def __init__(self, devices: int, is_user_file: Callable[[str], bool]) -> None:
        self._devices, self._is_user_file = devices, is_user_file
        self._slots, self._numbers = itertools.count(), itertools.count()
        self._steps: list[Step] = []
        # JAX lifts a closed-over array to the top. It becomes a step only where it is used, and so gets that line.
        self._constants: dict[int, Array] = {}

    def body(self, jaxpr: core.ClosedJaxpr, place: Place, *, scanned: int = 0, decides: bool = False) -> Body:
        around, self._steps = self._steps, []
        inputs = [next(self._slots) for _ in jaxpr.in_avals]
        whole = len(inputs) - scanned
        items = [self._add("take", [slot], place)[0] for slot in inputs[whole:]]
        outputs = self._inline(jaxpr, [*inputs[:whole], *items], place)
        if decides:
            outputs = self._add("decide", outputs, place)
        outputs = [self._made(slot, place) for slot in outputs]
        steps, self._steps = self._steps, around
        return Body(inputs, _needed(_with_pmeans(steps), outputs), outputs)

    def alone(self, eqn: core.JaxprEqn) -> Body:
        inputs = [next(self._slots) for _ in eqn.invars]
        outputs = self._equation(eqn, inputs, Place(()))
        return Body(inputs, self._steps, [self._made(slot, Place(())) for slot in outputs])

    def _add(self, name: str, inputs: list[int], place: Place, count: int = 1, /, **params: Any) -> list[int]:
        inputs, outputs = [self._made(slot, place) for slot in inputs], [next(self._slots) for _ in range(count)]
        self._steps.append(Step(next(self._numbers), name, params, inputs, outputs, place))
        return outputs

    def _constant(self, value: Array) -> int:
        self._constants[slot := next(self._slots)] = value
        return slot

    def _made(self, slot: int, place: Place) -> int:
        return self._add("constant", [], place, value=self._constants[slot])[0] if slot in self._constants else slot

    def _inline(self, jaxpr: Any, inputs: Sequence[int], outer: Place) -> list[int]:
        consts, opened = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        slots = {var: self._constant(to_host(value)) for var, value in zip(opened.constvars, consts, strict=True)}
        slots.update(zip(opened.invars, inputs, strict=True))

        def read(atom: Any) -> int:
            if isinstance(atom, core.Literal):
                return self._constant(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
            return slots[atom]

        for eqn in opened.eqns:
            place = outer.within(eqn, self._is_user_file)
            results = self._equation(eqn, list(map(read, eqn.invars)), place)
            slots.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, opened.outvars))

    def _equation(self, eqn: core.JaxprEqn, inputs: list[int], place: Place) -> list[int]:
        name, params = collectives.PLAIN.get(eqn.primitive.name, eqn.primitive.name), eqn.params
        if name in _UNCHANGED:
            return inputs
        if kind_of(eqn) in CALLS or name == "custom_partitioning":
            return self._inline(*called(eqn, inputs), place)
        if name == "shard_map":
            return self._shard_map(eqn, inputs, place)
        bodies = []
        if name == "scan":
            consts, carry, stacked = scan_operands(eqn, inputs)
            params = params | {"consts": len(consts), "carry": len(carry)}
            bodies = [self.body(params["jaxpr"], place, scanned=len(stacked))]
        elif name == "while":
            bodies = [self.body(params["cond_jaxpr"], place, decides=True), self.body(params["body_jaxpr"], place)]
        elif name == "cond":
            inputs = [*self._add("decide", inputs[:1], place), *inputs[1:]]
            bodies = [self.body(branch, place) for branch in params["branches"]]
        outputs = self._add(name, inputs, place, len(eqn.outvars), **params)
        self._steps[-1].eqn, self._steps[-1].bodies = eqn, bodies
        return outputs

    def _shard_map(self, eqn: core.JaxprEqn, inputs: list[int], place: Place) -> list[int]:
        grid, params = Grid(dict(eqn.params["mesh"].shape)), eqn.params
        if grid.size != self._devices:
            raise UntoldError(f"the shard_map at {place.source} has a mesh of {grid.size} devices of its own")
        outside = replace(place, grid=grid)
        manual = tuple(axis for axis in grid.shape if axis in (*place.manual, *params["newly_manual_axes"]))
        inside = replace(outside, manual=manual)
        blocks = [
            self._add("enter", [slot], inside, spec=spec, position=position, of_strategy=not place.stack)[0]
            if slot not in self._constants or any(spec)
            else slot
            for position, (slot, spec) in enumerate(zip(inputs, params["in_specs"], strict=True))
        ]
        results = list(zip(self._inline(params["jaxpr"], blocks, inside), params["out_specs"], strict=True))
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


def _frame(code: CodeType, offset: int) -> Frame:
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return Frame(code.co_filename, line or code.co_firstlineno, (end_line, end_column), column)
