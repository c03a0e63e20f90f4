"""A result that agrees on the given inputs, checked again on varied ones."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from pipeline.failures import first_line
from pipeline.numerics import copies, other_programs, verdicts
from pipeline.numerics.checking import compare, compiles
from pipeline.numerics.comparison import Comparison, run
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.varying import Variation
from pipeline.numerics.verdicts import Verdict
from pipeline.numerics.verify import Judgement
from pipeline.program.bodies import equations
from pipeline.program.bounded import bounded
from pipeline.program.compilation import UNTUNED, compile_program
from pipeline.program.program import Program
from pipeline.program.uses import Uses
from pipeline.runtime.executable import Executable

_TIME_SHARE = 0.3  # of the point's remaining time
# A loop that takes this many times its iterations on the given inputs, and this many more, is taken not to end.
_ITERATION_FACTOR, _MORE_ITERATIONS = 10, 1000


class _NoEvidenceError(Exception):
    """Raised on every rank alike. Its text says why."""


def check_varied(given: Verdict, decided: Comparison, remaining_s: float) -> tuple[Verdict, Comparison | None]:
    """With the comparison that shows a fault, if one does."""
    assert given.check is not None
    candidate, ranks = replace(decided.candidate, resized=None), decided.problem.ranks
    if not decided.problem.computation.vary_inputs:
        return given, None
    if candidate.executable.is_compiled and candidate.executable.compiled is None and not compiles(candidate):
        return given, None
    deadline = time.monotonic() + _TIME_SHARE * remaining_s
    trials, notes = _Trials(candidate), []
    agreed: list[str] = []
    for variation in trials.variations:
        if ranks.broadcast(time.monotonic() > deadline):
            notes.append(f"There was no time for inputs with {variation.words}; a larger timeout_s gives more.")
            break
        try:
            # A tie that rounding breaks is an accident, and a fault shows again.
            if (found := trials.fault(variation)) and trials.fault(variation.drawn_again()):
                return _wrong(given, found, variation, candidate, agreed)
            agreed += [] if found else [variation.words]
        except _NoEvidenceError as error:
            if variation is trials.variations[0]:  # the later ones often go too far
                notes.append(f"Inputs with {variation.words} showed nothing, since {error}.")
    decided.problem.cache_outputs()
    note = " ".join(filter(None, [given.check["note"], *notes])) or None
    return replace(given, check=given.check | {"varied": agreed, "note": note}), None


def _wrong(
    given: Verdict, found: Comparison | Judgement, variation: Variation, candidate: Candidate, agreed: list[str]
) -> tuple[Verdict, Comparison | None]:
    size = candidate.problem.inputs.size
    if isinstance(found, Judgement):
        verdict, comparison = verdicts.of_copies(found, size, given.fingerprints), None
    else:
        verdict, comparison = verdicts.of_comparison(found, size, given.fingerprints), found
    assert verdict.check is not None
    reason = (
        f"On inputs with {variation.words}: {verdict.reason} "
        "The given inputs hide this; if such others cannot occur, set vary_inputs to false."
    )
    return replace(verdict, reason=reason, check=verdict.check | {"varied": [*agreed, variation.words]}), comparison


class _Trials:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate, self._problem, self._ranks = candidate, candidate.problem, candidate.problem.ranks
        self._program = _program_of(candidate.executable)
        self._guards: list[_Guard] = []
        self.variations, self._has_open_loops = self._ranks.broadcast(
            self._chosen() if self._ranks.leads else ([], False)
        )

    def _chosen(self) -> tuple[list[Variation], bool]:
        candidate, problem, program = self._candidate, self._problem, self._program
        theirs = problem.reference.uses
        uses = [*theirs, *([Uses(program.jaxpr)] if program else [])]
        found = problem.variations_for(uses, keep_order=not candidate.is_compared_with_itself)
        # Python's loops and conditions cannot be seen, and a user's tolerance is meant for the given magnitudes.
        is_known = program and len(theirs) == len(problem.reference.executables) and not problem.computation.tolerance
        if not is_known or (program and candidate.is_compared_with_itself and not _is_sharded_by_hand(program)):
            found = [each for each in found if each.is_gentle]
        ending = {position for each in uses for position in each.ending_loops}
        return found, any(ending & each.changes.keys() for each in found)

    def fault(self, variation: Variation) -> Comparison | Judgement | None:
        """A judgement is one of copies alone."""
        self._problem.release_large_outputs()
        problem = self._problem.on(variation)
        candidate = replace(self._candidate, problem=problem)
        try:
            return self._fault(candidate, variation)
        except _NoEvidenceError:
            raise
        except Exception as error:  # the inputs are of our choosing, and the program need not accept them
            if self._ranks.size > 1:  # it may be this rank's alone
                raise
            raise _NoEvidenceError(f"it raised ({first_line(error).rstrip('.')})") from None
        finally:
            problem.input_cache.keep_only()
            problem.release_reference_inputs()
            problem.release_large_outputs()

    def _fault(self, candidate: Candidate, variation: Variation) -> Comparison | Judgement | None:
        problem = candidate.problem
        if self._has_open_loops:
            self._require_ending(problem)
        outputs = run(candidate.executable, problem)
        if drifted := copies.drift(outputs, problem.computation.equal_parameters, self._ranks):
            return drifted
        if (found := compare(candidate, outputs)) is None:
            raise _NoEvidenceError("the reference cannot be had there")
        if found.judgement.status == "unchecked":
            raise _NoEvidenceError("rounding alone moves the result there")
        if found.judgement.status == "ok":
            if not found.judgement.leaves:
                raise _NoEvidenceError("the reference is not finite there")
            return None
        if variation.is_gentle or candidate.is_compared_with_itself or found.judgement.replicas_differ:
            return found
        # Two algorithms may well part far from the given inputs. It is the sharding's fault only if one does.
        alone = self._on_one_device()
        if self._ranks.broadcast(alone is not None):
            itself = replace(other_programs.against(alone, candidate), is_baseline=True)
            if (again := compare(itself, outputs)) and again.judgement.status == "wrong" and not again.suspicion:
                return found
        raise _NoEvidenceError("it differs from the reference there, but not by its sharding, as far as can be seen")

    def _on_one_device(self) -> Program | None:
        with contextlib.suppress(Exception):  # it may be written for a number of devices
            if self._ranks.leads and self._candidate.on_one_device:
                return self._candidate.on_one_device()
        return None

    def _require_ending(self, problem: Problem) -> None:
        executable = self._candidate.executable
        if not self._guards and self._program:
            self._guards.append(_Guard.of(executable, self._problem.input_cache.placed(executable), self._problem))
        ends = not self._program or self._guards[0].ends(problem.input_cache.placed(executable))
        if not all(self._ranks.all_gather(ends)):
            raise _NoEvidenceError("a loop does not end there")
        if not self._ranks.broadcast(not self._ranks.leads or self._reference_ends(problem)):
            raise _NoEvidenceError("a loop of the reference does not end there")

    def _reference_ends(self, problem: Problem) -> bool:
        truth = self._problem.reference.truth.executable
        if truth.compiled is None:
            return True
        if not self._guards or self._guards[-1].executable is not truth:
            self._guards.append(_Guard.of(truth, self._problem.reference.placed(truth), None))
        return self._guards[-1].ends(problem.reference.placed(truth))


@dataclass(frozen=True)
class _Guard:
    """A copy of a program whose loops are cut short."""

    executable: Executable
    compiled: jax.stages.Compiled
    counts: list[np.ndarray]
    most: int = np.iinfo(np.int32).max

    @classmethod
    def of(cls, executable: Executable, given: Sequence[jax.Array], shared: Problem | None) -> "_Guard":
        """`shared` is given if all ranks run it."""
        counts: list[np.ndarray] = []
        program = bounded(executable.sharded_program, counts.append)
        guard = cls(executable, compile_program(program, executable.mesh, UNTUNED), counts)
        taken = max(shared.ranks.all_gather(guard._longest(given))) if shared else guard._longest(given)
        return replace(guard, most=min(guard.most, _ITERATION_FACTOR * taken + _MORE_ITERATIONS))

    def ends(self, inputs: Sequence[jax.Array]) -> bool:
        return self._longest(inputs) < self.most

    def _longest(self, inputs: Sequence[jax.Array]) -> int:
        self.counts.clear()
        with self.executable.in_mesh():
            jax.block_until_ready(self.compiled(*inputs, np.int32(self.most)))
            jax.effects_barrier()
        return max((int(np.max(count)) for count in self.counts), default=0)


def _program_of(executable: Executable) -> Program | None:
    with contextlib.suppress(Exception):  # its `place` may need real arrays
        return executable.program if executable.is_compiled else None
    return None


def _is_sharded_by_hand(program: Program) -> bool:
    """Else only the compiler can be at fault, which thresholds and overflows do not concern."""
    return any(eqn.primitive.name in ("shard_map", "custom_partitioning") for eqn in equations(program.jaxpr))
