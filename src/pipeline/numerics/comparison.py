"""One comparison of a program's result with the reference's, and what it could have shown."""

from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.numerics.problem import Problem
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.numerics.tolerance import Rule
from pipeline.numerics.verify import Judgement, judge, mismatch
from pipeline.program.upcast import Dtype, Widening
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output


@dataclass(frozen=True)
class Trial:
    """Every rank holds the same, except for its own blocks in `outputs`, and for `answer`, which only rank 0 has."""

    program: Executable
    outputs: list[Output]
    problem: Problem
    answer: ReferenceOutputs | None
    rule: Rule = field(default_factory=Rule)
    judgement: Judgement = field(default_factory=lambda: Judgement("unchecked"))
    narrow_types: tuple[Dtype, ...] = ()  # the workload's, coarsest first
    widening: Widening | None = None  # of `program`, if it is a widened one
    note: str | None = None  # what kept the check from being finer

    @property
    def rounds_coarsely(self) -> bool:
        """Whether the results were computed in narrow types, so that their intermediates differ anyway."""
        return bool(self.narrow_types) and self.widening is None

    def by(self, rule: Rule) -> "Trial":
        ranks = self.problem.ranks
        judgement = mismatch(self.outputs, self.answer, ranks) or judge(self.outputs, self.answer, rule, ranks)
        return replace(self, rule=rule, judgement=judgement)

    def saying(self, **changed: Any) -> "Trial":
        return replace(self, judgement=replace(self.judgement, **changed))


def run(program: Executable, problem: Problem) -> list[Output]:
    return program.outputs(program.run(problem.input_cache.for_call(program)))
