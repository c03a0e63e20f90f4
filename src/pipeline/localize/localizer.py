"""From the comparison that decided a point to the evidence in its record. Every rank takes the same steps."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import TypeVar

import jax
import numpy as np
from jax.extend import core

from pipeline.localize import not_finite
from pipeline.localize.case import Case, CheckedOutput
from pipeline.localize.compiler import Compiled, OnlyRounding
from pipeline.localize.faults import FaultFinder, OwnStream
from pipeline.localize.forms import compared, is_inexact
from pipeline.localize.gathering import Held, assembled, decided, gathered, in_words, together
from pipeline.localize.limits import CannotLocalizeError, Limits
from pipeline.localize.simulator import MeshSimulator
from pipeline.localize.steps import Body, steps_of
from pipeline.localize.ties import Ties, near_ties
from pipeline.numerics import tolerance
from pipeline.numerics.comparison import Comparison
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.numerics.verdicts import Verdict
from pipeline.program.graph import flatten
from pipeline.program.meshes import abstract
from pipeline.program.program import Program
from pipeline.program.upcast import Upcast
from pipeline.results.codes import is_expected
from pipeline.results.location import Edges, Excuse, Location, NotFinite, located
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Array, Output, read_output
from pipeline.wording import counted, listed

T = TypeVar("T")

# Of the point's remaining time. Timing comes after this, and a compile that has begun cannot be stopped.
_TIME_SHARE = 0.5
_LONGEST_S = 120.0
_HOST_SHARE = 0.5


def localize(
    verdict: Verdict, comparison: Comparison, outputs: list[Output], expected: Sequence[str], remaining_s: float
) -> Verdict:
    """`outputs` are the point's own, as written. It may change the status, but never fails."""
    shards = (block.data for output in (*outputs, *comparison.outputs) for block in output.blocks)
    is_finite = all(
        comparison.problem.ranks.all_gather(all(np.isfinite(data).all() for data in shards if is_inexact(data)))
    )
    if is_finite and verdict.status != "wrong":
        return verdict
    localizer = _Localizer(comparison, min(_TIME_SHARE * remaining_s, _LONGEST_S))
    if verdict.status == "wrong":
        try:
            found = localizer.explanation()
        except Exception as error:  # the verdict stands, whatever happens to its explanation
            found = located(untold=in_words(error))
        verdict = _explained(verdict, found, localizer.edges)
    if not is_finite and (evidence := localizer.not_finite()):
        verdict = _with_not_finite(verdict, evidence, expected, has_finite=localizer.has_finite())
    return verdict


