"""What `fail_on` and `require(no=...)` refuse: codes of findings, and kinds of collectives whatever their size."""

from collections.abc import Collection

from pipeline.analysis.senders import sending
from pipeline.results.records import Collective, Finding, Record
from pipeline.wording import format_bytes


def refused_findings(record: Record, names: Collection[str]) -> list[Finding]:
    return [finding for finding in record["findings"] if finding["code"] in names and not finding["expected"]]


def refused_collectives(record: Record, names: Collection[str]) -> list[Collective]:
    return [collective for collective in sending(record) if collective["kind"] in names]


def collective_in_words(collective: Collective) -> str:
    amount = "" if collective["result_bytes"] is None else f" of {format_bytes(collective['result_bytes'])}"
    return f"{collective['kind']}{amount} at {collective['source'] or 'a line that is not known'}"
