"""A program's result against the reference: at the point's size, or the largest at which the reference fits."""

from dataclasses import dataclass, replace
from typing import Literal

from pipeline.numerics import copies, fingerprints, low_precision
from pipeline.numerics.comparison import Comparison, run
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Basis
from pipeline.numerics.tolerance import Rule
from pipeline.numerics.verify import judge, mismatch
from pipeline.program.dtypes import DType, epsilon, float_bits
from pipeline.program.upcast import low_precision_types
from pipeline.results.location import Excuse, Location, NotFinite
from pipeline.results.records import Check, Fingerprints, Record
from pipeline.runtime.outputs import Output
from pipeline.wording import listed

_OWN_TOLERANCE = "The workload's own tolerance decided."


@dataclass(frozen=True)
class Verdict:
    status: Literal["ok", "wrong", "unchecked"]
    reason: str | None
    check: Check | None = None
    fingerprints: Fingerprints | None = None
    doubt: str | None = None  # why agreement with this reference would not be enough
    location: Location | None = None
    excuse: Excuse | None = None
    not_finite: NotFinite | None = None

    def added_to(self, record: Record) -> Record:
        return record | {
            "status": self.status,
            "reason": self.reason,
            "check": self.check,
            "fingerprints": self.fingerprints,
            "location": self.location,
            "excuse": self.excuse,
            "not_finite": self.not_finite,
        }


def check(candidate: Candidate, outputs: list[Output]) -> tuple[Verdict, Comparison | None]:
    """With the comparison that decided. It may empty `outputs`, to make room."""
    problem, ranks = candidate.problem, candidate.problem.ranks
    if drifted := copies.drift(outputs, problem.computation.equal_parameters, ranks):
        summary = Check(
            size=problem.inputs.size,
            max_abs_error=drifted.error,
            tolerance=drifted.tolerance,
            replicas_differ=True,
            precision=None,
            widened_from=[],
            resolution=None,
            note=None,
            compared=["copies"],
        )
        prints = fingerprints.completed(fingerprints.unjudged(outputs, (), ranks), None, candidate)
        return Verdict("wrong", drifted.reason, summary, prints), None
    if decided := _confirmed_by_cached_outputs(candidate, outputs):
        prints = fingerprints.completed(fingerprints.of_comparison(decided), decided, candidate)
        return _verdict(decided, candidate, prints), decided
    types = ranks.broadcast(_coarsest_first(problem.reference.low_precision_types) if ranks.leads else ())
    obstacle = ranks.broadcast(problem.reference.truth.obstacle if ranks.leads else None)
    decided = _decide(candidate, outputs, types) if not obstacle and _has_an_answer(problem) else None
    if decided and decided.problem is problem:
        if decided.judgement.status == "ok":
            problem.cache_outputs()
        prints = fingerprints.completed(fingerprints.of_comparison(decided), decided, candidate)
    else:
        unjudged = fingerprints.unjudged(outputs, types, ranks)
        outputs.clear()
        prints = fingerprints.completed(unjudged, None, candidate)
        if obstacle:
            return Verdict("unchecked", f"It cannot be run on one device, to compare: {obstacle}", None, prints), None
        decided = decided or _decide_at_a_smaller_size(candidate, types)
    if decided is None:
        where = "at no size at which this strategy runs" if candidate.resized else "only at a smaller size"
        return Verdict("unchecked", f"The reference fits one device {where}.", None, prints), None
    return _verdict(decided, candidate, prints), decided


