"""From the sweep folder to `results.json` and the files beside it."""

import functools
from pathlib import Path

from pipeline.analysis.seeking import stepping_stones
from pipeline.analysis.selection import device_kinds
from pipeline.findings import diagnose
from pipeline.privacy import public_sweep
from pipeline.report.table import results_csv
from pipeline.results.files import write_atomically, write_json
from pipeline.results.folder import Manifest, SweepFolder
from pipeline.results.records import FORMAT, Record, Results


def assemble(folder: SweepFolder) -> Results:
    """The records as the workers wrote them, with what is derived from them."""
    source_line = functools.cache(folder.source_line)
    records = [diagnose(record, functools.partial(source_line, record["workload"])) for record in folder.records()]
    if folder.manifest.planning:
        _mark_as_planned(records, folder.manifest)
    sweep = public_sweep(folder.manifest.sweep, folder.manifest.secrets)
    sweep["hardware"]["devices"] = device_kinds(records)
    return Results(format=FORMAT, sweep=sweep, points=records)


def _mark_as_planned(records: list[Record], manifest: Manifest) -> None:
    """That a size beyond the answer does not fit is no finding, and the answer has the others."""
    passed = stepping_stones(records)
    for record, point in zip(records, manifest.points, strict=True):
        record["command"] = manifest.secrets.public(point.script.command, "script") if point.script else None
        record["findings"] = [] if record["id"] in passed else record["findings"]


def write_tables(results: Results, folder: Path) -> None:
    write_json(folder / "results.json", results)
    write_atomically(folder / "results.csv", results_csv(results))
