"""A sweep as a run: the verdict, the report and where the numbers came from."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pipeline.analysis.verdict import sweep_caveats, verdict
from pipeline.report.tracking import markdown
from pipeline.report.tracking.layout import Layout
from pipeline.report.tracking.points import problem_of
from pipeline.report.tracking.runs import COLOUR, DESCRIPTION, KIND, LAYOUT, ORDER, WantedRun
from pipeline.report.tracking.uris import redacted
from pipeline.report.tracking.views import route
from pipeline.sweep.records import Results
from pipeline.wording import counted

_FILES = ("report.html", "results.json", "results.csv", "config.yaml")


def parent_run(results: Results, layout: Layout, uri: str) -> WantedRun:
    """Without its description and artifacts, which come last."""
    sweep = results["sweep"]
    params = {"command": sweep["command"], "verb": sweep["verb"], "commit": sweep["commit"] or ""}
    params |= {f"version.{name}": version for name, version in sweep["versions"].items()}
    # Tags, since they change as points end and a param cannot.
    tags = {f"hardware.{name}": _plain(value) for name, value in sweep["hardware"].items() if value not in (None, [])}
    tags |= {"xla_flags": json.dumps(sweep["xla_flags"])} if sweep["xla_flags"] else {}
    tags |= {"mlflow.source.git.commit": sweep["commit"]} if sweep["commit"] else {}
    tags |= {KIND: "sweep", "status": _tally(results), ORDER: "0", COLOUR: "#999999", LAYOUT: layout.to_json()}
    pending = any(record["status"] == "pending" for record in results["points"])
    return WantedRun(
        "sweep",
        f"Verdict: {sweep['name']}",
        "SCHEDULED" if pending else "FINISHED",
        {name: redacted(value, uri) for name, value in params.items() if value},
        tags,
    )


def parent_description(
    results: Results, layout: Layout, experiment_id: str, run_id: str, report: bool
) -> dict[str, str]:
    """The UI folds it after three lines, so the tally and the links come first."""
    links = {"Report": f"#/experiments/{experiment_id}/runs/{run_id}/artifacts/report.html"} if report else {}
    links |= {view.capitalize(): route(experiment_id, layout.sweep_id, view) for view in layout.views}
    head = f"**{counted(len(results['points']), 'point')}: {_tally(results)}.** "
    paragraphs = [head + " · ".join(f"[{label}]({target})" for label, target in links.items())]
    for workload, sentences in verdict(results).items():
        paragraphs.append(f"**{markdown.text(workload)}:** {markdown.text(' '.join(sentences), 3000)}")
    return {DESCRIPTION: markdown.description([*paragraphs, *sweep_caveats(results)])}


def parent_artifacts(folder: Path, uri: str) -> dict[str, bytes | Path]:
    return dict(_files(folder, uri))


def _files(folder: Path, uri: str) -> Iterator[tuple[str, bytes | Path]]:
    for name in _FILES:
        if (folder / name).is_file():
            # The command and the config can hold the tracking URI, and others may read this server.
            text = (folder / name).read_bytes().decode(errors="surrogateescape")
            hidden = redacted(text, uri)
            yield name, folder / name if hidden == text else hidden.encode(errors="surrogateescape")
    for plot in sorted((folder / "plots").glob("[!.]*.svg")):
        yield f"plots/{plot.name}", plot


def _tally(results: Results) -> str:
    counts = Counter(problem_of(record) or record["status"] for record in results["points"])
    return ", ".join(f"{count:,} {state.replace('does not fit', 'too big')}" for state, count in counts.most_common())


def _plain(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
