"""report.html, one file that opens offline, and its charts as files of their own."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from pipeline.analysis.diagnoses import diff_of
from pipeline.analysis.digest import distinct_findings
from pipeline.analysis.phrases import place_name, some, step_sentence
from pipeline.analysis.seeking import best_layout
from pipeline.analysis.selection import by_workload, contender, device_kinds, global_size, grouped, min_difference
from pipeline.analysis.verdict import sweep_caveats, verdict
from pipeline.analysis.verdict.choice import COMMAND_LEAD
from pipeline.report.annotated import AnnotatedSource, annotated
from pipeline.report.charts import workload_charts
from pipeline.report.colours import Style, point_styles
from pipeline.report.details import Table, details, explained
from pipeline.report.drawing import svgs_of
from pipeline.report.layouts import MOST_LAYOUTS, LayoutView, layouts
from pipeline.report.provenance import config_text, provenance
from pipeline.report.rows import Listing, listing
from pipeline.report.shapes import Chart
from pipeline.results.files import names_in, write_atomically
from pipeline.results.points import SCRIPT_STAGE
from pipeline.results.records import Record, Results, fits
from pipeline.wording import counted, printable

MOST_CHARTED_WORKLOADS = 16
MOST_CARDS = 40
MOST_EXPLAINED = 16
_DETAIL_ROWS = 12

Mapper = Callable[..., Iterable[list[str]]]  # `map`, or that of a pool of processes


@dataclass(frozen=True)
class Plot:
    chart: Chart
    svgs: dict[str, Markup]  # a file name for each panel


@dataclass(frozen=True)
class Section:
    workload: str
    anchor: str
    verdict: list[str]
    best_layout: Record | None
    illustrated: bool
    timed: bool
    plots: list[Plot]
    layouts: list[LayoutView]
    listing: Listing
    details: list[tuple[Record, list[Table], AnnotatedSource | None]]
    unexplained: int


def write_report(results: Results, folder: Path, mapping: Mapper = map) -> None:
    """Write folder/report.html and folder/plots/NAME.svg. Equal results give equal bytes."""
    points, styles, sentences = results["points"], point_styles(results), verdict(results)
    sections = [
        _section(group, sentences[workload], styles, min_difference(results), index < MOST_CHARTED_WORKLOADS, mapping)
        for index, (workload, group) in enumerate(by_workload(points).items())
    ]
    page = _template().render(
        sweep=results["sweep"],
        kind="search" if any(point["layout"] for point in points) else results["sweep"]["verb"],
        total=len(points),
        hardware=some(device_kinds(points)),
        statuses=Counter(point["status"] for point in points),
        too_large=sum(fits(point) is False for point in points),
        sections=sections,
        caveats=sweep_caveats(results),
        problems=_problems(points),
        # A wrong result has its card among the problems.
        findings=[each for each in distinct_findings(points) if each.finding["code"] != "wrong_result"],
        styles=styles,
        provenance=provenance(results),
        config=config_text(results),
    )
    plots = {name: svg for section in sections for plot in section.plots for name, svg in plot.svgs.items()}
    # A report can be rebuilt from the records, so it need not wait for the disk.
    for name, svg in plots.items():
        write_atomically(folder / "plots" / name, svg, durable=False)
    write_atomically(folder / "report.html", page, durable=False)
    for name in names_in(folder / "plots") - plots.keys():
        if name.endswith(".svg"):
            (folder / "plots" / name).unlink(missing_ok=True)


def _section(
    points: list[Record],
    sentences: list[str],
    styles: dict[str, Style],
    difference: float,
    illustrated: bool,
    mapping: Mapper,
) -> Section:
    workload = points[0]["workload"]
    slug = _slug(workload)
    charts = workload_charts(points, styles) if illustrated else []
    drawn = zip(charts, mapping(svgs_of, charts, itertools.repeat(workload)), strict=True)
    plots = [_plot(chart, svgs, f"{slug}-{chart.name}") for chart, svgs in drawn]
    pictures = layouts(points) if illustrated else []
    timed, table = any(point["time"] for point in points), listing(points, difference)
    ordered = explained(points)
    tables = [(p, found, annotated(p)) for p in ordered[:MOST_EXPLAINED] if (found := details(p, _DETAIL_ROWS))]
    return Section(
        workload,
        f"workload-{slug}",
        sentences,
        best_layout(points),
        illustrated,
        timed,
        plots,
        pictures,
        table,
        tables,
        len(ordered[MOST_EXPLAINED:]),
    )


def _plot(chart: Chart, svgs: list[str], stem: str) -> Plot:
    panels = enumerate(svgs, 1)
    return Plot(chart, {f"{stem}{f'-{number}' * (number > 1)}.svg": Markup(svg) for number, svg in panels})


def _slug(workload: str) -> str:
    """A name that is safe, and distinct even on a file system that ignores case."""
    plain = re.sub(r"[^a-z0-9_]+", "_", workload.lower())[:40]
    return plain if plain == workload else f"{plain}-{hashlib.sha256(ascii(workload).encode()).hexdigest()[:8]}"


def _problems(points: Sequence[Record]) -> list[list[Record]]:
    """Wrong and failed points, largest first in groups whose reasons differ only in their numbers."""
    broken = [point for point in points if point["status"] in ("wrong", "failed")]
    broken.sort(key=lambda point: (point["status"] != "wrong", -global_size(point), -point["devices"]))
    groups = grouped(
        broken,
        lambda p: (p["workload"], p["status"], _fault(p), re.sub(r"\d[\d.,]*(e[-+]\d+)?", "", p["reason"] or "")),
    )
    return list(groups.values())


def _fault(point: Record) -> str | None:
    return next((finding["source"] for finding in point["findings"] if finding["code"] == "wrong_result"), None)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, contender=contender, place_name=place_name, some=some)
    environment.filters.update(grouped_digits="{:,}".format, step_sentence=step_sentence, prose=_prose, diff_of=diff_of)
    environment.globals.update(MOST_CARDS=MOST_CARDS, MOST_LAYOUTS=MOST_LAYOUTS, MOST_CHARTED=MOST_CHARTED_WORKLOADS)
    environment.globals.update(COMMAND_LEAD=COMMAND_LEAD, SCRIPT_STAGE=SCRIPT_STAGE)
    return environment.get_template("report.html")


def _prose(text: str) -> Markup:
    """What stands between backticks is code."""
    pieces = re.split(r"`([^`\n]+)`", printable(text.expandtabs(4)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if n % 2 else piece for n, piece in enumerate(pieces))


def _as_text(value: object) -> object:
    """Escaping stops markup; this also spells out control characters, such as those that reverse text."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return printable(value.expandtabs(4))
    return value
