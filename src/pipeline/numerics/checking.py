"""A program's result against the reference: at the point's size, or the largest at which the reference fits."""

from dataclasses import replace

from pipeline.numerics import copies, fingerprints, low_precision, other_programs, verdicts
from pipeline.numerics.comparison import Comparison, run
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.tolerance import Rule
from pipeline.numerics.verdicts import Verdict
from pipeline.numerics.verify import judge, mismatch
from pipeline.program.dtypes import Precision, coarsest_first, epsilon
from pipeline.program.upcast import low_precision_types
from pipeline.runtime.outputs import Output
from pipeline.wording import listed

_OWN_TOLERANCE = "The workload's own tolerance decided."
_COARSE = 2.0**-7  # bfloat16's epsilon
_PROBE_GROWTH = 5  # a probe of the noise can need this many times the reference's memory


def check(candidate: Candidate, outputs: list[Output]) -> tuple[Verdict, Comparison | None]:
    """With the comparison that decided. It may empty `outputs`, to make room."""
    problem, ranks, size = candidate.problem, candidate.problem.ranks, candidate.problem.inputs.size
    differing = copies.drift(outputs, problem.computation.equal_parameters, ranks)
    decided = None if differing else compare(candidate, outputs)
    if decided and decided.problem.inputs is problem.inputs:
        prints = fingerprints.completed(fingerprints.of_comparison(decided), decided, candidate)
    else:
        prints = fingerprints.completed(fingerprints.unjudged(outputs, _types(problem), ranks), None, candidate)
    if decided is None or decided.judgement.status == "unchecked" or decided.suspicion:
        differing = differing or copies.differing(outputs, _types(problem), ranks)
    if differing:
        return verdicts.of_copies(differing, size, prints), None
    if decided is None and (obstacle := _obstacle(problem)):
        return Verdict("unchecked", f"It cannot be run on one device, to compare: {obstacle}", None, prints), None
    if decided is None:
        outputs.clear()
        decided = _at_a_smaller_size(candidate, 1)
    elif decided.judgement.status == "unchecked" and _lacked_memory(decided):
        growth = _PROBE_GROWTH * (2 if decided.upcast else 1)  # the probes are of the wider program
        decided = _at_a_smaller_size(candidate, max(growth, 2 / problem.reference_load())) or decided
    if decided is None:
        where = "at no size at which this strategy runs" if candidate.resized else "only at a smaller size"
        return Verdict("unchecked", f"The reference fits one device {where}.", None, prints), None
    problem.cache_outputs()
    return verdicts.of_comparison(decided, size, prints), decided


def compare(candidate: Candidate, outputs: list[Output]) -> Comparison | None:
    """At the candidate's size. None if there is no reference."""
    if confirmed := _confirmed_by_cached_outputs(candidate, outputs):
        return confirmed
    decided = _decide(candidate, outputs)
    if decided and decided.judgement.status == "ok" and decided.problem is candidate.problem:
        candidate.problem.remember_outputs()
    if decided and decided.judgement.status == "wrong":
        # At the size that decided, which an upcast comparison may have had to lower.
        own = outputs if decided.problem is candidate.problem else None
        return other_programs.accounted_for(decided, lambda other: _decide(other, own or _outputs_of(other)))
    return decided


def _lacked_memory(decided: Comparison) -> bool:
    return decided.problem.ranks.broadcast(bool(decided.answer and decided.answer.lacked_memory))


def _outputs_of(candidate: Candidate) -> list[Output]:
    if candidate.executable.compiled is None:
        compiles(candidate)
    return run(candidate.executable, candidate.problem)


def _types(problem: Problem) -> tuple[Precision, ...]:
    ranks = problem.ranks
    return ranks.broadcast(coarsest_first(problem.reference.low_precision_types) if ranks.leads else ())


def _obstacle(problem: Problem) -> str | None:
    return problem.ranks.broadcast(problem.reference.truth.obstacle if problem.ranks.leads else None)


def _confirmed_by_cached_outputs(candidate: Candidate, outputs: list[Output]) -> Comparison | None:
    problem = candidate.problem
    if not problem.has_cached_outputs() or mismatch(outputs, problem.cached_outputs, problem.ranks):
        return None
    given, varied = problem.computation.tolerance, problem.variation is not None
    rule, remark = (
        (Rule("fixed", given["rtol"], given["atol"], varied), _OWN_TOLERANCE) if given else (Rule(varied=varied), None)
    )
    judgement = judge(outputs, problem.cached_outputs, rule, problem.ranks)
    confirmed = Comparison(candidate, candidate.executable, outputs, None, rule, judgement, note=remark)
    return confirmed if judgement.status == "ok" else None


def _has_an_answer(problem: Problem) -> bool:
    if problem.reference_load() > 1:
        return False
    problem.input_cache.make_room(problem.reference_bytes())
    problem.release_freed()
    if not problem.ranks.broadcast(
        not problem.ranks.leads or problem.reference.compute(may_fail=bool(problem.variation))
    ):
        return False
    if problem.reference_load() > 1:
        problem.release_reference_inputs()
        return False
    return True


def _decide(candidate: Candidate, outputs: list[Output]) -> Comparison | None:
    problem = candidate.problem
    if _obstacle(problem) or not _has_an_answer(problem):
        return None
    try:
        answer, types = problem.reference.real if problem.ranks.leads else None, _types(problem)
        real = Comparison(candidate, candidate.executable, outputs, answer, low_precision_types=types)
        if given := problem.computation.tolerance:
            own = replace(real.by(Rule("fixed", given["rtol"], given["atol"])), note=_OWN_TOLERANCE)
            # It is meant for the given inputs, from which the result may well be smaller.
            is_gross = own.judgement.status == "wrong" and problem.variation is not None
            return real.by(Rule("coarse", _COARSE)) if is_gross else own
        return _with_coarser_types_named(low_precision.decide(real) if types else real.by(Rule()), candidate)
    finally:
        problem.release_reference_inputs()


def _with_coarser_types_named(decided: Comparison, candidate: Candidate) -> Comparison:
    jaxpr = candidate.executable.compiled_jaxpr
    if decided.judgement.status != "wrong" or not decided.judgement.leaves or jaxpr is None:
        return decided
    allowed = max(map(epsilon, decided.low_precision_types), default=0.0)
    coarser = sorted(str(dtype) for dtype in low_precision_types(jaxpr) if epsilon(dtype) > allowed)
    name = candidate.problem.computation.tolerance_name
    advice = f"; if that is meant, set {name}" if name else ""
    hint = f" It rounds to {listed(coarser)}, which the reference does not{advice}." if coarser else ""
    return decided.saying(reason=f"{decided.judgement.reason}{hint}")


def _at_a_smaller_size(candidate: Candidate, growth: float) -> Comparison | None:
    for smaller in candidate.smaller(growth):
        if compiles(smaller) and _has_an_answer(smaller.problem):
            smaller.problem.input_cache.keep_only()
            return compare(smaller, run(smaller.executable, smaller.problem))
    return None


def compiles(smaller: Candidate) -> bool:
    executable, problem = smaller.executable, smaller.problem
    try:
        executable.compile(None if executable.compiles_without_inputs else problem.input_cache.arguments(executable))
        compiled = True
    except Exception:  # a size of our choosing, which the strategy need not accept
        compiled = False
    return all(problem.ranks.all_gather(compiled))
