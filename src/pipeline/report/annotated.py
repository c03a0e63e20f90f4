"""A point's source, with what each line sends, holds and takes beside it, as a profiler shows it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.analysis.selection import grouped
from pipeline.results.records import Record
from pipeline.wording import format_bytes, format_seconds

_MOST_LINES = 60


@dataclass(frozen=True)
class SourceLine:
    number: int
    figures: list[str]  # under the headings; empty where the line has none
    heat: float  # its largest share of any of them
    text: str
    after_gap: bool


@dataclass(frozen=True)
class AnnotatedSource:
    headings: list[str]
    files: dict[str, list[SourceLine]]  # the dearest first
    left_out: int


def annotated(point: Record) -> AnnotatedSource | None:
    times = point["profile"] or (point["predicted"]["lines"] if point["predicted"] else [])
    time_heading = "measured time" if point["profile"] else "predicted time"
    columns = {
        "sent": (_by_line((row["source"], row["sent_bytes"]) for row in point["traffic"] or []), format_bytes),
        "memory": (_by_line((row["source"], row["bytes"]) for row in point["memory"]["at_peak"] or []), format_bytes),
        time_heading: (_by_line((row["source"], row["time_s"]) for row in times), format_seconds),
    }
    columns = {heading: column for heading, column in columns.items() if any(column[0])}
    totals, texts = [sum(amounts.values()) or 1 for amounts, _ in columns.values()], point["source_lines"] or {}
    heats = {
        source: max(
            amounts.get(source, 0) / total for (amounts, _), total in zip(columns.values(), totals, strict=True)
        )
        for source in texts
        if any(source in amounts for amounts, _ in columns.values())
    }
    dearest = sorted(heats, key=lambda source: -heats[source])[:_MOST_LINES]
    files = {}
    for file, sources in grouped(dearest, lambda source: source.rpartition(":")[0]).items():
        numbers = sorted(int(source.rpartition(":")[2]) for source in sources)
        files[file] = [
            SourceLine(
                number,
                [show(amounts[source]) if source in amounts else "" for amounts, show in columns.values()],
                heats.get(source, 0),
                texts[source],
                after_gap=number != numbers[0] and number - 1 not in numbers,
            )
            for number in numbers
            if (source := f"{file}:{number}")
        ]
    return AnnotatedSource(list(columns), files, len(heats) - len(dearest)) if files else None


def _by_line(pairs: Iterable[tuple[str | None, float | None]]) -> dict[str | None, float]:
    amounts: dict[str | None, float] = defaultdict(float)
    for source, amount in pairs:
        if amount:
            amounts[source] += amount
    return dict(amounts)
