"""A function's run for one device is evidence only if it is the same program, and not one for a fixed mesh."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

from pipeline.numerics.baselines import on_another_mesh
from pipeline.numerics.comparison import Comparison
from pipeline.numerics.problem import Candidate
from pipeline.program.device_counts import DeviceCounts, told_of_one_device
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices

_MOST_TRIALS = 4  # each is a compile
_NEARLY = 0.1  # of the error; a trial that leaves more is not worth all the probes of the noise
_ADVICE = "jax.lax.axis_size gives a length that follows the mesh"

Compare = Callable[[Candidate], Comparison | None]


def accounted_for(wrong: Comparison, compare: Compare) -> Comparison:
    """A comparison that agrees with the mesh's constants read for one device; else `wrong`, perhaps doubted."""
    candidate, problem, ranks = wrong.candidate, wrong.problem, wrong.problem.ranks
    if wrong.judgement.replicas_differ or not candidate.is_compared_with_itself:
        return wrong
    counts = _device_counts(wrong) if ranks.leads else None
    trials = islice(_trials(wrong, counts), _MOST_TRIALS) if counts and wrong.judgement.leaves else iter(())
    while ranks.broadcast((trial := next(trials, None)) is not None):
        program, suspicion = trial or (None, None)
        suspicion, again = ranks.broadcast(suspicion), compare(against(program, candidate, regroups=False))
        if again and again.judgement.status == "wrong":
            if (again.judgement.error or math.inf) > _NEARLY * (wrong.judgement.error or 0):
                continue
            again = compare(against(program, candidate))
        if again and again.judgement.status != "wrong":
            return replace(wrong, suspicion=suspicion) if suspicion else again
    return replace(wrong, suspicion=ranks.broadcast(_suspicion(wrong, counts) if problem.ranks.leads else None))


def against(program: Program | None, candidate: Candidate, *, regroups: bool = True) -> Candidate:
    """With `program`, which only rank 0 needs, as the reference: the same code, traced for one device."""
    baseline = functools.partial(on_another_mesh, program, candidate.executable)
    return replace(candidate, problem=candidate.problem.with_baseline(baseline, regroups=regroups), resized=None)


def _device_counts(wrong: Comparison) -> DeviceCounts | None:
    reference = wrong.problem.reference
    with contextlib.suppress(Exception):  # either may be code that cannot be traced
        sharded = wrong.candidate.executable.program
        if reference.basis.compared == "another_mesh" and maps_over_devices(sharded.jaxpr):
            alone = wrong.candidate.on_one_device and wrong.candidate.on_one_device()
            return DeviceCounts(alone, sharded, wrong.problem.context.is_user_file) if alone else None
    return None


def _trials(wrong: Comparison, counts: DeviceCounts) -> Iterator[tuple[Program, str | None]]:
    """A factor of n may be meant as it stands, as a learning rate or a number of micro-batches. An index may not."""
    if (trace := wrong.candidate.on_one_device) and (program := told_of_one_device(trace, counts.alone)):
        yield program, None
    if program := counts.with_last_device_first():
        yield program, None
    for line, program in counts.without_factors():
        yield program, f"the two agree if a factor in {line or 'it'} is the number of devices; {_ADVICE}"


def _suspicion(wrong: Comparison, counts: DeviceCounts | None) -> str | None:
    if counts and (found := counts.fixed_length()):
        return f"{found[0] or 'it'} {found[1]}; {_ADVICE}"
    if counts and wrong.answer and len(wrong.outputs) == len(wrong.answer.outputs):
        for ours, theirs in zip(wrong.outputs, wrong.answer.outputs, strict=True):
            differing = [b for a, b in zip(ours.shape, theirs.shape, strict=False) if a != b]
            if differing and set(differing) == {1}:
                return f"{ours.path} has an entry for each device"
    return wrong.problem.reference.suspicion()
