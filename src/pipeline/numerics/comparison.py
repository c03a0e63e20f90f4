"""One comparison of a program's result with the reference's, and what it could have shown."""

from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.numerics import copies
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.numerics.tolerance import Rule
from pipeline.numerics.verify import Judgement, judge, mismatch
from pipeline.program.dtypes import Precision
from pipeline.program.upcast import Upcast
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output


@dataclass(frozen=True)
class Comparison:
    """Every rank holds the same, except for its own shards in `outputs`, and for `answer`, which only rank 0 has."""

    candidate: Candidate  # at the size that is compared
    executable: Executable  # its own, or an upcast copy
    outputs: list[Output]
    answer: ReferenceOutputs | None
    rule: Rule = field(default_factory=Rule)
    judgement: Judgement = field(default_factory=lambda: Judgement("unchecked"))
    low_precision_types: tuple[Precision, ...] = ()  # the computation's, coarsest first
    upcast: Upcast | None = None  # that made `executable`
    note: str | None = None  # what kept the check from being finer
    as_written_error: float = 0.0  # of an upcast one's original, as a part of an output's largest value
    suspicion: str | None = None  # why the reference may be another program

    @property
    def problem(self) -> Problem:
        return self.candidate.problem

    @property
    def rounds_coarsely(self) -> bool:
        """Whether the results were computed in low precision, so that their intermediates differ anyway."""
        return bool(self.low_precision_types) and self.upcast is None

    def by(self, rule: Rule) -> "Comparison":
        ranks, rule = self.problem.ranks, replace(rule, varied=self.problem.variation is not None)
        judgement = mismatch(self.outputs, self.answer, ranks) or judge(self.outputs, self.answer, rule, ranks)
        if judgement.replicas_differ:  # copies that were summed in other orders can be wrong alike
            types = self.low_precision_types if self.rounds_coarsely else ()
            judgement = replace(judgement, replicas_differ=copies.differing(self.outputs, types, ranks) is not None)
        return replace(self, rule=rule, judgement=judgement)

    def bare(self) -> "Comparison":
        """Without the results, which take memory."""
        return replace(self, outputs=[], answer=None)

    def saying(self, **changed: Any) -> "Comparison":
        return replace(self, judgement=replace(self.judgement, **changed))


def run(executable: Executable, problem: Problem) -> list[Output]:
    return executable.outputs(executable.run(problem.input_cache.for_call(executable)))
