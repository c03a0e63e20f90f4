"""From the comparison that decided a point to the evidence in its record. Every rank takes the same steps."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from pipeline.frontends.statics import has_hidden, taking_hidden
from pipeline.frontends.workload.contract import Strategy
from pipeline.localize import not_finite, tracing
from pipeline.localize.case import Case, Result
from pipeline.localize.compiler import Compiled
from pipeline.localize.faults import OwnStream, Search
from pipeline.localize.forms import is_inexact
from pipeline.localize.gathering import Held, assembled, decided, gathered, together
from pipeline.localize.limits import Limits, UntoldError
from pipeline.localize.rehearsal import Rehearsal
from pipeline.localize.steps import Body, flattened
from pipeline.localize.ties import Ties, near_ties
from pipeline.numerics import tolerance
from pipeline.numerics.comparison import Trial
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.results.codes import is_expected
from pipeline.results.location import Excuse, Location, NotFinite
from pipeline.results.records import Record
from pipeline.runtime.executable import Executable
from pipeline.runtime.inputs import Inputs
from pipeline.runtime.outputs import Array, Output, read_outputs
from pipeline.wording import counted, listed

T = TypeVar("T")

# Of the point's remaining time. Timing comes after this, and a compile that has begun cannot be stopped.
_TIME_SHARE = 0.5
_LONGEST_S = 300.0
_HOST_SHARE = 0.5


def look_again(record: Record, program: Executable, outputs: list[Output], trial: Trial, remaining_s: float) -> None:
    """`program` and `outputs` are the point's own, as written. It may change the status, but never fails."""
    ranks, blocks = (
        trial.problem.ranks,
        (block.data for output in (*outputs, *trial.outputs) for block in output.blocks),
    )
    is_finite = all(ranks.all_gather(all(np.isfinite(data).all() for data in blocks if is_inexact(data))))
    if is_finite and record["status"] != "wrong":
        return
    inquiry = _Inquiry(program, trial, min(_TIME_SHARE * remaining_s, _LONGEST_S))
    if record["status"] == "wrong":
        try:
            found = inquiry.explanation()
        except UntoldError as error:
            found = Location(parting=None, faults=[], mended=False, untold=str(error))
        _note(record, found)
    if not is_finite and (evidence := inquiry.not_finite()):
        _note_not_finite(record, evidence)


