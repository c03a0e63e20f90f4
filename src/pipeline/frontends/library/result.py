"""What `check` and `plan` return."""

import html
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from pipeline.analysis.diagnoses import diagnosis_text
from pipeline.analysis.guards import collective_in_words, refused_collectives
from pipeline.analysis.predictions import unmodelled_sentence
from pipeline.analysis.senders import amount_sent, loop_sentences, meaning
from pipeline.results.codes import COLLECTIVE_KINDS, FINDING_CODES
from pipeline.results.records import Collective, Finding, Record, Status, fits, needed_bytes, sent_bytes
from pipeline.wording import counted, format_bytes, format_seconds, mesh_in_words, suggestion

_LINES_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Result:
    record: Record  # as a point in results.json
    note: str | None = field(default=None, kw_only=True)  # what `devices="min"` has tried

    @property
    def status(self) -> Status:
        return self.record["status"]

    @property
    def findings(self) -> list[Finding]:
        return self.record["findings"]

    @property
    def collectives(self) -> list[Collective] | None:
        return self.record["collectives"]

    @property
    def sent_bytes(self) -> int | None:
        """By one device in one call; None if a loop's length depends on the data, and no run has counted it."""
        return sent_bytes(self.record)

    def require(
        self,
        *,
        no: str | Collection[str] = (),
        max_sent_bytes: float | None = None,
        max_memory_bytes: float | None = None,
    ) -> "Result":
        """Raise AssertionError unless it is right (or planned), fits, has only expected findings and keeps the bounds.

        `no` takes kinds of collectives, and codes of findings, which then fail even where they are expected.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line
        names = [_guard_name(name) for name in ([no] if isinstance(no, str) else no)]
        findings = [finding for finding in self.findings if not finding["expected"] or finding["code"] in names]
        complaints = [*self._reason(), *map(self._diagnosis, findings)]
        if fits(self.record) is False and not complaints:
            complaints.append("It does not fit.")
        refused = refused_collectives(self.record, names)
        complaints += dict.fromkeys(f"It has an unwanted {collective_in_words(each)}." for each in refused)
        complaints += _beyond("sends", self.sent_bytes, "max_sent_bytes", max_sent_bytes, self._traffic())
        complaints += _beyond("needs", needed_bytes(self.record), "max_memory_bytes", max_memory_bytes, self._peak())
        if complaints or self.status not in ("ok", "planned"):
            raise AssertionError("\n".join([self._headline(), *complaints]))
        return self

    def __repr__(self) -> str:
        traffic = [f"  {line}" for line in (*self._traffic(), *loop_sentences(self.record))]
        if (predicted := self.record["predicted"]) and predicted["lower_bound"]:
            traffic.append(f"  {unmodelled_sentence(self.record)}")
        traffic += [self.note] if self.note else []
        return "\n".join([self._headline(), *self._reason(), *traffic, *map(self._diagnosis, self.findings)])

    def _repr_html_(self) -> str:
        headline, _, rest = repr(self).partition("\n")
        body = f'<pre style="white-space: pre-wrap">{html.escape(rest)}</pre>' if rest else ""
        return f"<div><strong>{html.escape(headline)}</strong>{body}</div>"

    def _diagnosis(self, finding: Finding) -> str:
        return diagnosis_text(finding, self.record["source_lines"] or {})

    def _headline(self) -> str:
        record, need = self.record, needed_bytes(self.record)
        mesh = mesh_in_words(record["mesh"] or {})
        planned_for = record["environment"]["device_kind"] if self.status == "planned" and record["environment"] else ""
        devices = counted(record["devices"], f"{planned_for} device".strip())
        facts = [f"{record['workload']}: {self.status} on {devices}" + (mesh and f" ({mesh})")]
        if need is not None:
            limit = record["memory"]["limit_bytes"]
            facts.append(f"each needs {format_bytes(need)}" + (f" of {format_bytes(limit)}" if limit else ""))
        if on_host := record["memory"]["host_bytes"]:
            facts.append(f"keeps {format_bytes(on_host)} on the host")
        if self.sent_bytes is not None:
            facts.append(f"sends {format_bytes(self.sent_bytes) if self.sent_bytes else 'nothing'}")
        if predicted := record["predicted"]:
            bound = "at least " if predicted["lower_bound"] else ""
            facts.append(f"predicted {bound}{format_seconds(predicted['time_s'])}")
        return ", ".join(facts)

    def _reason(self) -> list[str]:
        reason = self.record["reason"]
        told = reason is None or any(reason.rstrip(".")[1:] in finding["message"] for finding in self.findings)
        return [] if told or reason is None else [reason]

    def _traffic(self) -> Iterator[str]:
        rows = self.record["traffic"] or []
        for row in rows[:_LINES_SHOWN]:
            amount = amount_sent(row) or "an unknown amount"
            why = f" ({meaning(row)})" if meaning(row) else ""
            yield f"{row['source'] or 'unknown line'}: {amount} by {row['kind']}{why}"
        if rows[_LINES_SHOWN:]:
            yield f"and {counted(len(rows[_LINES_SHOWN:]), 'smaller sender')}"

    def _peak(self) -> Iterator[str]:
        for row in (self.record["memory"]["at_peak"] or [])[:_LINES_SHOWN]:
            yield f"{row['name'] or row['source'] or 'unknown line'}: {format_bytes(row['bytes'])} ({row['what']})"


def _guard_name(name: str) -> str:
    known = {each.replace("-", "_"): each for each in (*FINDING_CODES, *COLLECTIVE_KINDS)}
    if (found := known.get(str(name).lower().replace("-", "_"))) is None:
        raise ValueError(f"no= names no finding or collective '{name}'; {suggestion(str(name), known.values())}")
    return found


def _beyond(verb: str, amount: int | None, name: str, bound: float | None, largest: Iterator[str]) -> list[str]:
    if bound is None or (amount is not None and amount <= bound):
        return []
    what = "an amount that is not known, which may be" if amount is None else f"{amount:,} bytes,"
    return [f"Each device {verb} {what} above {name}={bound:,.0f}.", *(f"  {line}" for line in largest)]
