"""The verdict on a workload that computes in 16 bits or fewer. docs/checking.md gives the reasons.

As written, an element may differ by 4 times the noise, or by the root of epsilon times its size plus its leaf's root
mean square. Integers that the noise moves may differ, and at most as many others. `added_rounding` judges whole leaves.
"""

from collections.abc import Hashable
from dataclasses import replace
from itertools import chain, islice
from typing import Literal
from weakref import WeakKeyDictionary

from pipeline.failures import first_line
from pipeline.hlo.memory import compiled_memory
from pipeline.numerics import added_rounding, residual_rounding
from pipeline.numerics.check_options import CompilerOptions, options_for_a_copy_of
from pipeline.numerics.comparison import Comparison, run
from pipeline.numerics.one_device import is_out_of_memory
from pipeline.numerics.problem import Candidate
from pipeline.numerics.tolerance import Rule
from pipeline.numerics.verify import judge, mismatch
from pipeline.program.dtypes import epsilon
from pipeline.program.upcast import Upcast
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output
from pipeline.runtime.process_group import ProcessGroup
from pipeline.wording import listed

# An upcast reference needs up to twice the memory, and the real inputs stay beside it.
_GROWTH = 2.5
_MOST_SIZES = 3

_upcast_copies: WeakKeyDictionary[Executable, dict[Hashable, tuple[Executable, Upcast]]] = WeakKeyDictionary()


class _CannotUpcastError(Exception):
    """Raised on every rank alike. Its text completes "It was not upcast, since"."""


def decide(real: Comparison) -> Comparison:
    """`real` is not judged yet. Returns the trial that decides."""
    ranks = real.problem.ranks
    if unlike := mismatch(real.outputs, real.answer, ranks):
        return replace(real, judgement=unlike)
    try:
        if ranks.broadcast(real.answer is not None and real.answer.truth.executable.compiled is None):
            return _against_untraceable(real)
        wide = _in_float32(real)
    except _CannotUpcastError as error:
        return _not_upcast(real, str(error))
    variation = real.problem.variation
    if wide.judgement.status != "ok" or (variation and not variation.is_gentle):  # which may overflow its types
        return wide
    exact = wide.answer.outputs if wide.answer and wide.problem is real.problem else None
    if real.answer and exact:
        real.answer.learn_from(exact, real.answer.truth, 16)
    coarse = real.by(_rule(real, "coarse"))
    if coarse.judgement.status == "ok":
        if not (excess := ranks.broadcast(added_rounding.excess(coarse, exact) if ranks.leads else None)):
            leaves = [
                leaf for leaf in coarse.judgement.leaves.values() if leaf.allowed is not None and leaf.extent.largest
            ]
            return replace(wide, as_written_error=max((x.gap.largest / x.extent.largest for x in leaves), default=0.0))
        coarse = coarse.saying(status="wrong", reason=excess, tolerance=None)
    cause = f"In float32 it agrees, so the fault is in how it uses {_names(real)}, such as an overflow or a lost term."
    return coarse.saying(reason=f"{coarse.judgement.reason} {cause}")


def _in_float32(real: Comparison) -> Comparison:
    """At the point's size, or else at one of the largest at which there is room."""
    options = real.problem.ranks.broadcast(options_for_a_copy_of(real.executable))
    load = real.problem.reference_load()
    growth = _GROWTH if load * _GROWTH > 1 else 2 / max(load, 1e-9)  # where the estimate fits and was wrong, halve
    candidates = chain([real.candidate] if load * _GROWTH <= 1 else [], real.candidate.smaller(growth))
    for candidate in islice(candidates, _MOST_SIZES):
        if wide := _upcast_at(real, candidate, options):
            return _judged(wide)
    raise _CannotUpcastError("in float32 it fits at no size at which it runs")