class _Inquiry:
    def __init__(self, program: Executable, trial: Trial, seconds: float) -> None:
        self._original, self._trial, self._problem, self._ranks = program, trial, trial.problem, trial.problem.ranks
        self._limits = Limits(seconds, int(_HOST_SHARE * trial.problem.site.host_bytes))

    def explanation(self) -> Location | OwnStream | Ties:
        trial = self._trial
        if not self._alone(lambda: [o.path for o in trial.outputs] == [o.path for o in self._answer.outputs]):
            raise UntoldError("the two results have different leaves")
        inputs = self._inputs
        held = [gathered(output, self._ranks) for output in trial.outputs]
        case = cache(lambda: self._case(inputs, held))
        if found := self._alone(lambda: self._in_the_text(case())):
            return found
        if trial.rounds_coarsely:
            raise UntoldError("it comes out right when it is run one operation at a time, which rounds otherwise")
        if not self._original.strategy.jit and not trial.widening:
            raise UntoldError("it comes out right when it is traced, so look at what it does on the host")

        def accepts(position: int, held: Held) -> bool:
            whole, result = assembled(held), case().results[position]
            return result.accepts(whole) and not replace(result, held=held).error > result.error / 4 > 0

        compiled = Compiled(
            program=self._program,
            jaxpr=together(self._ranks, lambda: self._jaxpr),
            inputs=self._placed,
            shardings=[output.sharding for output in trial.outputs],
            ranks=self._ranks,
            limits=self._limits,
            room_bytes=self._problem.input_cache.room_bytes,
            is_user_file=self._problem.workload.is_user_file,
            accepts=accepts,
        )
        return compiled.locate()

    def not_finite(self) -> NotFinite | None:
        """In the reference as it is written, or else in the widened one."""
        try:
            found, widened = self._alone(self._described)
        except UntoldError:
            return None
        if found is not None:
            with contextlib.suppress(UntoldError):
                inputs = self._inputs
                return self._alone(lambda: self._with_origin(found, inputs, widened=widened))
        return found

    def _described(self) -> tuple[NotFinite | None, bool]:
        for answer in dict.fromkeys((self._problem.reference.real, self._answer)):
            if found := not_finite.described([(output.path, output.blocks[0].data) for output in answer.outputs]):
                return found, bool(answer.truth.widening)
        return None, False

    def _with_origin(self, found: NotFinite, inputs: list[Array], *, widened: bool) -> NotFinite:
        for body in filter(None, (trace() for trace in self._references(widened=widened))):
            found = not_finite.add_origin(found, Rehearsal(body, inputs, 1, self._limits), self._problem.inputs.paths)
            if found["operation"] or found["input"]:
                break
        return found

    def _in_the_text(self, case: Case) -> Location | OwnStream | Ties | None:
        """None if the program, as it is written, is right."""
        reference = next(filter(None, (trace() for trace in case.references)), None)
        if reference and (ties := near_ties(case, reference)):
            return ties
        outputs = case.rehearsal().finish()
        wrong = [position for position in case.wrong_among(outputs) if case.results[position].error]
        del outputs
        return Search(case, wrong).run() if wrong else None

    def _case(self, inputs: list[Array], held: list[Held]) -> Case:
        trial, answer, results = self._trial, self._answer, []
        for output, expected, blocks in zip(trial.outputs, answer.outputs, held, strict=True):
            whole, noise = expected.blocks[0].data, answer.noise(expected.path)
            scale = tolerance.extent(whole).length / max(1, whole.size) ** 0.5
            allowed = trial.rule.allowance(whole, noise, noise.elements if noise else None, scale)
            is_misshapen = (tuple(output.shape), output.dtype) != (tuple(expected.shape), expected.dtype)
            results.append(Result(output.path, blocks, is_misshapen, whole, np.asarray(allowed)))
        devices = self._program.mesh.size
        return Case(
            devices=devices,
            inputs=inputs,
            results=results,
            replicas_differ=trial.judgement.replicas_differ,
            limits=self._limits,
            sharded=cache(lambda: flattened(self._jaxpr, devices, self._problem.workload.is_user_file)),
            single=cache(self._single),
            references=self._references(widened=bool(trial.widening)),
        )

    def _single(self) -> Body | None:
        strategy, inputs = self._original.strategy, self._program.inputs
        if strategy.knows_mesh:  # `build` made it for its mesh, and has made another for one device
            inputs, built = self._problem.inputs, self._problem.workload.strategies.get(strategy.name, strategy)
            fn = taking_hidden(built.fn) if has_hidden(inputs.tree(inputs.leaves)) else built.fn
            strategy = replace(built, fn=fn)
        return self._on_one_device(strategy, inputs, widened=bool(self._trial.widening))

    def _references(self, *, widened: bool) -> list[Callable[[], Body | None]]:
        workload = self._problem.workload

        def trace(fn: Callable[..., Any]) -> Callable[[], Body | None]:
            strategy = replace(workload.single, fn=fn)
            return cache(lambda: self._on_one_device(strategy, self._problem.inputs, widened=widened))

        return [trace(fn) for fn in (workload.reference, workload.single.fn) if fn]

    def _on_one_device(self, strategy: Strategy, inputs: Inputs, *, widened: bool) -> Body | None:
        try:
            program = Executable(replace(strategy, mesh=dict.fromkeys(strategy.mesh, 1)), inputs, [self._device])
            jaxpr = tracing.traced(program, self._trial.narrow_types if widened else ())
            return flattened(jaxpr, 1, self._problem.workload.is_user_file)
        except Exception:  # it is written in NumPy, or for a number of devices
            return None

    @cached_property
    def _program(self) -> Executable:
        """The strategy as it is written, at the size at which it was checked."""
        return Executable(self._original.strategy, self._trial.program.inputs, self._original.devices)

    @cached_property
    def _jaxpr(self) -> core.ClosedJaxpr:
        return tracing.traced(self._program, self._trial.narrow_types if self._trial.widening else ())

    @cached_property
    def _placed(self) -> list[jax.Array]:
        return together(self._ranks, lambda: self._problem.input_cache.placed(self._program))

    @cached_property
    def _inputs(self) -> list[Array]:
        """Whole, on rank 0."""
        together(self._ranks, lambda: self._limits.require(2 * self._program.inputs.total_bytes))
        self._limits.held_bytes += self._program.inputs.total_bytes
        leaves, wholes = self._placed, []
        for leaf in leaves:
            held = gathered(read_outputs(leaf, self._program.device_numbers)[0], self._ranks)
            wholes += [assembled(held)] if held else []
        return wholes

    @property
    def _answer(self) -> ReferenceOutputs:
        assert self._trial.answer is not None
        return self._trial.answer

    @property
    def _device(self) -> jax.Device:
        return self._problem.site.devices[0]

    def _alone(self, work: Callable[[], T]) -> T:
        with jax.set_mesh(None), jax.default_device(jax.local_devices()[0]):
            return decided(self._ranks, work)


def _note(record: Record, found: Location | OwnStream | Ties) -> None:
    if isinstance(found, OwnStream):
        rest = "Given the same numbers, all else agrees." if found.rest_agrees else "Check it without that draw."
        record["status"] = "unchecked"
        record["reason"] = (
            f"The random numbers{_at(found.source)} depend on how the devices share the work, by design, so they "
            f"cannot be compared with one device's. {rest}"
        )
        _excuse(record, Excuse(kind="own_stream", source=found.source, elements=None))
    elif isinstance(found, Ties):
        record["status"], record["reason"] = "ok", None
        if not found.certain:
            record["status"] = "unchecked"
            record["reason"] = (
                f"It differs in {counted(found.flipped, 'element')}, but by no more than the near ties"
                f"{_at(found.source)} can make it, so right and wrong cannot be told apart."
            )
        _excuse(record, Excuse(kind="near_tie", source=found.source, elements=found.flipped))
    else:
        record["location"] = found


def _excuse(record: Record, excuse: Excuse) -> None:
    record["excuse"] = excuse
    if check := record["check"]:
        check["max_abs_error"], check["tolerance"], check["replicas_differ"] = None, None, False


def _note_not_finite(record: Record, found: NotFinite) -> None:
    record["not_finite"] = found
    is_meant = is_expected("not_finite", found["source"], record["expected"]) and found["count"] < found["elements"]
    if record["status"] == "ok" and not is_meant:
        record["status"] = "unchecked"
        record["reason"] = (
            f"{found['count']:,} of the {counted(found['elements'], 'element')} of {listed(found['outputs'][:3])}"
            f"{' and more' * (len(found['outputs']) > 3)} are not finite, in the reference too, so agreement there "
            "shows nothing."
        )


def _at(source: str | None) -> str:
    return f" at {source}" if source else ""
