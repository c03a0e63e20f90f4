"""The devices hold different copies of an output that is returned as replicated."""

from collections.abc import Iterator

from pipeline.findings.diagnosis import Diagnosis, subject
from pipeline.findings.rules.wrong_result import line_at_fault
from pipeline.results.records import Record


def detect(record: Record) -> Iterator[Diagnosis]:
    if record["status"] == "wrong" and record["check"] and record["check"]["replicas_differ"]:
        source = line_at_fault(record)
        message = (
            f"{subject(record, source)} leaves the {record['devices']} devices with different copies of "
            "a result that is returned as replicated, and printing it shows only the first."
        )
        yield Diagnosis("replicas_differ", message, source)
