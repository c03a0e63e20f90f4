"""The tables that explain one point: its traffic by line, its memory at the peak, and where its time goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.analysis.phrases import percent
from pipeline.analysis.predictions import unmodelled_sentence
from pipeline.analysis.selection import by_parameters, contender, global_size, grouped, seconds_of, work_of
from pipeline.analysis.senders import amount_sent, loop_sentences, meaning
from pipeline.results.records import LineTime, Record, fits, needed_bytes, sent_bytes
from pipeline.wording import counted, format_bytes, format_seconds

_NO_LINE = "(no line)"
_FIGURES = ("sent", "count", "share", "bytes", "time")


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    headings: list[str]
    rows: list[list[str]]  # the largest first
    note: str = ""

    @property
    def left(self) -> list[bool]:
        return [heading not in _FIGURES for heading in self.headings]


def details(point: Record, most_rows: int) -> list[Table]:
    tables = [_traffic(point), _memory(point), _predicted(point), _profile(point)]
    return [_cut(table, most_rows) for table in tables if table.rows]


def featured(points: Sequence[Record]) -> list[Record]:
    """Of one workload: the best point on the most devices, and the one that most needs explaining, if another does."""
    if not (compiled := [point for point in points if point["collectives"] is not None or point["memory"]["at_peak"]]):
        return []
    best = min(compiled, key=lambda p: (not usable(p), -p["devices"], 0 if work_of(p) else -global_size(p), cost(p)))
    if too_big := [point for point in compiled if fits(point) is False]:
        worst = min(too_big, key=lambda point: needed_bytes(point) or 0)
    else:
        worst = max(compiled, key=lambda p: (any(not f["expected"] for f in p["findings"]), sent_bytes(p) or 0))
        if not any(not f["expected"] for f in worst["findings"]) and (sent_bytes(worst) or 0) <= 2 * (
            sent_bytes(best) or 0
        ):
            return [best]
    return [best] if worst is best else [best, worst]


def explained(points: Sequence[Record]) -> list[Record]:
    """The featured points, each strategy's largest for each set of parameters, those that do not fit, and the rest."""
    compiled = [point for point in points if point["collectives"] is not None]
    groups = [group for same in by_parameters(compiled).values() for group in grouped(same, contender).values()]
    largest = [max(group, key=lambda point: (point["devices"], global_size(point))) for group in groups]
    rest = sorted(compiled, key=lambda point: fits(point) is not False)
    return list({point["id"]: point for point in (*featured(points), *largest, *rest)}.values())


def usable(point: Record) -> bool:
    return point["status"] in ("ok", "planned") and fits(point) is not False


def cost(point: Record) -> float:
    """Seconds for a unit of work, or else for a call."""
    seconds = seconds_of(point)
    return math.inf if seconds is None else seconds / (work_of(point) or 1)


def _traffic(point: Record) -> Table:
    rows = [
        [
            row["source"] or _NO_LINE,
            amount_sent(row) or "unknown",
            "-" if row["share"] is None else _share(row["share"]),
            row["kind"],
            ",".join(row["mesh_axes"] or []) or "-",
            "varies" if row["count"] is None else f"{row['count']:,}",
            meaning(row) or "",
            row["scope"] or "",
        ]
        for row in point["traffic"] or []
    ]
    headings = ["line", "sent", "share", "kind", "mesh axis", "count", "pattern or finding", "scope"]
    return Table(
        "traffic", "Traffic by line", headings, rows, "" if point["predicted"] else " ".join(loop_sentences(point))
    )


def _memory(point: Record) -> Table:
    memory_breakdown = point["memory"]["at_peak"] or []
    total = max(needed_bytes(point) or 0, sum(holding["bytes"] for holding in memory_breakdown), 1)
    rows = [
        [
            h["name"],
            format_bytes(h["bytes"]),
            _share(h["bytes"] / total),
            h["what"],
            h["source"] or "",
            h["scope"] or "",
        ]
        for h in memory_breakdown
    ]
    return Table("memory", "Memory at the peak", ["holds", "bytes", "share", "what", "line", "scope"], rows)


def _predicted(point: Record) -> Table:
    predicted, note = point["predicted"], ""
    if predicted and predicted["communication_s"] > predicted["exposed_s"]:
        hidden = format_seconds(predicted["communication_s"] - predicted["exposed_s"])
        note = f"Of the collectives' time, {hidden} is hidden behind compute."
    if predicted and predicted["lower_bound"]:
        note = " ".join([note, unmodelled_sentence(point), *loop_sentences(point)]).strip()
    return _times("predicted", "Predicted time by line", predicted["lines"] if predicted else [], note)


def _profile(point: Record) -> Table:
    notes = [f"Perfetto opens the whole trace, {point['trace']}."] if point["trace"] else []
    total, call = sum(line["time_s"] for line in point["profile"] or []), point["time"] and point["time"]["median_s"]
    if call and not 0.9 < total / call < 1.1:
        why = "operations overlap, a collective waits for the slowest device, and the profiler slows a call down"
        why = why if total > call else "the rest is the host's dispatch, and waiting"
        notes.insert(0, f"These add up to {format_seconds(total)}, and a call takes {format_seconds(call)}: {why}.")
    note = " ".join(notes)
    return _times("profile", "Measured time by line", point["profile"] or [], note)


def _times(name: str, title: str, lines: list[LineTime], note: str) -> Table:
    total = sum(line["time_s"] for line in lines) or 1
    rows = [
        [line["source"] or _NO_LINE, format_seconds(line["time_s"]), _share(line["time_s"] / total), line["kind"]]
        for line in sorted(lines, key=lambda line: -line["time_s"])
    ]
    return Table(name, title, ["line", "time", "share", "kind"], rows, note)


def _share(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else percent(share)


def _cut(table: Table, most_rows: int) -> Table:
    rows, more = table.rows[:most_rows], len(table.rows) - most_rows
    kept = [index for index in range(len(table.headings)) if any(row[index] for row in rows)]
    note = f"results.json has {counted(more, 'more row')}. {table.note}".strip() if more > 0 else table.note
    return Table(table.name, table.title, [table.headings[i] for i in kept], [[r[i] for i in kept] for r in rows], note)
