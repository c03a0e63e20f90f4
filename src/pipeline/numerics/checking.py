"""A program's result against the reference: at the point's size, or the largest at which the reference fits."""

from dataclasses import replace

from pipeline.frontends.workload.pmapped import build_program
from pipeline.numerics import fingerprints, low_precision, tolerance
from pipeline.numerics.comparison import Trial, run
from pipeline.numerics.problem import Problem
from pipeline.numerics.tolerance import Rule
from pipeline.numerics.verify import judge, mismatch
from pipeline.program.perturb import float_bits
from pipeline.program.upcast import Dtype, narrow_types
from pipeline.results.records import Check, Record
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output
from pipeline.wording import listed

_OWN_TOLERANCE = "The workload's own tolerance decided."


def check(program: Executable, outputs: list[Output], problem: Problem, record: Record) -> Trial | None:
    """Sets the record's status, reason, check and fingerprints, and returns the comparison that decided.

    It may empty `outputs`, to make room.
    """
    ranks = problem.ranks
    if trial := _confirmed_by_kept_answer(program, outputs, problem):
        record["fingerprints"] = fingerprints.completed(fingerprints.of_trial(trial), trial, program, problem)
        note(record, trial)
        return trial
    types = ranks.broadcast(_coarsest_first(problem.reference.narrow_types) if ranks.leads else ())
    trial = _decide(program, outputs, problem, types) if _has_an_answer(problem) else None
    if trial and trial.problem is problem:
        if trial.judgement.status == "ok":
            problem.keep_answer()
        record["fingerprints"] = fingerprints.completed(fingerprints.of_trial(trial), trial, program, problem)
    else:
        prints = fingerprints.unjudged(outputs, types, ranks)
        outputs.clear()
        record["fingerprints"] = fingerprints.completed(prints, None, program, problem)
        trial = trial or _decide_at_a_smaller_size(program, problem, types)
    if trial is None:
        record["status"] = "unchecked"
        record["reason"] = "The reference fits one device at no size at which this strategy runs."
    else:
        note(record, trial)
    return trial


def note(record: Record, trial: Trial) -> None:
    judgement, size = trial.judgement, trial.problem.size
    record["status"], record["reason"] = judgement.status, judgement.reason
    if judgement.reason and size != record["size"]:
        record["reason"] = f"At size {size}, the largest that could be checked: {judgement.reason}"
    floats = {output.dtype for output in trial.outputs if float_bits(output.dtype)}
    used = trial.narrow_types if trial.rounds_coarsely else _coarsest_first(floats)
    seen = [(leaf.allowed, leaf.extent.largest) for leaf in judgement.leaves.values()]
    parts = [allowed / largest for allowed, largest in seen if allowed is not None and largest]
    record["check"] = Check(
        size=size,
        max_abs_error=judgement.error,
        tolerance=judgement.tolerance,
        replicas_differ=judgement.replicas_differ,
        precision="float32" if trial.widening else str(used[0]) if used else None,
        widened_from=[str(dtype) for dtype in trial.narrow_types] if trial.widening else [],
        resolution=float(f"{max(parts):.2g}") if parts else None,
        note=trial.note,
        compared=None,
    )


def _confirmed_by_kept_answer(program: Executable, outputs: list[Output], problem: Problem) -> Trial | None:
    if not problem.has_kept_answer or mismatch(outputs, problem.kept_answer, problem.ranks):
        return None
    given = problem.workload.tolerance
    rule, remark = (Rule("fixed", **given), _OWN_TOLERANCE) if given else (Rule(), None)
    judgement = judge(outputs, problem.kept_answer, rule, problem.ranks)
    return Trial(program, outputs, problem, None, rule, judgement, note=remark) if judgement.status == "ok" else None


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


def _decide(program: Executable, outputs: list[Output], problem: Problem, types: tuple[Dtype, ...]) -> Trial:
    problem.input_cache.make_room(problem.reference_bytes())
    try:
        answer = problem.reference.real if problem.ranks.leads else None
        trial = Trial(program, outputs, problem, answer, narrow_types=types)
        if given := problem.workload.tolerance:
            return replace(trial.by(Rule("fixed", **given)), note=_OWN_TOLERANCE)
        return _with_coarser_types_named(low_precision.decide(trial) if types else trial.by(Rule()), program)
    finally:
        problem.release_reference_inputs()


def _with_coarser_types_named(trial: Trial, program: Executable) -> Trial:
    if trial.judgement.status != "wrong" or not trial.judgement.leaves or program.traced is None:
        return trial
    allowed = max(map(tolerance.epsilon, trial.narrow_types), default=0.0)
    coarser = sorted(str(dtype) for dtype in narrow_types(program.traced.jaxpr) if tolerance.epsilon(dtype) > allowed)
    hint = f" It rounds to {listed(coarser)}, which `fn` does not; if that is meant, set TOLERANCE." if coarser else ""
    return trial.saying(reason=f"{trial.judgement.reason}{hint}")


def _decide_at_a_smaller_size(program: Executable, problem: Problem, types: tuple[Dtype, ...]) -> Trial | None:
    for smaller in problem.smaller():
        if (reduced := _compiled_at(program, smaller)) is not None and _has_an_answer(smaller):
            problem.input_cache.keep_only()
            return _decide(reduced, run(reduced, smaller), smaller, types)
    return None


def _compiled_at(original: Executable, smaller: Problem) -> Executable | None:
    program = None
    try:
        strategy = original.strategy
        program = build_program(strategy, smaller.inputs_for(strategy), original.devices)
        abstract = program.compiles_without_inputs
        program.compile(program.abstract_arguments() if abstract else smaller.input_cache.arguments(program))
    except Exception:  # a size of our choosing, which the strategy need not accept
        program = None
    return program if all(smaller.ranks.all_gather(program is not None)) else None


def _coarsest_first(types: set[Dtype]) -> tuple[Dtype, ...]:
    return tuple(sorted(types, key=lambda dtype: (-tolerance.epsilon(dtype), str(dtype))))
