"""One module for each finding: how it is detected, its text, and its fixes.

`detect` reads a record alone. It runs in the submitting process, which never imports JAX. `measure` and `propose`
run in the engine, on the compiled and the traced program, and so import what needs JAX only when they are called.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.findings.diagnosis import Diagnosis, Proposal
from pipeline.findings.rules import (
    attention_scores,
    collective_in_loop,
    constant_replicated,
    donation_unused,
    full_gather,
    gathers_saved,
    halo_exceeded,
    needless_reshard,
    needless_sum,
    no_memory_saving,
    not_finite,
    output_replicated,
    parameters_replicated,
    recompiles,
    replicas_differ,
    state_replicated,
    transfer_per_call,
    wont_fit,
    work_replicated,
    wrong_result,
)
from pipeline.results.records import Collective, Record, Waste

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench
    from pipeline.findings.reading import Reading


@dataclass(frozen=True)
class FindingRule:
    detect: Callable[[Record], Iterator[Diagnosis]]
    propose: Callable[["Workbench"], Iterator[Proposal]] | None = None
    turn: int = 0  # for a point's few trial compilations, lowest first
    collectives: Callable[[Record], list[Collective]] | None = None  # that are this finding, and no other
    measure: Callable[["Reading"], Iterator[Waste]] | None = None  # what `detect` needs, beyond the usual record


RULES = {
    "wrong_result": FindingRule(wrong_result.detect),
    "replicas_differ": FindingRule(replicas_differ.detect),
    "not_finite": FindingRule(not_finite.detect),
    "wont_fit": FindingRule(wont_fit.detect, wont_fit.propose, 5),
    "recompiles": FindingRule(recompiles.detect),
    "donation_unused": FindingRule(donation_unused.detect, donation_unused.propose, 4),
    "state_replicated": FindingRule(state_replicated.detect, state_replicated.propose, 1, state_replicated.collectives),
    "parameters_replicated": FindingRule(parameters_replicated.detect, parameters_replicated.propose, 1),
    "gathers_saved": FindingRule(gathers_saved.detect, gathers_saved.propose, 3, gathers_saved.collectives),
    "full_gather": FindingRule(full_gather.detect, full_gather.propose, 3, full_gather.with_their_like),
    "halo_exceeded": FindingRule(halo_exceeded.detect, collectives=halo_exceeded.collectives),
    "needless_reshard": FindingRule(needless_reshard.detect, needless_reshard.propose, 3, needless_reshard.collectives),
    "needless_sum": FindingRule(needless_sum.detect, needless_sum.propose, 3, needless_sum.collectives),
    "collective_in_loop": FindingRule(
        collective_in_loop.detect, collective_in_loop.propose, 3, collective_in_loop.collectives
    ),
    "work_replicated": FindingRule(work_replicated.detect, measure=work_replicated.measure),
    "constant_replicated": FindingRule(constant_replicated.detect, measure=constant_replicated.measure),
    "attention_scores": FindingRule(attention_scores.detect, measure=attention_scores.measure),
    "output_replicated": FindingRule(output_replicated.detect, output_replicated.propose, 2),
    "no_memory_saving": FindingRule(no_memory_saving.detect),
    "transfer_per_call": FindingRule(transfer_per_call.detect),
}


def diagnoses(record: Record) -> list[Diagnosis]:
    return [diagnosis for rule in RULES.values() for diagnosis in rule.detect(record)]
