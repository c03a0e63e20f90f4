"""From the sweep folder to `results.json` and the files beside it."""

import functools
import json
from pathlib import Path

from pipeline.analysis.bandwidth import bandwidth
from pipeline.analysis.findings import findings
from pipeline.analysis.points import device_kinds
from pipeline.report.table import results_csv
from pipeline.sweep.files import write_atomically, write_json
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.provenance import without_passwords
from pipeline.sweep.records import FORMAT, Results, SweepInfo


def assemble(folder: SweepFolder) -> Results:
    """The records as the workers wrote them, with what is derived from them."""
    records = folder.records()
    source_line = functools.cache(folder.source_line)
    for record in records:
        record["findings"] = findings(record, functools.partial(source_line, record["workload"]))
        record["bandwidth"] = bandwidth(record)
    sweep: SweepInfo = json.loads(without_passwords(json.dumps(folder.manifest.sweep)))
    sweep["hardware"]["devices"] = device_kinds(records)
    return Results(format=FORMAT, sweep=sweep, points=records)


def write_tables(results: Results, folder: Path) -> None:
    write_json(folder / "results.json", results)
    write_atomically(folder / "results.csv", results_csv(results))
