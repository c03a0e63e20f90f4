"""Traffic by line, so that a table's bytes can be traced to the code."""

from collections.abc import Callable

from pipeline.analysis.selection import grouped
from pipeline.results.codes import PATTERNS
from pipeline.results.records import Collective, Record, Traffic


def traffic_by_line(
    record: Record, code_of: Callable[[Collective], str | None] = lambda _: None
) -> list[Traffic] | None:
    """Most bytes first, and the lines whose bytes depend on data last."""
    if record["collectives"] is None:
        return None
    sending = [c for c in record["collectives"] if c["executions"] != 0 and c["group_size"] != 1]
    alike = grouped(sending, lambda c: (c["source"], c["kind"], str(c["mesh_axes"]), c["pattern"], code_of(c)))
    rows = [_row(collectives, code_of(collectives[0])) for collectives in alike.values()]
    total = sum(row["sent_bytes"] or 0 for row in rows)
    for row in rows:
        row["share"] = row["sent_bytes"] / total if total and row["sent_bytes"] is not None else None
    return sorted(rows, key=lambda row: -(row["sent_bytes"] or 0))


def meaning(row: Traffic) -> str | None:
    """The row's finding or pattern, as it is shown."""
    return row["finding"] or PATTERNS.get(row["pattern"] or "")


def _row(collectives: list[Collective], finding: str | None) -> Traffic:
    first = collectives[0]
    counted = all(c["executions"] is not None for c in collectives)
    sized = counted and all(c["sent_bytes"] is not None for c in collectives)
    return Traffic(
        source=first["source"],
        kind=first["kind"],
        mesh_axes=first["mesh_axes"],
        count=sum(c["executions"] or 0 for c in collectives) if counted else None,
        sent_bytes=sum((c["sent_bytes"] or 0) * (c["executions"] or 0) for c in collectives) if sized else None,
        share=None,
        pattern=first["pattern"],
        finding=finding,
    )
