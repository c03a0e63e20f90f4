"""Diagnoses, derived from a record's measurements. docs/findings.md shows each with its fix."""

from collections.abc import Callable

from pipeline.analysis.senders import traffic_by_line
from pipeline.findings import calls, memory, traffic
from pipeline.findings.diagnosis import Diagnosis
from pipeline.findings.wrong import wrong
from pipeline.results.codes import is_expected
from pipeline.results.records import Finding, Record

SourceText = Callable[[str], str | None]


def diagnose(record: Record, source_text: SourceText) -> None:
    """Fill in what is derived from the record's measurements: `findings` and `traffic`."""
    record["findings"] = findings(record, source_text)
    record["traffic"] = traffic_by_line(record, traffic.Faults(record).code_of)


def findings(record: Record, source_text: SourceText) -> list[Finding]:
    return [
        Finding(
            code=diagnosis.code,
            message=diagnosis.message,
            source=diagnosis.source,
            source_text=source_text(diagnosis.source) if diagnosis.source else None,
            expected=_is_intended(diagnosis, record),
            remedy=diagnosis.remedy,
        )
        for diagnosis in [*wrong(record), *costs(record)]
    ]


def costs(record: Record) -> list[Diagnosis]:
    """What the point spends that it need not."""
    found = [*calls.recompiles(record), *memory.donation_unused(record)]
    if record["devices"] > 1 and record["inputs"]:
        causes = [*memory.state_replicated(record), *traffic.diagnoses(record)]
        causes += [*memory.output_replicated(record, causes)]
        found += [*causes, *memory.no_saving(record, causes), *calls.transfers(record)]
    return [*memory.wont_fit(record, found), *found]


def _is_intended(diagnosis: Diagnosis, record: Record) -> bool:
    causes = [_is_intended(cause, record) for cause in diagnosis.causes]
    return is_expected(diagnosis.code, diagnosis.source, record["expected"]) or (bool(causes) and all(causes))
