"""Under check_vma=False, a backward pass sums copies that are equal."""

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, subject
from pipeline.findings.traffic import by_line, costly, largest_array_bytes, largest_in_words
from pipeline.results.records import Collective, Edit, Record

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench

_LEADS = {"check_vma": "Turn the check on, so that JAX knows what is replicated"}


def collectives(record: Record) -> list[Collective]:
    return costly(record, "copies")


def detect(record: Record) -> Iterator[Diagnosis]:
    for source, sums in by_line(collectives(record)).items():
        what = (
            f"{subject(record, source)}: {largest_in_words([max(sums, key=largest_array_bytes)], record)} in the "
            "backward pass, though those devices hold the same values. A shard_map with check_vma=False must assume "
            "that they differ."
        )
        yield advised("needless_sum", source, what, _LEADS, "Pass check_vma=True.", record)


def propose(bench: "Workbench") -> Iterator[Proposal]:
    for source, _, _ in bench.largest_by_line(collectives(bench.record)):
        yield Proposal(source, _checking_vma(bench, source))


def _checking_vma(bench: "Workbench", source: str | None) -> Iterator[Fix]:
    from pipeline.program.equations import syntax, text_of

    for equation in bench.reading.equations.named("shard_map"):
        if equation.span is None or equation.eqn.params["check_vma"] or equation.source != source:
            continue
        line, file = equation.span.position[0], equation.span.file
        keywords = [n for n in ast.walk(syntax(file)) if isinstance(n, ast.keyword) and n.arg == "check_vma"]
        off = [keyword for keyword in keywords if ast.unparse(keyword.value) != "True"]
        if nearest := min(off, key=lambda keyword: abs(keyword.lineno - line), default=None):
            where = f"{(source or '').rpartition(':')[0]}:{nearest.lineno}"
            old = ast.get_source_segment(text_of(file), nearest)
            yield Fix("check_vma", [Edit(source=where, old=old, new="check_vma=True")])