class _Localizer:
    def __init__(self, comparison: Comparison, seconds: float) -> None:
        self._comparison, self._problem, self._ranks = comparison, comparison.problem, comparison.problem.ranks
        self._is_user_file = comparison.problem.context.is_user_file
        room_bytes = int(_HOST_SHARE * comparison.problem.site.host_bytes)
        self._limits = Limits(seconds, room_bytes, tells_progress=self._ranks.leads)
        self.edges: Edges | None = None  # of the first wrong output

    def explanation(self) -> Location | OwnStream | Ties | OnlyRounding:
        comparison = self._comparison
        if not self._alone(lambda: [o.path for o in comparison.outputs] == [o.path for o in self._answer.outputs]):
            raise CannotLocalizeError("the two results have different leaves")
        inputs = self._inputs
        held = [gathered(output, self._ranks) for output in comparison.outputs]
        case = cache(lambda: self._case(inputs, held))
        self.edges = self._alone(lambda: _edges(case().results))
        if found := self._alone(lambda: self._in_the_text(case())):
            return found
        if comparison.rounds_coarsely:
            raise CannotLocalizeError(
                "it comes out right when it is run one operation at a time, which rounds otherwise"
            )
        if not comparison.executable.is_compiled:
            raise CannotLocalizeError("it comes out right when it is traced, so look at what it does on the host")

        def accepts(position: int, held: Held) -> bool:
            whole, result = assembled(held), case().results[position]
            return result.accepts(whole) and not replace(result, held=held).error > result.error / 4 > 0

        compiled = Compiled(
            program=self._program,
            jaxpr=together(self._ranks, lambda: self._jaxpr),
            inputs=self._placed,
            shardings=[output.sharding for output in comparison.outputs],
            ranks=self._ranks,
            limits=self._limits,
            room_bytes=self._problem.input_cache.room_bytes,
            is_user_file=self._is_user_file,
            accepts=accepts,
        )
        return compiled.locate()

    def has_finite(self) -> bool:
        """Whether any of the result can be compared."""
        shards = (block.data for output in self._comparison.outputs for block in output.blocks)
        return any(self._ranks.all_gather(any(np.isfinite(data).any() for data in shards)))

    def not_finite(self) -> NotFinite | None:
        """In the reference as it is written, or else in the upcast one."""
        try:
            found, in_float32 = self._alone(self._described)
        except CannotLocalizeError:
            return None
        if found is not None:
            with contextlib.suppress(CannotLocalizeError):
                inputs = self._inputs
                return self._alone(lambda: self._with_origin(found, inputs, in_float32=in_float32))
        return found

    def _described(self) -> tuple[NotFinite | None, bool]:
        for answer in dict.fromkeys((self._problem.reference.real, self._answer)):
            if found := not_finite.described([(output.path, output.blocks[0].data) for output in answer.outputs]):
                return found, bool(answer.truth.upcast)
        return None, False

    def _with_origin(self, found: NotFinite, inputs: list[Array], *, in_float32: bool) -> NotFinite:
        for body in filter(None, (trace() for trace in self._references(in_float32=in_float32))):
            found = not_finite.add_origin(
                found, MeshSimulator(body, inputs, 1, self._limits), self._problem.inputs.paths
            )
            if found["operation"] or found["input"]:
                break
        return found

    def _in_the_text(self, case: Case) -> Location | OwnStream | Ties | None:
        """None if the program, as it is written, is right."""
        if (short := case.shortened()) and (wrong := short.wrong) and not near_ties(short):
            found = FaultFinder(short, wrong, in_full=case).run()
            if not isinstance(found, OwnStream):
                return found
        if ties := near_ties(case):
            return ties
        wrong = [position for position in case.wrong_among(case.simulator().finish()) if case.results[position].error]
        return FaultFinder(case, wrong).run() if wrong else None

    def _case(self, inputs: list[Array], held: list[Held]) -> Case:
        comparison, answer, results = self._comparison, self._answer, []
        for output, expected, blocks in zip(comparison.outputs, answer.outputs, held, strict=True):
            whole, noise = expected.blocks[0].data, answer.noise(expected.path)
            scale = tolerance.extent(whole).length / max(1, whole.size) ** 0.5
            allowed = comparison.rule.allowance(whole, noise, noise.elements if noise else None, scale)
            is_misshapen = (tuple(output.shape), output.dtype) != (tuple(expected.shape), expected.dtype)
            results.append(CheckedOutput(output.path, blocks, is_misshapen, whole, np.asarray(allowed)))
        devices, basis = self._program.mesh.size, self._problem.reference.basis
        return Case(
            devices=devices,
            inputs=inputs,
            results=results,
            replicas_differ=comparison.judgement.replicas_differ,
            limits=self._limits,
            sharded=cache(lambda: steps_of(flatten(self._jaxpr, self._is_user_file), devices)),
            single=cache(
                lambda: self._flattened(comparison.candidate.on_one_device, in_float32=bool(comparison.upcast))
            ),
            references=self._references(in_float32=bool(comparison.upcast)),
            is_own_reference=basis.compared == "as_written" and basis.doubt is not None,
            variations=cache(lambda: [variation.on_host for variation in self._problem.variations]),
        )

    def _references(self, *, in_float32: bool) -> list[Callable[[], Body | None]]:
        def trace(executable: Executable) -> Callable[[], Body | None]:
            return cache(lambda: self._flattened(lambda: executable.program, in_float32=in_float32))

        return list(map(trace, self._problem.reference.executables))

    def _flattened(self, trace: Callable[[], Program | None] | None, *, in_float32: bool) -> Body | None:
        """Of a program for one device."""
        try:
            if trace is None or (program := trace()) is None:
                return None
            program = Upcast(self._comparison.low_precision_types).apply(program) if in_float32 else program
            return steps_of(flatten(program.jaxpr, self._is_user_file), 1)
        except Exception:  # it is written in NumPy, or for a number of devices
            return None

    @cached_property
    def _program(self) -> Executable:
        """What was compared, as one program from the inputs on."""
        compared = self._comparison.executable
        leaves = [replace(x, sharding=abstract(s)) for x, s in zip(compared.leaves, compared.shardings, strict=True)]
        return Executable(lambda: compared.sharded_program, leaves, compared.inputs, compared.mesh)

    @property
    def _jaxpr(self) -> core.ClosedJaxpr:
        return self._program.program.jaxpr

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
            held = gathered(read_output("", leaf, self._program.device_numbers), self._ranks)
            wholes += [assembled(held)] if held else []
        return wholes

    @property
    def _answer(self) -> ReferenceOutputs:
        assert self._comparison.answer is not None
        return self._comparison.answer

    def _alone(self, work: Callable[[], T]) -> T:
        with jax.set_mesh(None), jax.default_device(jax.local_devices()[0]):
            return decided(self._ranks, work)