def _upcast_at(real: Comparison, candidate: Candidate, options: CompilerOptions) -> Comparison | None:
    problem = candidate.problem
    ranks, upcast, failure = problem.ranks, Upcast(real.low_precision_types), None
    problem.input_cache.make_room(problem.reference_bytes(_GROWTH))
    try:
        executable, upcast = _compiled(candidate, upcast, options)
        answer = problem.reference.in_float32 if ranks.leads else None
        memory = compiled_memory(executable.compiled) if executable.compiled else None
        need = memory.total if memory else 0
        fits = need <= problem.input_cache.room_bytes and (answer is None or bool(answer.outputs))
    except Exception as error:
        fits = False
        if problem is real.problem and not is_out_of_memory(error):  # it need not take a size of our choosing
            failure = first_line(error).rstrip(".")
    outcomes = ranks.all_gather((fits, failure))
    if failure := next((failure for _, failure in outcomes if failure), None):
        raise _CannotUpcastError(f"it cannot be traced ({failure})")
    if not all(fits for fits, _ in outcomes):
        problem.release_reference_inputs()
        return None
    problem.input_cache.make_room(need)
    return Comparison(
        candidate,
        executable,
        run(executable, problem),
        answer,
        low_precision_types=real.low_precision_types,
        upcast=upcast,
    )


def _judged(wide: Comparison) -> Comparison:
    def rerun(upcast: Upcast) -> list[Output]:
        return run(_compiled(wide.candidate, upcast, wide.executable.options)[0], wide.problem)

    try:
        wide = wide.by(Rule())
        if wide.judgement.status == "wrong":
            wide = residual_rounding.excused(wide, rerun)
    finally:
        wide.problem.release_reference_inputs()
    reason = wide.judgement.reason
    return wide.saying(reason=reason and f"With float32 for {_names(wide)}: {reason}")


def _compiled(candidate: Candidate, upcast: Upcast, options: CompilerOptions) -> tuple[Executable, Upcast]:
    """As one program, with a variant's `place` and its steps on the host. The pass has seen its constants."""
    real = candidate.executable
    made = _upcast_copies.setdefault(real, {})
    if upcast.key not in made:
        executable = Executable.of(upcast.apply(real.sharded_program), real.inputs, real.mesh)
        executable.options = options
        executable.compile()
        made[upcast.key] = executable, upcast
    return made[upcast.key]


def _not_upcast(real: Comparison, why: str) -> Comparison:
    """Between what is surely rounding and what is surely not, the point is unchecked."""
    real = replace(real, note=f"It was not upcast, since {why}.")
    loose = real.by(_rule(real, "loose"))
    if loose.judgement.status != "ok":
        return loose
    close = real.by(_rule(real, "close"))
    if close.judgement.status == "ok":
        return loose
    doubt = f"In {_names(real)} that may be rounding or an error. {real.note}"
    return close.saying(status="unchecked", reason=f"{close.judgement.reason} {doubt}", replicas_differ=False)


def _against_untraceable(real: Comparison) -> Comparison:
    """The reference vouches for `fn` as far as its own precision goes, and `fn` can be upcast."""
    ranks = real.problem.ranks
    as_written = _not_upcast(real, f"`{'reference' if real.problem.computation.reference else 'fn'}` cannot be traced")
    if as_written.judgement.status == "wrong" or not ranks.broadcast(
        ranks.leads and bool(real.problem.reference.upcastable)
    ):
        return as_written
    try:
        wide = _in_float32(real)
    except _CannotUpcastError:
        return as_written
    if wide.judgement.status == "wrong" and ranks.broadcast(ranks.leads and _fn_is_right(real)):
        return wide
    if as_written.judgement.status == "ok" or wide.problem is not real.problem:
        return as_written
    # The upcast result has no rounding of its own to excuse it.
    judgement = judge(wide.outputs, real.answer, _rule(real, "close"), ranks)
    return replace(as_written, judgement=judgement)


def _fn_is_right(real: Comparison) -> bool:
    answer, unsharded = real.answer, real.problem.reference.unsharded
    assert answer is not None
    alone = replace(real, outputs=unsharded(answer.arguments(unsharded)))
    verdict = mismatch(alone.outputs, answer, ProcessGroup()) or judge(
        alone.outputs, answer, _rule(real, "close"), ProcessGroup()
    )
    return verdict.status == "ok"


def _rule(comparison: Comparison, kind: Literal["coarse", "loose", "close"]) -> Rule:
    return Rule(kind, epsilon(comparison.low_precision_types[0]))


def _names(comparison: Comparison) -> str:
    return listed([str(dtype) for dtype in comparison.low_precision_types])
