"""Diagnoses, derived from a record's measurements. docs/findings.md shows each with its fix."""

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.analysis.bandwidth import bandwidth
from pipeline.analysis.digest import gravity
from pipeline.analysis.senders import traffic_by_line
from pipeline.findings.diagnosis import Diagnosis
from pipeline.findings.rules import RULES, diagnoses
from pipeline.results.codes import is_expected
from pipeline.results.origins import lines_of, origin_at, parts_of
from pipeline.results.records import Finding, Record
from pipeline.wording import sentences_in

SourceText = Callable[[str], str | None]


def diagnose(record: Record, source_text: SourceText) -> Record:
    """A new record, with what is derived from the measurements, such as `findings` and `traffic`."""
    codes = {id(each): code for code, rule in RULES.items() if rule.collectives for each in rule.collectives(record)}
    found = findings(record, source_text)
    return record | {
        "findings": found,
        "source_lines": _source_lines(record, found, source_text),
        "traffic": traffic_by_line(record, lambda collective: codes.get(id(collective))),
        "bandwidth": bandwidth(record),
    }


def findings(record: Record, source_text: SourceText) -> list[Finding]:
    return [
        Finding(
            code=diagnosis.code,
            cost=diagnosis.cost,
            message=diagnosis.message,
            **origin_at(record, diagnosis.source),
            source_text=(diagnosis.source and (source_text(diagnosis.source) or "").strip()) or None,
            expected=_is_intended(diagnosis, record),
            remedy=diagnosis.fix,
            facts=list(diagnosis.facts or sentences_in(diagnosis.message)),
            advice=diagnosis.advice,
            edits=list(diagnosis.edits),
        )
        for diagnosis in sorted(diagnoses(record), key=lambda each: gravity(each.code, each.cost))
    ]


def _source_lines(record: Record, found: list[Finding], source_text: SourceText) -> dict[str, str]:
    """Only lines that have a figure or an edit, since results are shared and a neighbour may hold a secret."""
    times = [*(record["profile"] or []), *(record["predicted"]["lines"] if record["predicted"] else [])]
    parts = [part for collective in record["collectives"] or [] for part in parts_of(collective)]
    edits = [edit for finding in found for edit in finding["edits"]]
    rows: list[Mapping[str, Any]] = [*times, *parts, *(record["memory"]["at_peak"] or []), *edits]
    texts = {source: source_text(source) for source in dict.fromkeys(row["source"] for row in rows) if source}
    return {source: text for source, text in texts.items() if text}


def _is_intended(diagnosis: Diagnosis, record: Record) -> bool:
    causes = [_is_intended(cause, record) for cause in diagnosis.causes]
    lines = [diagnosis.source, *lines_of(origin_at(record, diagnosis.source))]
    is_listed = any(is_expected(diagnosis.code, line, record["expected"]) for line in lines)
    return is_listed or (bool(causes) and all(causes))
