"""A program that is right step by step and wrong once compiled: the operation at fault, and a way around it.

Every rank takes part. Each operation's result on the real devices is compared with what its own operands should give.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding

from pipeline.hlo.memory import compiled_memory
from pipeline.localize import edits, forms
from pipeline.localize.divergences import rounding
from pipeline.localize.gathering import Held, assembled, decided, gathered, together
from pipeline.localize.limits import CannotLocalizeError, Limits
from pipeline.localize.simulator import MeshSimulator
from pipeline.localize.steps import steps_of
from pipeline.localize.workarounds import Workaround, defers_sums
from pipeline.numerics import tolerance
from pipeline.program import bodies, replay
from pipeline.program.equations import Origin
from pipeline.program.graph import flatten_equation
from pipeline.program.meshes import abstract
from pipeline.program.program import Leaf, Program, type_of
from pipeline.program.tap import Tap, Tapped, tap
from pipeline.results.location import Cause, Difference, Divergence, Fault, FaultEdit, Location, located
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Array, read_output
from pipeline.runtime.process_group import ProcessGroup

_MOST_LINES = 12  # tried one by one where letting the values out hides the fault; each costs a compile
_MOST_ITERATIONS = 256
_PERTURBATIONS = 3
# A fault of the compiler is gross, while a GPU's TF32 alone moves a product by this much.
_NOISE = 2e-3

_Shardings = Sequence[jax.sharding.Sharding | None]


class OnlyRounding:
    """The result is wrong though every operation is right."""


@dataclass(frozen=True)
class _Miscompiled:
    eqn: core.JaxprEqn
    place: Origin
    iterations: tuple[int, ...]
    difference: Difference
    beyond: int | None  # the dimension along which an update starts too late to fit
    repeats: bool  # a scatter sets one element several times


@dataclass(frozen=True)
class Compiled:
    program: Executable
    jaxpr: core.ClosedJaxpr
    inputs: list[jax.Array]
    shardings: list[jax.sharding.Sharding | None]  # of the outputs
    ranks: ProcessGroup
    limits: Limits
    room_bytes: int  # on a device
    is_user_file: Callable[[str], bool]
    accepts: Callable[[int, Held], bool]  # on rank 0: whether that output is right

    def locate(self) -> Location | OnlyRounding:
        calls: dict[int, tuple[Tapped, jax.stages.Compiled]] = {}
        found = self._first_wrong(self.jaxpr, self.inputs, self.shardings, Origin(), (), calls)
        if found is None:
            # With the values let out, it may be partitioned otherwise, and so be right.
            shows = len(calls) == 1 and not self._is_right(calls[0][1])
            return OnlyRounding() if shows else self._by_lines()
        name, place = found.eqn.primitive.name, found.place
        divergence = Divergence(
            source=place.source,
            operation=name,
            backward=place.is_transposed,
            iterations=list(found.iterations),
            against="one_device",
            exact=True,
            difference=found.difference,
        )
        if found.repeats or name == "custom_partitioning":
            cause: Cause = "repeated_index" if found.repeats else "partitioning_rule"
            return located(divergence, [self._fault(cause, name, place, None, [])])
        way = next(self._ways_around(found), None)
        fault = self._fault("compiler", name, place, way[0] if way else None, way[1] if way else [])
        return located(divergence, [fault], mended=way is not None)

    def _ways_around(self, found: _Miscompiled) -> Iterator[tuple[str, list[edits.Replacement]]]:
        """Those that make the whole result right, the cheapest first."""
        name, place = found.eqn.primitive.name, found.place
        deferring = [(eqn, Origin().within(eqn, self.is_user_file)) for eqn in bodies.equations(self.jaxpr)]
        spans = {at.stack[0] for eqn, at in deferring if defers_sums(eqn) and at.stack}
        ways: dict[str, list[edits.Replacement]] = {}
        if found.beyond is not None:
            written = edits.expression(place.stack[0]) if place.stack and not place.is_transposed else None
            ways["clamp"] = edits.clamp_start(written, found.beyond) if written else []
        if any(defers_sums(eqn) for eqn, _ in deferring):
            written_ones = filter(None, map(edits.expression, sorted(spans, key=lambda span: span.source)))
            ways["plain_specs"] = [change for one in written_ones for change in edits.drop_reduced(one)]
        ways["whole_operands"], ways["whole_result"] = [], []
        for way, changes in ways.items():
            if self._fixes(
                Workaround(way, lambda other, at: (other, at.stack) == (name, place.stack), self.is_user_file)
            ):
                yield way, changes

    def _by_lines(self) -> Location:
        places = (Origin().within(eqn, self.is_user_file) for eqn in bodies.equations(self.jaxpr))
        lines = {place.source: place for place in places if place.source}
        for source, place in itertools.islice(reversed(lines.items()), _MOST_LINES):
            if self._fixes(Workaround("whole_result", partial(_is_on, source), self.is_user_file)):
                return located(None, [self._fault("compiler", "", place, "whole_result", [])], mended=True)
        raise CannotLocalizeError(
            "it comes out right when it is run one operation at a time, and so does each operation"
        )

    def _fixes(self, around: Workaround) -> bool:
        try:
            return self._is_right(self._compiled(partial(around.jaxpr, self.jaxpr), self.inputs, self.shardings))
        except CannotLocalizeError:  # this way does not suit the program, or there is no time or room for it
            return False

    def _is_right(self, call: jax.stages.Compiled) -> bool:
        held = list(map(self._gathered, self._run(call, self.inputs)[: len(self.shardings)]))
        return decided(self.ranks, lambda: all(itertools.starmap(self.accepts, enumerate(held))))

    def _first_wrong(
        self,
        jaxpr: core.ClosedJaxpr,
        inputs: list[jax.Array],
        shardings: _Shardings,
        around: Origin,
        iterations: tuple[int, ...],
        calls: dict[int, tuple[Tapped, jax.stages.Compiled]] | None = None,
    ) -> _Miscompiled | None:
        calls, first = {} if calls is None else calls, 0
        while True:
            if first not in calls:
                calls[first] = self._tapped(jaxpr, inputs, shardings, around, first)
            tapped, call = calls[first]
            values = self._run(call, inputs)[len(shardings) :]
            for each in tapped.taps:
                if found := self._checked(each, values, iterations):
                    return found
            if not tapped.has_more:
                return None
            first += len(tapped.taps)

    def _tapped(
        self, jaxpr: core.ClosedJaxpr, inputs: list[jax.Array], shardings: _Shardings, around: Origin, first: int
    ) -> tuple[Tapped, jax.stages.Compiled]:
        def trace() -> Tapped:
            placed = (abstract(x.sharding) if isinstance(x.sharding, NamedSharding) else None for x in inputs)
            taken = tuple(Leaf("", type_of(x), sharding) for x, sharding in zip(inputs, placed, strict=True))
            made = tuple(Leaf("", type_of(aval)) for aval in jaxpr.out_avals)
            trees = jax.tree.structure(taken), jax.tree.structure(made)
            program = Program(jaxpr, self.program.mesh.abstract_mesh, taken, made, *trees)
            with self.program.in_mesh():
                return tap(program, first, self.room_bytes // 4, around, self.is_user_file)

        tapped = together(self.ranks, trace)
        free = [None] * (len(tapped.program.outputs) - len(shardings))
        return tapped, self._compiled(partial(replay.evaluate, tapped.program.jaxpr), inputs, [*shardings, *free])

    def _checked(self, tap: Tap, values: list[jax.Array], iterations: tuple[int, ...]) -> _Miscompiled | None:
        operands, results = ([values[n] for n in positions] for positions in (tap.operands, tap.results))
        held = [list(map(self._gathered, arrays)) for arrays in (operands, results)]
        evidence = decided(self.ranks, lambda: self._compare(tap, *held))
        if evidence is None:
            return None
        try:
            inner = self._inside(tap.eqn, operands, results, tap.origin, iterations)
        except CannotLocalizeError:
            inner = None
        return inner or _Miscompiled(tap.eqn, tap.origin, iterations, *evidence)

    def _compare(
        self, tap: Tap, operands: list[Held], results: list[Held]
    ) -> tuple[Difference, int | None, bool] | None:
        name, arrays, devices = tap.eqn.primitive.name, list(map(assembled, operands)), self.program.mesh.size
        body = steps_of(flatten_equation(tap.eqn, self.is_user_file), devices)

        def simulated(given: list[Array]) -> list[Array]:
            return [value.shards[0] for value in MeshSimulator(body, given, devices, self.limits).finish()]

        random = np.random.default_rng(0)
        for position, (held, right) in enumerate(zip(results, simulated(arrays), strict=True)):
            allowed = rounding(name, [right], [[array] for array in arrays], _NOISE)
            # A loop or a decomposition can magnify rounding by itself.
            for _ in range(_PERTURBATIONS if forms.compared(held, right, allowed) else 0):
                moved = simulated([forms.perturbed_by_rounding(array, random) for array in arrays])[position]
                allowed = max(allowed, 2 * tolerance.finite_gap(moved, right).largest)
            if difference := forms.compared(held, right, allowed):
                return difference, _starts_beyond(name, arrays), name == "scatter" and _repeats(arrays[1])
        return None

    def _inside(
        self,
        eqn: core.JaxprEqn,
        operands: list[jax.Array],
        results: list[jax.Array],
        place: Origin,
        iterations: tuple[int, ...],
    ) -> _Miscompiled | None:
        """The body of a loop or a cond that is wrong as a whole, run as a program of its own."""
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            branch = params["branches"][int(np.asarray(operands[0].addressable_data(0)))]
            return self._first_wrong(branch, operands[1:], [x.sharding for x in results], place, iterations)
        if name == "scan":
            consts, carry, stacked = bodies.scan_operands(eqn, operands)
            body, rows = params["jaxpr"], list(range(params["length"]))[:: -1 if params["reverse"] else 1]
        elif name == "while":
            _, consts, carry = bodies.while_operands(eqn, operands)
            body, stacked, rows = params["body_jaxpr"], [], list(range(_MOST_ITERATIONS))
        else:
            return None
        # The loop's own layout for the carry shows only in its results.
        kept = [result.sharding for result in results[: len(carry)]]
        shardings = [*kept, *[None] * (len(body.out_avals) - len(kept))]
        prepare = jax.jit(lambda row, carry, stacked: (carry, [x[row] for x in stacked]), out_shardings=(kept, None))
        step = jax.jit(lambda *values: replay.Replay().jaxpr(body, values)[: len(kept)], out_shardings=kept)
        calls: dict[int, tuple[Tapped, jax.stages.Compiled]] = {}
        for iteration, row in enumerate(rows[:_MOST_ITERATIONS]):
            carry, items = self._run(prepare, [np.int32(row), carry, stacked])
            inputs = [*consts, *carry, *items]
            if found := self._first_wrong(body, inputs, shardings, place, (*iterations, iteration), calls):
                return found
            carry = self._run(step, inputs)
        return None

    def _compiled(
        self, fn: Callable[[Sequence[jax.Array]], list[jax.Array]], inputs: Sequence[jax.Array], shardings: _Shardings
    ) -> jax.stages.Compiled:
        def compile_it() -> jax.stages.Compiled:
            self.limits.require()
            with self.program.in_mesh():
                compiled = jax.jit(lambda *values: fn(values), out_shardings=list(shardings)).lower(*inputs).compile()
            if (memory := compiled_memory(compiled)) and memory.total > self.room_bytes:
                raise CannotLocalizeError(
                    "the values between the operations do not fit on the devices; try a smaller size"
                )
            return compiled

        return together(self.ranks, compile_it)

    def _run(self, call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        together(self.ranks, self.limits.require)  # no rank may start what another will not
        with self.program.in_mesh():
            return together(self.ranks, lambda: jax.block_until_ready(call(*inputs)))

    def _gathered(self, array: jax.Array) -> Held:
        return gathered(together(self.ranks, lambda: read_output("", array, self.program.device_numbers)), self.ranks)

    def _fault(
        self, cause: Cause, name: str, place: Origin, way: str | None, changes: list[edits.Replacement]
    ) -> Fault:
        return Fault(
            cause=cause,
            source=place.source,
            operation=name,
            backward=place.is_transposed,
            axes=[],
            position=None,
            origin=None,
            origin_backward=False,
            instead=way,
            edits=[FaultEdit(source=one.span.source, old=one.old, new=one.new, shared=False) for one in changes],
        )


def _is_on(source: str, _: str, place: Origin) -> bool:
    return place.source == source


def _starts_beyond(name: str, operands: list[Array]) -> int | None:
    if name != "dynamic_update_slice":
        return None
    array, update, *starts = operands
    return next((dim for dim, start in enumerate(starts) if start + update.shape[dim] > array.shape[dim]), None)


def _repeats(indices: Array) -> bool:
    rows = indices.reshape(-1, indices.shape[-1])
    return bool(len(np.unique(rows, axis=0)) < len(rows))
