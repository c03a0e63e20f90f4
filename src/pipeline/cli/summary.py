"""A sweep's results in the terminal: the verdict, the table, what went wrong, and the findings."""

from collections import defaultdict
from pathlib import Path

from rich.text import Text

from pipeline.analysis.diagnoses import diagnosis_lines
from pipeline.analysis.digest import distinct_findings
from pipeline.analysis.phrases import point_name, some, step_sentence
from pipeline.analysis.seeking import best_layout, stepping_stones
from pipeline.analysis.selection import by_workload, contender, grouped
from pipeline.analysis.verdict import sweep_caveats, verdict
from pipeline.analysis.verdict.choice import COMMAND_LEAD
from pipeline.cli.table import STATUS_STYLES, show_rows, show_table
from pipeline.cli.terminal import Options, console, say, say_hanging, shown
from pipeline.report.details import details, featured
from pipeline.results.axes import Axes
from pipeline.results.points import SCRIPT_STAGE
from pipeline.results.records import Record, Results
from pipeline.wording import counted, listed, printable

_STYLES = {"title": "bold yellow", "place": "dim", "removed": "red", "added": "green"}
_MOST_FINDINGS, _MOST_REASONS = 4, 30
_TRACEBACK_LINES = 12
_OUTPUT_LINES = 40
_DETAIL_ROWS = 6
_CODE_LINES = 80
_FEW_WORKLOADS = 3
_WIDEST_PATH = 40


def show_points(results: Results, folder: Path) -> None:
    show_table(results)
    show_steps(results)
    show_layouts(results)
    show_reasons(results, folder)
    show_findings(results)
    if Options.details:
        show_details(results)


def show_steps(results: Results) -> None:
    for workload, points in by_workload(results["points"]).items():
        steps = grouped((point for point in points if point["step"]), step_sentence)
        if steps:
            say()
        for sentence, alike in steps.items():
            say(f"{workload if len(alike) == len(points) else some(map(point_name, alike), 3)}: {sentence}")


def show_layouts(results: Results) -> None:
    found = [f"{point['strategy']}: {point['layout']['sentence']}" for point in results["points"] if point["layout"]]
    for line in [""] * bool(found) + found:
        say(line)
    if (best := best_layout(results["points"])) and best["layout"] and (code := best["layout"]["code"]):
        say()
        say(f"{point_name(best)}, in plain JAX:", "bold")
        lines = code.split("\n")
        if len(lines) > _CODE_LINES:
            lines[_CODE_LINES // 2 : -_CODE_LINES // 2] = [
                f"... {len(lines) - _CODE_LINES:,} more lines in report.html"
            ]
        for line in lines:
            say(line, indent=2, wrap=False)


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
        say(f"{status}: {Axes.of(records[0])}{more}", STATUS_STYLES.get(status, "bold"))
        say(reason, indent=2)
        failure = records[0]["failure"]
        if failure and failure["traceback"]:
            is_output = failure["stage"] == SCRIPT_STAGE
            if is_output:
                say("The script's own output:", indent=2)
            lines = failure["traceback"].splitlines()[-(_OUTPUT_LINES if is_output else _TRACEBACK_LINES) :]
            console.print(Text(printable("\n".join(f"    {line}" for line in lines)), "dim"))
        if failure and failure["log"]:
            say(f"log: {shown(folder / failure['log'])}", indent=2)
    if len(groups) > _MOST_REASONS:
        say(f"{counted(len(groups) - _MOST_REASONS, 'more reason')} are in results.csv.")


def show_findings(results: Results) -> None:
    found = distinct_findings(results["points"])
    unexpected = [each for each in found if not each.finding["expected"]]
    most = len(unexpected) if Options.details else _MOST_FINDINGS
    for each in unexpected[:most]:
        names, texts = sorted(set(map(contender, each.points))), each.example["source_lines"] or {}
        where = f"{each.example['workload']} ({some(names)}, {counted(len(each.points), 'point')})"
        say()
        for kind, lead, text in diagnosis_lines(each.finding, texts, where if len(results["points"]) > 1 else ""):
            is_fault = kind == "title" and each.finding["code"] == "wrong_result"
            style = "bold red" if is_fault else _STYLES.get(kind, "")
            say_hanging(lead, text, style, wrap=kind not in ("source", "removed", "added"))
    if rest := [each.finding for each in unexpected[most:]]:
        places = dict.fromkeys(" at ".join(filter(None, [finding["code"], finding["source"]])) for finding in rest)
        say()
        say(f"{counted(len(rest), 'more finding')}, in report.html and with --details: {some(places, 6)}.", "yellow")
    expected = (each for each in found if each.finding["expected"])
    for (workload, code), group in grouped(expected, lambda f: (f.example["workload"], f.finding["code"])).items():
        strategies = sorted({strategy for each in group for strategy in each.strategies})
        sources = some(filter(None, (each.finding["source"] for each in group)), 3)
        say(f"{code}, expected ({workload}: {listed(strategies)}){f' at {sources}' if sources else ''}", "dim")


def show_details(results: Results) -> None:
    """Of a few points. The report and MLflow have the others."""
    passed = stepping_stones(results["points"])
    workloads = by_workload(point for point in results["points"] if point["id"] not in passed)
    for points in workloads.values():
        for point in featured(points)[0 if len(workloads) <= _FEW_WORKLOADS else -1 :]:
            if tables := details(point, _DETAIL_ROWS):
                say()
                say(point_name(point), "bold")
            for table in tables:
                say(f"{table.title}:", indent=2)
                show_rows(table.headings, [list(map(_shortened, row)) for row in table.rows], table.left, indent=4)
                if table.note:
                    say(table.note, "dim", indent=4)


def _shortened(cell: str) -> str:
    """A long path or scope loses its first names, which say the least."""
    names = cell.split("/")
    if len(cell) <= _WIDEST_PATH or len(names) == 1 or " " in cell:
        return cell
    endings = ("/".join(["…", *names[start:]]) for start in range(1, len(names)))
    return next((ending for ending in endings if len(ending) <= _WIDEST_PATH), f"…/{names[-1]}")


def show_verdict(results: Results) -> None:
    say()
    for workload, sentences in verdict(results).items():
        say(workload, "bold")
        for sentence in sentences:
            say(sentence, indent=2, wrap=not sentence.startswith(COMMAND_LEAD))
    for sentence in sweep_caveats(results):
        say(sentence, "dim")
