"""A sweep as a run: the verdict, the report and where the numbers came from."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import yaml

from pipeline.analysis.verdict import sweep_caveats, verdict
from pipeline.privacy import public_config, without_passwords
from pipeline.results.records import Results
from pipeline.results.searches import LAYOUTS
from pipeline.tracking import markdown
from pipeline.tracking.outline import Outline
from pipeline.tracking.point_runs import problem_of
from pipeline.tracking.runs import COLOUR, DESCRIPTION, KIND, LAYOUT, NOTE, ORDER, SWEEP_LABEL, WantedRun, sweep_label
from pipeline.tracking.views import ALL_SWEEPS, route, scaling_views
from pipeline.wording import counted

_FILES = ("report.html", "results.json", "results.csv", "config.yaml")


def parent_run(results: Results, outline: Outline, uri: str) -> WantedRun:
    """Without its description and artifacts, which come last."""
    sweep = results["sweep"]
    params = {"command": sweep["command"], "verb": sweep["verb"], "commit": sweep["commit"] or ""}
    params |= {f"version.{name}": version for name, version in sweep["versions"].items()}
    # Tags, since they change as points end and a param cannot.
    tags = {f"hardware.{name}": _plain(value) for name, value in sweep["hardware"].items() if value not in (None, [])}
    tags |= {"xla_flags": json.dumps(sweep["xla_flags"])} if sweep["xla_flags"] else {}
    tags |= {"mlflow.source.git.commit": sweep["commit"]} if sweep["commit"] else {}
    tags |= {
        KIND: "sweep",
        SWEEP_LABEL: sweep_label(sweep),
        "status": _tally(results),
        ORDER: "0",
        COLOUR: "#999999",
        LAYOUT: outline.to_json(),
    }
    pending = any(record["status"] == "pending" for record in results["points"])
    is_bad = any(record["status"] in ("wrong", "failed") for record in results["points"])
    return WantedRun(
        "sweep",
        f"Verdict {sweep['created'][11:19]}: {sweep['name']}",
        "SCHEDULED" if pending else "FAILED" if is_bad else "FINISHED",
        {name: without_passwords(value, uri) for name, value in params.items() if value},
        tags,
    )


def parent_words(results: Results, outline: Outline, experiment_id: str, run_id: str, report: bool) -> dict[str, str]:
    """The UI folds a description after three lines, so the tally and the links come first."""
    # Not the artifact's page, whose frame is narrow and has no use for the report's own links.
    links = {"Report": f"get-artifact?path=report.html&run_uuid={run_id}"} if report else {}
    links |= {view.capitalize(): route(experiment_id, outline.sweep_id, view) for view in outline.columns}
    links["All sweeps"] = route(experiment_id, outline.sweep_id, ALL_SWEEPS)
    for view, charts in scaling_views(outline).items():
        label = markdown.text(charts.heading).replace("[", "(").replace("]", ")")
        links[f"Scaling of {label}"] = route(experiment_id, outline.sweep_id, view)
    head = f"**{counted(len(results['points']), 'point')}: {_tally(results)}.** "
    paragraphs = [head + " · ".join(f"[{label}]({target})" for label, target in links.items())]
    verdicts = _worst_first(results)
    for workload, sentences in verdicts.items():
        paragraphs.append(f"**{markdown.text(workload)}:** {markdown.text(' '.join(sentences), 3000)}")
    headlines = [f"{f'{workload}: ' * (len(verdicts) > 1)}{sentences[0]}" for workload, sentences in verdicts.items()]
    description = markdown.description([*paragraphs, *sweep_caveats(results)])
    return {DESCRIPTION: description} | ({NOTE: " ".join(headlines)} if headlines else {})


def _worst_first(results: Results) -> dict[str, list[str]]:
    troubled = {record["workload"] for record in results["points"] if problem_of(record)}
    return dict(sorted(verdict(results).items(), key=lambda item: item[0] not in troubled))


def parent_artifacts(results: Results, folder: Path, uri: str) -> dict[str, bytes | Path]:
    layouts = {file for point in results["points"] if point["layout"] and (file := point["layout"]["file"])}
    return dict(_files([*_FILES, *sorted(layouts | {LAYOUTS} if layouts else ())], folder, uri))


def _files(names: list[str], folder: Path, uri: str) -> Iterator[tuple[str, bytes | Path]]:
    for name in names:
        if (folder / name).is_file():
            # The command and the config can hold the tracking URI, and others may read this server.
            text = (folder / name).read_bytes().decode(errors="surrogateescape")
            hidden = without_passwords(_public_yaml(text) if name == "config.yaml" else text, uri)
            yield name, folder / name if hidden == text else hidden.encode(errors="surrogateescape")
    for plot in sorted((folder / "plots").glob("[!.]*.svg")):
        yield f"plots/{plot.name}", plot


def _public_yaml(text: str) -> str:
    """The first release wrote the values of `cluster.env` into this file."""
    config = yaml.safe_load(text)
    shown = public_config(config) if isinstance(config, dict) else config
    return text if shown == config else yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)


def _tally(results: Results) -> str:
    counts = Counter(problem_of(record) or record["status"] for record in results["points"])
    ranked = sorted(counts.most_common(), key=lambda pair: pair[0] not in ("wrong", "failed"))  # a column cuts it short
    return ", ".join(f"{count:,} {state.replace('does not fit', 'too big')}" for state, count in ranked)


def _plain(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
