"""The `compare` verb's output and exit status."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from pipeline.analysis.comparison import PointChange, SweepComparison, compare
from pipeline.analysis.comparison.changes import ChangeKind
from pipeline.analysis.phrases import point_name
from pipeline.analysis.selection import grouped
from pipeline.errors import UsageError
from pipeline.results.codes import COLLECTIVE_KINDS, FINDING_CODES
from pipeline.results.records import Results
from pipeline.wording import counted, printable, suggestion

_HEADINGS: dict[ChangeKind, str] = {
    "wrong": "Became wrong",
    "failed": "Now failing",
    "lost": "No longer run or checked",
    "outgrown": "No longer fits",
    "larger": "Larger in memory",
    "chattier": "Chattier",
    "collective": "New collectives",
    "changed": "Outputs changed",
    "untold": "Cannot tell whether outputs changed",
    "slower": "Slower",
    "finding": "New findings",
    "broken": "Wrong or failed on both sides",
    "unjudged": "Changed, but not comparable",
    "removed": "Only in the old sweep",
    "added": "Only in the new sweep",
    "improved": "Improved",
    "faster": "Faster",
}
_HINTS: dict[ChangeKind, str] = {
    "slower": "times from separate jobs drift, so these fail only with fail_on=[slower]",
    "faster": "times from separate jobs drift, so this may be the machine's doing",
    "collective": "by themselves, these fail only if fail_on names their kind",
    "changed": "these fail only with fail_on=[changed]",
    "finding": "these fail only if fail_on names their code",
}
_MOST_HARMLESS_LINES = 20
# These findings only repeat what the point's status or fit already says.
_IMPLIED_BY: dict[str | None, ChangeKind] = {
    "wrong_result": "wrong",
    "replicas_differ": "wrong",
    "wont_fit": "outgrown",
}


def compare_results(old: Results, new: Results, fail_on: Sequence[str], console: Console) -> int:
    """Print what changed. Returns 1 if anything regressed, and else 0."""
    choices = ("slower", "changed", *FINDING_CODES, *COLLECTIVE_KINDS)
    for name in fail_on:
        if name not in choices:
            raise UsageError(printable(f"unknown fail_on entry '{name}'; {suggestion(name, choices)}"))
    comparison = compare(old, new)

    def say(text: str, style: str = "") -> None:
        console.print(Text(printable(text).replace("\n", " "), style), soft_wrap=True)

    say(f"Compared {counted(comparison.matched, 'point')}: {old['sweep']['id']} -> {new['sweep']['id']}", "bold")
    for difference in comparison.differences:
        say(f"  {difference.name}: {difference.old or 'none'} -> {difference.new or 'none'}")
    changes = [*_without_repeats(comparison), *(change for change in comparison.on_request if change.fails(fail_on))]
    sections = grouped(changes, lambda change: (change.fails(fail_on), change.kind))
    for failing, kind in sorted(sections, key=lambda key: (not key[0], list(_HEADINGS).index(key[1]))):
        section = sections[failing, kind]
        shown = section if failing or kind in _HINTS else section[:_MOST_HARMLESS_LINES]
        hint = f"; {_HINTS[kind]}" if kind in _HINTS and not failing else ""
        say("")
        say(f"{_HEADINGS[kind]} ({len(section):,}){hint}", "bold red" if failing else "bold")
        for change in shown:
            say(f"  {point_name(change.point)}: {change.detail}")
        if len(shown) < len(section):
            say(f"  and {len(section) - len(shown):,} more")
    say("")
    if comparison.same_values:
        say(f"The outputs are as they were, but for rounding, at {counted(comparison.same_values, 'point')}.")
    for note in comparison.notes:
        say(note, "yellow")
    if regressions := [change for change in changes if change.fails(fail_on)]:
        points = counted(len({change.point["id"] for change in regressions}), "point")
        say(f"Failed: {counted(len(regressions), 'regression')} at {points}.", "bold red")
        return 1
    if changed := sections.get((False, "changed")):
        say(f"Passed, but outputs changed at {counted(len(changed), 'point')}.", "bold yellow")
    else:
        say("Passed: no regression.", "bold green")
    return 0


def _without_repeats(comparison: SweepComparison) -> list[PointChange]:
    reported = {(change.point["id"], change.kind) for change in comparison.changes}
    return [
        change for change in comparison.changes if (change.point["id"], _IMPLIED_BY.get(change.code)) not in reported
    ]
