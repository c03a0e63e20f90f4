"""Changes of a point's status, fit and findings."""

from collections.abc import Iterator

from pipeline.analysis.comparison.changes import ChangeKind, PointChange
from pipeline.analysis.selection import grouped
from pipeline.results.records import Finding, Record, fits, needed_bytes
from pipeline.wording import format_bytes

_BROKEN: dict[str, ChangeKind] = {"wrong": "wrong", "failed": "failed"}


def outcome_changes(old: Record, new: Record) -> Iterator[PointChange]:
    was, now = old["status"], new["status"]
    detail = _with_reason(f"still {now}" if was == now else f"was {was}, now {now}", new)
    if now in _BROKEN:
        # A crash that turns into a wrong answer is worse than before; the reverse is not.
        yield PointChange("broken" if was in ("wrong", now) else _BROKEN[now], new, detail)
    elif was != now and now == "pending":
        yield PointChange("unjudged" if was == "skipped" else "lost", new, detail)
    elif (now == "skipped" and was in ("ok", "unchecked", "planned")) or (was, now) == ("ok", "unchecked"):
        yield PointChange("lost", new, detail)
    elif now == "ok" and was in ("wrong", "failed", "skipped", "unchecked"):
        yield PointChange("improved", new, detail)
    elif was != now and was in ("wrong", "failed", "skipped"):
        yield PointChange("unjudged", new, detail)

    if fits(new) is False and fits(old) is not False:
        yield PointChange("outgrown", new, f"needs {_need(new)}" + (f"; before, {_need(old)}" if fits(old) else ""))
    elif fits(new) and fits(old) is False:
        yield PointChange("improved", new, f"now fits: {_need(new)}")


def added_changes(new: Record) -> Iterator[PointChange]:
    """A new point may not be wrong or failed. It may be too large: that is what a wider plan is there to find."""
    status = new["status"]
    if status in _BROKEN:
        yield PointChange(_BROKEN[status], new, _with_reason(f"new, and {status}", new))
    else:
        yield PointChange("added", new, status + (f", but needs {_need(new)}" if fits(new) is False else ""))
    for finding in _unexpected(new):
        yield _finding(new, finding)


def finding_changes(old: Record, new: Record) -> Iterator[PointChange]:
    """Findings are matched by code and counted, not matched by line, since lines move with every edit."""
    before = grouped(_unexpected(old), lambda finding: finding["code"])
    for code, findings in grouped(_unexpected(new), lambda finding: finding["code"]).items():
        if code == "transfer_per_call" and old["status"] == "planned" and old["transfers"] is None:
            continue
        known = before.get(code, [])
        texts = {finding["source_text"] for finding in known}
        unfamiliar_first = sorted(findings, key=lambda finding: finding["source_text"] in texts)
        for finding in unfamiliar_first[: max(0, len(findings) - len(known))]:
            yield _finding(new, finding)


def _unexpected(point: Record) -> list[Finding]:
    return [finding for finding in point["findings"] if not finding["expected"]]


def _finding(point: Record, finding: Finding) -> PointChange:
    return PointChange("finding", point, f"{finding['code']}: {finding['message']}", finding["code"])


def _with_reason(text: str, point: Record) -> str:
    return f"{text}: {point['reason']}" if point["reason"] else text


def _need(point: Record) -> str:
    return f"{format_bytes(needed_bytes(point) or 0)} of {format_bytes(point['memory']['limit_bytes'] or 0)} per device"
