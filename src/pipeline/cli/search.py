"""The verb `search`."""

import functools
import shlex
import signal
import time

from pipeline.cli import finish
from pipeline.cli.drive import about_scripts
from pipeline.cli.terminal import say, shown
from pipeline.config.compose import Composed
from pipeline.errors import UsageError
from pipeline.results.folder import SweepFolder
from pipeline.results.records import Record
from pipeline.sweep.creation import create_sweep
from pipeline.sweep.searching import Cell, cells_of, search_cell, settle
from pipeline.wording import counted


def begin(composed: Composed, started: float) -> int:
    if composed.config.detach:
        raise UsageError("detach=true is for `run` and `plan`; a search stays attached, and search.budget_s bounds it.")
    folder, notes = create_sweep("plan", composed)  # to every reader it is one
    config, cells = folder.manifest.config, cells_of(folder)
    say(f"Searching layouts for {config.target.name}, in {shown(folder.path)}", "bold")
    for note in notes:
        say(note)
    if any(cell.point.script for cell in cells):
        say(about_scripts(planning=True))
    interrupted = False
    try:
        for done, cell in enumerate(cells):
            say(f"{_place(cell)}:")
            now, budget_s = time.time(), config.search.budget_s
            deadline = None if budget_s is None else now + (started + budget_s - now) / (len(cells) - done)
            search_cell(folder, cell, deadline, functools.partial(say, style="dim", indent=2))
    except KeyboardInterrupt:
        interrupted = True
    if interrupted and not folder.recorded_ids():
        folder.discard()
        say("\nInterrupted before any layout was found.", "bold")
        return 128 + signal.SIGINT
    settle(folder, cells)
    if interrupted:
        say("\nInterrupted. What was found is kept.", "bold")
    status = finish.conclude(folder)
    _say_how_to_run(folder.records(), folder)
    return status or (finish.PENDING if interrupted else 0)


def _place(cell: Cell) -> str:
    return str(cell.point).replace(f"{cell.point.workload} jit", cell.point.workload, 1).replace(" processes=1", "")


def _say_how_to_run(records: list[Record], folder: SweepFolder) -> None:
    by_file: dict[str, list[Record]] = {}
    for record in records:
        if (layout := record["layout"]) and layout["file"] and not record["step"]:
            by_file.setdefault(layout["file"], []).append(record)
    for name, (first, *rest) in by_file.items():
        words = [f"workload={shown(folder.path / name)}", f"devices={first['devices']}", f"size={first['size']}"]
        words.append(f"strategy={','.join(record['strategy'] for record in (first, *rest))}")
        say(f"To run, check and time {counted(1 + len(rest), 'layout')}: python -m pipeline {shlex.join(words)}")