def _verdict(decided: Comparison, candidate: Candidate, prints: Fingerprints) -> Verdict:
    judgement, problem, size = decided.judgement, decided.problem, decided.problem.inputs.size
    status, reason = judgement.status, judgement.reason
    if status == "unchecked" and problem.computation.tolerance_name:
        reason = f"{reason} Set {problem.computation.tolerance_name} to decide."
    if reason and size != candidate.problem.inputs.size:
        reason = f"At size {size}, the largest that could be checked: {reason}"
    basis = problem.ranks.broadcast(problem.reference.basis if problem.ranks.leads else Basis("another_mesh"))
    if status == "ok" and basis.doubt:
        status, reason = "unchecked", basis.doubt
    elif status == "wrong" and not judgement.replicas_differ and (suspicion := _suspicion(problem)):
        unsure = f"It differs from its run for one device, but that may be another program: {suspicion}."
        status, reason = "unchecked", f"Its copies agree. {unsure} {reason}"
    floats = {output.dtype for output in decided.outputs if float_bits(output.dtype)}
    used = decided.low_precision_types if decided.rounds_coarsely else _coarsest_first(floats)
    seen = [(leaf.allowed, leaf.extent.largest) for leaf in judgement.leaves.values()]
    parts = [allowed / largest for allowed, largest in seen if allowed is not None and largest]
    summary = Check(
        size=size,
        max_abs_error=judgement.error,
        tolerance=judgement.tolerance,
        replicas_differ=judgement.replicas_differ,
        precision="float32" if decided.upcast else str(used[0]) if used else None,
        widened_from=[str(dtype) for dtype in decided.low_precision_types] if decided.upcast else [],
        resolution=float(f"{max(parts):.2g}") if parts else None,
        note=" ".join(filter(None, (decided.note, basis.note))) or None,
        compared=["copies", basis.compared],
    )
    return Verdict(status, reason, summary, prints, basis.doubt)


def _suspicion(problem: Problem) -> str | None:
    return problem.ranks.broadcast(problem.reference.suspicion() if problem.ranks.leads else None)


def _confirmed_by_cached_outputs(candidate: Candidate, outputs: list[Output]) -> Comparison | None:
    problem = candidate.problem
    if not problem.has_cached_outputs or mismatch(outputs, problem.cached_outputs, problem.ranks):
        return None
    given = problem.computation.tolerance
    rule, remark = (Rule("fixed", **given), _OWN_TOLERANCE) if given else (Rule(), None)
    judgement = judge(outputs, problem.cached_outputs, rule, problem.ranks)
    confirmed = Comparison(candidate, candidate.executable, outputs, None, rule, judgement, note=remark)
    return confirmed if judgement.status == "ok" else None


def _has_an_answer(problem: Problem) -> bool:
    if problem.reference_load() > 1:
        return False
    problem.input_cache.make_room(problem.reference_bytes())
    if problem.ranks.leads:
        problem.reference.compute()
    if problem.reference_load() > 1:
        problem.release_reference_inputs()
        return False
    return True


def _decide(candidate: Candidate, outputs: list[Output], types: tuple[DType, ...]) -> Comparison:
    problem = candidate.problem
    problem.input_cache.make_room(problem.reference_bytes())
    try:
        answer = problem.reference.real if problem.ranks.leads else None
        real = Comparison(candidate, candidate.executable, outputs, answer, low_precision_types=types)
        if given := problem.computation.tolerance:
            return replace(real.by(Rule("fixed", **given)), note=_OWN_TOLERANCE)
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


def _decide_at_a_smaller_size(candidate: Candidate, types: tuple[DType, ...]) -> Comparison | None:
    for smaller in candidate.smaller():
        if _compiles(smaller) and _has_an_answer(smaller.problem):
            smaller.problem.input_cache.keep_only()
            return _decide(smaller, run(smaller.executable, smaller.problem), types)
    return None


def _compiles(smaller: Candidate) -> bool:
    executable, problem = smaller.executable, smaller.problem
    try:
        executable.compile(None if executable.compiles_without_inputs else problem.input_cache.arguments(executable))
        compiled = True
    except Exception:  # a size of our choosing, which the strategy need not accept
        compiled = False
    return all(problem.ranks.all_gather(compiled))


def _coarsest_first(types: set[DType]) -> tuple[DType, ...]:
    return tuple(sorted(types, key=lambda dtype: (-epsilon(dtype), str(dtype))))