def _edges(results: list[CheckedOutput]) -> Edges | None:
    wrong = (compared(one.held, one.expected, one.allowed) for one in results if not one.is_misshapen and one.error)
    return next((difference["edges"] for difference in wrong if difference), None)


def _explained(verdict: Verdict, found: Location | OwnStream | Ties | OnlyRounding, edges: Edges | None) -> Verdict:
    if isinstance(found, OnlyRounding):
        reason = (
            "It differs from one device, but is right as written, and on the devices no operation is off by more than "
            "rounding. So the program magnifies rounding, and right and wrong cannot be told apart."
        )
        return _excused(verdict, reason, Excuse(kind="rounding", source=None, elements=None))
    if isinstance(found, OwnStream):
        rest = "Given the same numbers, all else agrees." if found.rest_agrees else "Check it without that draw."
        reason = (
            f"The random numbers{_at(found.source)} depend on how the devices share the work, by design, so they "
            f"cannot be compared with one device's. {rest}"
        )
        return _excused(verdict, reason, Excuse(kind="own_stream", source=found.source, elements=None))
    if isinstance(found, Ties):
        reason = (
            f"It differs in {counted(found.flipped, 'element')}, but by no more than the near ties"
            f"{_at(found.source)} can make it, so right and wrong cannot be told apart."
        )
        excuse = Excuse(kind="near_tie", source=found.source, elements=found.flipped)
        return _excused(verdict, verdict.doubt if found.certain else reason, excuse)
    return replace(verdict, location=found | {"edges": edges})


def _excused(verdict: Verdict, doubt: str | None, excuse: Excuse) -> Verdict:
    check = verdict.check and verdict.check | {"max_abs_error": None, "tolerance": None, "replicas_differ": False}
    return replace(verdict, status="unchecked" if doubt else "ok", reason=doubt, check=check, excuse=excuse)


def _with_not_finite(verdict: Verdict, found: NotFinite, expected: Sequence[str], *, has_finite: bool) -> Verdict:
    is_meant = is_expected("not_finite", found["source"], list(expected)) and has_finite
    if verdict.status != "ok" or is_meant:
        return replace(verdict, not_finite=found)
    reason = (
        f"{found['count']:,} of the {counted(found['elements'], 'element')} of {listed(found['outputs'][:3])}"
        f"{' and more' * (len(found['outputs']) > 3)} are not finite, in the reference too, so agreement there "
        "shows nothing."
    )
    return replace(verdict, status="unchecked", reason=reason, not_finite=found)


def _at(source: str | None) -> str:
    return f" at {source}" if source else ""
