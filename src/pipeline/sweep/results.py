"""From the sweep folder to `results.json` and the files beside it."""

import functools
from pathlib import Path

from pipeline.analysis.selection import device_kinds
from pipeline.findings import diagnose
from pipeline.privacy import public_sweep
from pipeline.report.table import results_csv
from pipeline.results.files import write_atomically, write_json
from pipeline.results.folder import SweepFolder
from pipeline.results.records import FORMAT, Results


def assemble(folder: SweepFolder) -> Results:
    """The records as the workers wrote them, with what is derived from them."""
    source_line = functools.cache(folder.source_line)
    records = [diagnose(record, functools.partial(source_line, record["workload"])) for record in folder.records()]
    sweep = public_sweep(folder.manifest.sweep, folder.manifest.secrets)
    sweep["hardware"]["devices"] = device_kinds(records)
    return Results(format=FORMAT, sweep=sweep, points=records)


def write_tables(results: Results, folder: Path) -> None:
    write_json(folder / "results.json", results)
    write_atomically(folder / "results.csv", results_csv(results))
