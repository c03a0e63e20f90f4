"""Diagnoses, derived from a record's measurements. docs/findings.md shows each with its fix."""

from collections.abc import Callable

from pipeline.analysis.bandwidth import bandwidth
from pipeline.analysis.digest import gravity
from pipeline.analysis.senders import traffic_by_line
from pipeline.findings.diagnosis import Diagnosis
from pipeline.findings.rules import RULES, diagnoses
from pipeline.results.codes import is_expected
from pipeline.results.origins import lines_of, origin_at
from pipeline.results.records import Finding, Record

SourceText = Callable[[str], str | None]


def diagnose(record: Record, source_text: SourceText) -> Record:
    """A new record, with what is derived from the measurements: `findings`, `traffic` and `bandwidth`."""
    codes = {id(each): code for code, rule in RULES.items() if rule.collectives for each in rule.collectives(record)}
    return record | {
        "findings": findings(record, source_text),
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
            source_text=source_text(diagnosis.source) if diagnosis.source else None,
            expected=_is_intended(diagnosis, record),
            remedy=diagnosis.fix,
        )
        for diagnosis in sorted(diagnoses(record), key=lambda each: gravity(each.code, each.cost))
    ]


def _is_intended(diagnosis: Diagnosis, record: Record) -> bool:
    causes = [_is_intended(cause, record) for cause in diagnosis.causes]
    lines = [diagnosis.source, *lines_of(origin_at(record, diagnosis.source))]
    is_listed = any(is_expected(diagnosis.code, line, record["expected"]) for line in lines)
    return is_listed or (bool(causes) and all(causes))
