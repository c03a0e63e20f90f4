"""A sweep's results in the terminal: the table, what went wrong, the findings and the verdict."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len
from rich.text import Text

from pipeline.analysis.digest import distinct_findings
from pipeline.analysis.phrases import some
from pipeline.analysis.points import grouped, nominal_size
from pipeline.analysis.senders import heaviest_senders
from pipeline.analysis.verdict import sweep_caveats, verdict
from pipeline.cli.terminal import console, say, shown
from pipeline.sweep.records import Record, Results, fits, needed_bytes, sent_bytes
from pipeline.wording import counted, format_bytes, format_rate, format_seconds, listed, printable

_STYLES = {"ok": "green", "wrong": "bold red", "failed": "bold red", "unchecked": "yellow", "pending": "yellow"}
_MOST_REASONS = 30
_TRACEBACK_LINES = 12


@dataclass(frozen=True)
class _Column:
    title: str
    cell: Callable[[Record], str | None]
    left: bool = False


def _status(record: Record) -> str:
    check = record["check"]
    if check and check["size"] != record["size"]:
        return f"{record['status']} (checked at size {check['size']:,})"
    return record["status"]


def _interval(record: Record) -> str | None:
    time = record["time"]
    if not time or time["ci_low_s"] is None or time["ci_high_s"] is None or not time["median_s"]:
        return None
    below, above = (math.ceil(abs(end / time["median_s"] - 1) * 100) for end in (time["ci_low_s"], time["ci_high_s"]))
    return f"-{below}% +{above}%"


def _sent(record: Record) -> str | None:
    sent = sent_bytes(record)
    return None if record["collectives"] is None else "unknown" if sent is None else format_bytes(sent)


def _findings(record: Record) -> str | None:
    return " ".join(dict.fromkeys(f["code"] for f in record["findings"] if not f["expected"])) or None


_COLUMNS = (
    _Column("workload", lambda r: r["workload"], left=True),
    _Column("strategy", lambda r: r["strategy"], left=True),
    _Column("flags", lambda r: r["xla_flags"], left=True),
    _Column("size", lambda r: f"{r['size']:,}"),
    _Column("size/device", lambda r: f"{nominal_size(r):,}" if r["scaling"] == "weak" else None),
    _Column("devices", lambda r: str(r["devices"])),
    _Column("procs", lambda r: str(r["processes"])),
    _Column("status", _status, left=True),
    _Column("median", lambda r: r["time"] and format_seconds(r["time"]["median_s"])),
    _Column("95%", _interval),
    _Column("bus", lambda r: r["bandwidth"] and format_rate(r["bandwidth"]["bus_bytes_per_s"])),
    _Column("memory", lambda r: None if (need := needed_bytes(r)) is None else format_bytes(need)),
    _Column("fits", lambda r: {True: "yes", False: "no", None: None}[fits(r)]),
    _Column("sent", _sent),
    _Column("findings", _findings, left=True),
)


def show_table(results: Results) -> None:
    """One line for each point, however narrow the terminal. A column that says nothing is left out."""
    records = results["points"]
    cells = {column: [column.cell(record) for record in records] for column in _COLUMNS}
    rows = [Text() for _ in range(len(records) + 1)]
    for column, values in cells.items():
        if not any(values) or (column.title == "procs" and set(values) == {"1"}):
            continue
        blank = "" if column.title == "findings" else "-"
        texts = [column.title, *(printable(value or blank).replace("\n", "\\n") for value in values)]
        width = max(map(cell_len, texts))
        for number, (row, text) in enumerate(zip(rows, texts, strict=True)):
            padding = " " * (width - cell_len(text))
            style = "bold" if number == 0 else _STYLES.get(text.split(" ")[0], "") if column.title == "status" else ""
            row.append(f"{text}{padding}  " if column.left else f"{padding}{text}  ", style)
    say()
    for row in rows:
        row.rstrip()
        console.print(row)
    counts = listed(f"{count:,} {status}" for status, count in Counter(r["status"] for r in records).most_common())
    say(f"{counted(len(records), 'point')}: {counts}. Memory and bytes sent are per device and call.", "dim")


def show_reasons(results: Results, folder: Path) -> None:
    """Why points failed, were skipped or went unchecked. A wrong point's reason is in its finding."""
    groups: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in results["points"]:
        if record["reason"] and record["status"] != "wrong":
            groups[record["status"], record["reason"]].append(record)
    if groups:
        say()
    for (status, reason), records in sorted(groups.items(), key=lambda item: item[0][0])[:_MOST_REASONS]:
        more = f" and {counted(len(records) - 1, 'more point')}" if len(records) > 1 else ""
        say(f"{status}: {_named(records[0])}{more}", _STYLES.get(status, "bold"))
        say(reason, indent=2)
        failure = records[0]["failure"]
        if failure and failure["traceback"]:
            lines = failure["traceback"].splitlines()[-_TRACEBACK_LINES:]
            console.print(Text(printable("\n".join(f"    {line}" for line in lines)), "dim"))
        if failure and failure["log"]:
            say(f"log: {shown(folder / failure['log'])}", indent=2)
    if len(groups) > _MOST_REASONS:
        say(f"{counted(len(groups) - _MOST_REASONS, 'more reason')} are in results.csv.")


def show_findings(results: Results) -> None:
    found = distinct_findings(results["points"])
    if found:
        say()
    for finding in found:
        if not finding.expected:
            where = f"{finding.workload}: {listed(finding.strategies)}, {counted(finding.points, 'point')}"
            say(f"{finding.code} ({where})", "bold yellow")
            say(finding.message, indent=2)
            if finding.source_text:
                say(f"{finding.source}: {finding.source_text}", "dim", indent=4)
    for (workload, code), group in grouped((f for f in found if f.expected), lambda f: (f.workload, f.code)).items():
        strategies = sorted({strategy for finding in group for strategy in finding.strategies})
        sources = some((finding.source for finding in group if finding.source), 3)
        say(f"{code}, expected ({workload}: {listed(strategies)}){f' at {sources}' if sources else ''}", "dim")


def show_senders(results: Results) -> None:
    senders = heaviest_senders(results["points"])
    if senders:
        say()
        say("Lines that send the most, apart from findings", "bold")
    for sender in senders:
        say(f"{sender.source}: {format_bytes(sender.sent_bytes)} by {sender.kind} ({_named(sender.point)})", indent=2)


def show_verdict(results: Results) -> None:
    for workload, sentences in verdict(results).items():
        say()
        say(workload, "bold")
        for sentence in sentences:
            say(sentence, indent=2)
    for sentence in sweep_caveats(results):
        say()
        say(sentence)


def _named(record: Record) -> str:
    flags = f" xla_flags={record['xla_flags']}" if record["xla_flags"] else ""
    axes = f"size={record['size']} devices={record['devices']} processes={record['processes']}"
    return f"{record['workload']} {record['strategy']} {axes}{flags}"
