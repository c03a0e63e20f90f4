"""The lines that send the most without being a finding, so that a table's bytes can be traced to the code."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.analysis.points import grouped
from pipeline.sweep.records import Record

_LINES_PER_WORKLOAD = 3
_WORTH_TELLING = 0.01  # of a device's memory


@dataclass(frozen=True)
class Sender:
    source: str
    kind: str
    sent_bytes: int  # per device and call
    point: Record  # where it sends the most


def heaviest_senders(records: Sequence[Record]) -> list[Sender]:
    heaviest = []
    for points in grouped(records, lambda record: record["workload"]).values():
        diagnosed = {finding["source"] for point in points for finding in point["findings"]}
        senders = [sender for point in points for sender in _senders(point) if sender.source not in diagnosed]
        by_line = {(s.source, s.kind): s for s in sorted(senders, key=lambda sender: sender.sent_bytes)}
        heaviest += sorted(by_line.values(), key=lambda sender: -sender.sent_bytes)[:_LINES_PER_WORKLOAD]
    return heaviest


def _senders(point: Record) -> list[Sender]:
    sent: Counter[tuple[str, str]] = Counter()
    for c in point["collectives"] or []:
        if c["source"] and c["sent_bytes"] and c["executions"]:
            sent[c["source"], c["kind"]] += c["sent_bytes"] * c["executions"]
    least = _WORTH_TELLING * (point["memory"]["per_device_bytes"] or 0)
    return [Sender(source, kind, count, point) for (source, kind), count in sent.items() if count >= least]
