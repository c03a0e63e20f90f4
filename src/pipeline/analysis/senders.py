"""Traffic by line, so that a table's bytes can be traced to the code."""

from collections.abc import Callable, Iterator

from pipeline.analysis.selection import grouped
from pipeline.results.codes import PATTERNS
from pipeline.results.origins import parts_of, shared_scope
from pipeline.results.records import Collective, Record, Traffic, executions_of
from pipeline.wording import counted, format_bytes, format_seconds, listed

_MOST_LOOPS = 3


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


def amount_sent(row: Traffic) -> str | None:
    if row["sent_bytes"] is not None:
        return format_bytes(row["sent_bytes"])
    return None if row["iteration_bytes"] is None else f"{format_bytes(row['iteration_bytes'])} an iteration"


def loop_sentences(record: Record) -> list[str]:
    """One for each loop of unknown length of which something is known, the costliest first."""
    sentences = []
    for loop in sorted(record["loops"] or [], key=lambda each: (-(each["time_s"] or 0), -(each["sent_bytes"] or 0))):
        facts = [f"sends {format_bytes(loop['sent_bytes'])}"] if loop["sent_bytes"] else []
        facts += [f"is predicted to take {format_seconds(loop['time_s'])}"] if loop["time_s"] else []
        seen = "" if loop["iterations"] is None else f"; a call made {counted(loop['iterations'], 'iteration')}"
        which = f"the loop at {loop['source']}" if loop["source"] else "a loop"
        if facts:
            sentences.append(f"The data decides the length of {which}. Each iteration {listed(facts)}{seen}.")
    return list(dict.fromkeys(sentences))[:_MOST_LOOPS]


def _by_line(collective: Collective, finding: str | None) -> Iterator[Traffic]:
    count, per_iteration = executions_of(collective), collective["per_iteration"]
    for source, parts in grouped(parts_of(collective), lambda part: part["source"]).items():
        sent = _sum([part["sent_bytes"] for part in parts])
        yield Traffic(
            source=source,
            scope=shared_scope(part["scope"] for part in parts),
            kind=collective["kind"],
            mesh_axes=collective["mesh_axes"],
            count=count,
            sent_bytes=None if sent is None or count is None else sent * count,
            iteration_bytes=None if sent is None or per_iteration is None else sent * per_iteration,
            share=None,
            pattern=collective["pattern"],
            finding=finding,
        )


def _total(rows: list[Traffic]) -> Traffic:
    return rows[0] | {
        "scope": shared_scope(row["scope"] for row in rows),
        "count": _sum([row["count"] for row in rows]),
        "sent_bytes": _sum([row["sent_bytes"] for row in rows]),
        "iteration_bytes": _sum([row["iteration_bytes"] for row in rows]),
    }


def _sum(amounts: list[int | None]) -> int | None:
    return None if None in amounts else sum(filter(None, amounts))
