"""Traffic by line, so that a table's bytes can be traced to the code."""

from collections.abc import Callable, Iterator

from pipeline.analysis.selection import grouped
from pipeline.results.codes import PATTERNS
from pipeline.results.origins import parts_of, shared_scope
from pipeline.results.records import Collective, Record, Traffic


def sending(record: Record) -> list[Collective]:
    """The collectives that run, among several devices."""
    return [each for each in record["collectives"] or [] if each["executions"] != 0 and each["group_size"] != 1]


def traffic_by_line(
    record: Record, code_of: Callable[[Collective], str | None] = lambda _: None
) -> list[Traffic] | None:
    """Most bytes first, and the lines whose bytes depend on data last."""
    if record["collectives"] is None:
        return None
    lines = [line for collective in sending(record) for line in _by_line(collective, code_of(collective))]
    alike = grouped(
        lines, lambda row: (row["source"], row["kind"], str(row["mesh_axes"]), row["pattern"], row["finding"])
    )
    rows = list(map(_total, alike.values()))
    total = sum(row["sent_bytes"] or 0 for row in rows)
    for row in rows:
        row["share"] = row["sent_bytes"] / total if total and row["sent_bytes"] is not None else None
    return sorted(rows, key=lambda row: -(row["sent_bytes"] or 0))


def meaning(row: Traffic) -> str | None:
    """The row's finding or pattern, as it is shown."""
    return row["finding"] or PATTERNS.get(row["pattern"] or "")


def _by_line(collective: Collective, finding: str | None) -> Iterator[Traffic]:
    count = collective["executions"]
    for source, parts in grouped(parts_of(collective), lambda part: part["source"]).items():
        sent = _sum([part["sent_bytes"] for part in parts])
        yield Traffic(
            source=source,
            scope=shared_scope(part["scope"] for part in parts),
            kind=collective["kind"],
            mesh_axes=collective["mesh_axes"],
            count=count,
            sent_bytes=None if sent is None or count is None else sent * count,
            share=None,
            pattern=collective["pattern"],
            finding=finding,
        )


def _total(rows: list[Traffic]) -> Traffic:
    return rows[0] | {
        "scope": shared_scope(row["scope"] for row in rows),
        "count": _sum([row["count"] for row in rows]),
        "sent_bytes": _sum([row["sent_bytes"] for row in rows]),
    }


def _sum(amounts: list[int | None]) -> int | None:
    return None if None in amounts else sum(filter(None, amounts))
