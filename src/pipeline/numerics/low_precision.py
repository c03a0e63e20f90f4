"""The verdict on a workload that computes in 16 bits or fewer. docs/checking.md gives the reasons."""

from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pipeline.failures import first_line
from pipeline.frontends.workload.contract import Strategy
from pipeline.frontends.workload.pmapped import build_program
from pipeline.hlo.memory import compiled_memory
from pipeline.numerics import residual_rounding, tolerance
from pipeline.numerics.check_options import Options, options_for_a_copy_of
from pipeline.numerics.comparison import Trial, run
from pipeline.numerics.one_device import is_out_of_memory
from pipeline.numerics.problem import Problem
from pipeline.numerics.tolerance import Rule
from pipeline.numerics.verify import judge, mismatch
from pipeline.program.upcast import Widening
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output
from pipeline.runtime.process_group import ProcessGroup
from pipeline.wording import listed

# A widened reference needs up to twice the memory, and the real inputs stay beside it.
_GROWTH = 2.5
_MOST_SIZES = 3


class _CannotWidenError(Exception):
    """Raised on every rank alike. Its text completes "It was not widened, since"."""


def decide(real: Trial) -> Trial:
    """`real` is not judged yet. Returns the trial that decides."""
    ranks = real.problem.ranks
    if unlike := mismatch(real.outputs, real.answer, ranks):
        return replace(real, judgement=unlike)
    try:
        if ranks.broadcast(real.answer is not None and real.answer.truth.program.compiled is None):
            return _against_untraceable(real)
        wide = _widened(real)
    except _CannotWidenError as error:
        return _unwidened(real, str(error))
    if wide.judgement.status != "ok":
        return wide
    if real.answer and wide.answer and wide.problem is real.problem:
        real.answer.learn_from(wide.answer.outputs, real.answer.truth, 16)
    coarse = real.by(_rule(real, "coarse"))
    if coarse.judgement.status == "ok":
        return wide
    cause = f"In float32 it agrees, so the fault is in how it uses {_names(real)}, such as an overflow or a lost term."
    return coarse.saying(reason=f"{coarse.judgement.reason} {cause}")


def _widened(real: Trial) -> Trial:
    """At the point's size, or else at one of the largest at which there is room."""
    options = real.problem.ranks.broadcast(options_for_a_copy_of(real.program))
    load = real.problem.reference_load()
    growth = _GROWTH if load * _GROWTH > 1 else 2 / max(load, 1e-9)  # where the estimate fits and was wrong, halve
    problems = chain([real.problem] if load * _GROWTH <= 1 else [], real.problem.smaller(growth))
    for problem in islice(problems, _MOST_SIZES):
        if wide := _widened_at(real, problem, options):
            return _judged(wide, real.program)
    raise _CannotWidenError("in float32 it fits at no size at which it runs")


def _widened_at(real: Trial, problem: Problem, options: Options) -> Trial | None:
    ranks, widening, failure = problem.ranks, Widening(real.narrow_types), None
    problem.input_cache.make_room(problem.reference_bytes(_GROWTH))
    try:
        program = _compiled(real.program, problem, widening, options)
        answer = problem.reference.widened if ranks.leads else None
        memory = compiled_memory(program.compiled) if program.compiled else None
        need = memory.total if memory else 0
        fits = need <= problem.input_cache.room_bytes and (answer is None or bool(answer.outputs))
    except Exception as error:
        fits = False
        if problem is real.problem and not is_out_of_memory(error):  # it need not take a size of our choosing
            failure = first_line(error).rstrip(".")
    outcomes = ranks.all_gather((fits, failure))
    if failure := next((failure for _, failure in outcomes if failure), None):
        raise _CannotWidenError(f"it cannot be traced ({failure})")
    if not all(fits for fits, _ in outcomes):
        problem.release_reference_inputs()
        return None
    problem.input_cache.make_room(need)
    return Trial(program, run(program, problem), problem, answer, narrow_types=real.narrow_types, widening=widening)


def _judged(wide: Trial, original: Executable) -> Trial:
    def rerun(widening: Widening) -> list[Output]:
        return run(_compiled(original, wide.problem, widening, wide.program.options), wide.problem)

    try:
        wide = wide.by(Rule())
        if wide.judgement.status == "wrong":
            wide = residual_rounding.excused(wide, rerun)
    finally:
        wide.problem.release_reference_inputs()
    reason = wide.judgement.reason
    return wide.saying(reason=reason and f"With float32 for {_names(wide)}: {reason}")


def _compiled(original: Executable, problem: Problem, widening: Widening, options: Options) -> Executable:
    """The strategy as one widened function, with its `place` and its steps on the host."""
    real: Strategy = original.strategy

    def whole(*inputs: Any) -> Any:
        placed = real.place(inputs, original.mesh) if real.place else inputs
        return real.fn(*(placed if type(placed) in (tuple, list) else (placed,)))

    out_specs = real.out_specs if real.jit else None
    strategy = replace(real, fn=widening.function(whole), place=None, jit=True, donate=(), out_specs=out_specs)
    program = build_program(strategy, problem.inputs_for(real), original.devices)
    program.options = options
    program.compile(
        program.abstract_arguments() if program.compiles_without_inputs else problem.input_cache.arguments(program)
    )
    return program


def _unwidened(real: Trial, why: str) -> Trial:
    """Between what is surely rounding and what is surely not, the point is unchecked."""
    real = replace(real, note=f"It was not widened, since {why}.")
    loose = real.by(_rule(real, "loose"))
    if loose.judgement.status != "ok":
        return loose
    close = real.by(_rule(real, "close"))
    if close.judgement.status == "ok":
        return loose
    doubt = f"In {_names(real)} that may be rounding or an error. {real.note} Set TOLERANCE to decide."
    return close.saying(status="unchecked", reason=f"{close.judgement.reason} {doubt}", replicas_differ=False)


def _against_untraceable(real: Trial) -> Trial:
    """The reference vouches for `fn` as far as its own precision goes, and `fn` can be widened."""
    ranks = real.problem.ranks
    narrow = _unwidened(real, f"`{'reference' if real.problem.workload.reference else 'fn'}` cannot be traced")
    if narrow.judgement.status == "wrong" or not ranks.broadcast(
        ranks.leads and bool(real.problem.reference.widenable)
    ):
        return narrow
    try:
        wide = _widened(real)
    except _CannotWidenError:
        return narrow
    if wide.judgement.status == "wrong" and ranks.broadcast(ranks.leads and _fn_is_right(real)):
        return wide
    if narrow.judgement.status == "ok" or wide.problem is not real.problem:
        return narrow
    # The widened result has no rounding of its own to excuse it.
    judgement = judge(wide.outputs, real.answer, _rule(real, "close"), ranks)
    return replace(narrow, judgement=judgement)


def _fn_is_right(real: Trial) -> bool:
    answer, unsharded = real.answer, real.problem.reference.unsharded
    assert answer is not None
    alone = replace(real, outputs=unsharded(answer.arguments(unsharded)))
    verdict = mismatch(alone.outputs, answer, ProcessGroup()) or judge(
        alone.outputs, answer, _rule(real, "close"), ProcessGroup()
    )
    return verdict.status == "ok"


def _rule(trial: Trial, kind: Any) -> Rule:
    return Rule(kind, tolerance.epsilon(trial.narrow_types[0]))


def _names(trial: Trial) -> str:
    return listed([str(dtype) for dtype in trial.narrow_types])
