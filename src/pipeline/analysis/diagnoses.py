"""A finding as rustc shows an error: what is wrong, the source line, the evidence, and the fix as a diff."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from pipeline.results.records import Edit, Finding


class DiagnosisLine(NamedTuple):
    kind: Literal["title", "place", "source", "evidence", "help", "removed", "added"]
    lead: str  # stands before the text, and is as wide as the indent of its further lines
    text: str


def diagnosis_lines(finding: Finding, texts: Mapping[str, str], where: str = "") -> Iterator[DiagnosisLine]:
    """`texts` are a record's `source_lines`."""
    summary, *evidence = finding["facts"] or [finding["message"]]
    source, number = finding["source"], (finding["source"] or "").rpartition(":")[2]
    gutter = " " * max(len(number), 2)
    code = finding["code"] + " (expected)" * finding["expected"]
    yield DiagnosisLine("title", "", f"{code}: {summary}")
    place = ", ".join(filter(None, [source, finding["scope"] and f"in {finding['scope']}", where]))
    if place:
        yield DiagnosisLine("place", f"{gutter}--> ", place)
    if finding["source_text"]:
        yield DiagnosisLine("source", f"{number:>{len(gutter)}} | ", finding["source_text"])
    yield from (DiagnosisLine("evidence", f"{gutter} = ", sentence) for sentence in evidence)
    if finding["advice"]:
        yield DiagnosisLine("help", "help: ", finding["advice"])
    for edit in finding["edits"]:
        if edit["source"] not in (None, source):
            yield DiagnosisLine("place", f"{gutter}--> ", edit["source"] or "")
        old, new = diff_of(edit, texts)
        yield from (DiagnosisLine("removed", f"{gutter} - ", line) for line in old)
        yield from (DiagnosisLine("added", f"{gutter} + ", line) for line in new)


def diff_of(edit: Edit, texts: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Whole lines, where it is plain which part of its line the edit means."""
    old, line = edit["old"], texts.get(edit["source"] or "", "").strip()
    if old and line.count(old) == 1:
        return [line], line.replace(old, edit["new"]).split("\n")
    return old.split("\n") if old else [], edit["new"].split("\n")


def diagnosis_text(finding: Finding, texts: Mapping[str, str]) -> str:
    return "\n".join(line.lead + line.text for line in diagnosis_lines(finding, texts))
