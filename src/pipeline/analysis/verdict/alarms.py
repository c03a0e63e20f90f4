"""The bad news, which comes before any advice: wrong results, failures, and findings that decide the outcome."""

import textwrap
from collections.abc import Sequence

from pipeline.analysis.phrases import GridPhrases, some
from pipeline.analysis.selection import cell_of, contender, grouped
from pipeline.analysis.verdict.parameters import per_parameters
from pipeline.results.codes import FINDING_CODES
from pipeline.results.records import Finding, Record
from pipeline.wording import counted

_GRAVE = ("not_finite", "wont_fit", "recompiles", "state_replicated", "gathers_saved", "full_gather")
_OF_WRONG_POINTS = ("wrong_result", "replicas_differ")
_MOST_FINDINGS = 3


def alarm_sentences(points: Sequence[Record]) -> list[str]:
    # A search's runners-up are neither the user's code nor what is advised.
    of_concern = [point for point in points if not point["layout"] or point["strategy"] == "found_1"]
    return [*per_parameters(points, _wrong), *_failures(points), *_findings(of_concern)]


def _wrong(points: Sequence[Record]) -> list[str]:
    wrong = [point for point in points if point["status"] == "wrong"]
    if not wrong:
        return []
    by_name = grouped(wrong, contender)
    subject = f"{some(by_name)} {'gives a wrong result' if len(by_name) == 1 else 'give wrong results'}"
    # A fault that was not located has the function's own line, which says nothing.
    faults = [f for p in wrong for f in p["findings"] if f["code"] == "wrong_result" and f["source"] != p["source"]]
    if len({frozenset(map(cell_of, group)) for group in by_name.values()}) == 1:
        return [f"{subject} {GridPhrases(points).where(wrong)}{_lines(faults, '; see ')}."]
    return [f"{subject}, at {counted(len(wrong), 'point')} in all{_lines(faults, '; see ')}."]


def _failures(points: Sequence[Record]) -> list[str]:
    failed = [point for point in points if point["status"] == "failed"]
    if not failed:
        return []
    reasons = {point["reason"] for point in failed}
    reason = textwrap.shorten((failed[0]["reason"] or "")[:1000], 160, placeholder=" …").rstrip(".")
    because = f"{': ' if len(reasons) == 1 else ', the first with: '}{reason}" if reason else ""
    return [f"{counted(len(failed), 'point')} failed ({some(grouped(failed, contender), 4)}){because}."]


def _findings(points: Sequence[Record]) -> list[str]:
    """The grave ones, and those that no choice of strategy avoids. The others are named where a strategy loses."""
    # What fits is a plan's own answer, and a failure has its sentence.
    found = [
        (point, finding)
        for point in points
        for finding in point["findings"]
        if not finding["expected"]
        and finding["code"] not in _OF_WRONG_POINTS
        and (finding["code"] != "wont_fit" or point["time"])
    ]
    sharded = {contender(point) for point in points if point["devices"] > 1 and point["collectives"] is not None}
    by_code = grouped(found, lambda pair: pair[1]["code"])
    sentences = []
    for code in sorted(by_code, key=lambda code: (*FINDING_CODES, code).index(code)):
        names = dict.fromkeys(contender(point) for point, _ in by_code[code])
        if code in _GRAVE or sharded <= names.keys():
            lines = _lines([finding for _, finding in by_code[code]], " at ")
            sentences.append(f"{some(names, 4)} {'has' if len(names) == 1 else 'have'} the finding {code}{lines}.")
    return sentences[:_MOST_FINDINGS]


def _lines(findings: list[Finding], lead: str) -> str:
    sources = dict.fromkeys(finding["source"] for finding in findings if finding["source"])
    return lead + some(sources, 3) if sources else ""
