"""A sum adds up copies that are equal, or far more than is kept of it."""

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.findings.diagnosis import Diagnosis, Fix, Proposal, advised, subject
from pipeline.findings.traffic import by_line, costly, largest_array_bytes, largest_in_words, matters, with_excess
from pipeline.results.records import Collective, Edit, Record

if TYPE_CHECKING:
    from pipeline.findings.fixes.workbench import Workbench

_LEADS = {"check_vma": "Turn the check on, so that JAX knows what is replicated"}
_CAUSES = {
    "part_kept": (
        ", of which only a small part or a further sum is kept.",
        "Take that part or sum on each device first, inside jax.shard_map, and `psum` the result.",
    ),
    "shard_kept": (
        ", of which each device keeps only its own shard.",
        "A reduce-scatter sends half as much: use `jax.lax.psum_scatter`, inside jax.shard_map.",
    ),
}
_OF_COPIES = (
    " in the backward pass, though those devices hold the same values. A shard_map with check_vma=False must assume "
    "that they differ.",
    "Pass check_vma=True.",
)


def collectives(record: Record) -> list[Collective]:
    # Where XLA adds up copies only to move data, `full_gather` and `collective_in_loop` have more to say.
    sums = by_line(each for each in with_excess(record, *_CAUSES) if each["pattern"] not in (None, "embedding"))
    return [*costly(record, "copies"), *(each for alike in sums.values() if matters(alike, record) for each in alike)]


def detect(record: Record) -> Iterator[Diagnosis]:
    for source, sums in by_line(collectives(record)).items():
        largest = max(sums, key=largest_array_bytes)
        why, otherwise = _OF_COPIES if largest["use"] == "copies" else _CAUSES[largest["excess"] or ""]
        what = f"{subject(record, source)}: {largest_in_words([largest], record)}{why}"
        yield advised("needless_sum", source, what, _LEADS, otherwise, record, costs.of_traffic(sums, record))


def propose(bench: "Workbench") -> Iterator[Proposal]:
    for source, _, _ in bench.largest_by_line(costly(bench.record, "copies")):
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
