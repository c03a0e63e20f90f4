"""The verb `search`."""

import functools
import shlex
import signal
import time

from pipeline.analysis.seeking import stepping_stones
from pipeline.analysis.seeking.sizes import MOST_PLANS
from pipeline.cli import finish
from pipeline.cli.drive import about_scripts
from pipeline.cli.terminal import say, shown
from pipeline.config.compose import Composed
from pipeline.errors import UsageError
from pipeline.invocation import program
from pipeline.results.folder import SweepFolder
from pipeline.results.records import Record
from pipeline.sweep.creation import create_sweep
from pipeline.sweep.searching import Cell, cells_of, next_cell, search_cell, settle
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
    interrupted, rounds = False, [[cell] for cell in cells]
    end = None if config.search.budget_s is None else started + config.search.budget_s
    try:
        for done, searched in enumerate(rounds):
            _search_rounds(folder, searched, _share(end, len(rounds) - done))
    except KeyboardInterrupt:
        interrupted = True
    if interrupted and not folder.recorded_ids():
        folder.discard()
        say("\nInterrupted before any layout was found.", "bold")
        return 128 + signal.SIGINT
    settle(folder, [cell for searched in rounds for cell in searched])
    if interrupted:
        say("\nInterrupted. What was found is kept.", "bold")
    status = finish.conclude(folder)
    _say_how_to_run(folder.records(), folder)
    return status or (finish.PENDING if interrupted else 0)


def _search_rounds(folder: SweepFolder, searched: list[Cell], deadline: float | None) -> None:
    """The one cell of `searched`, and those that `size=max` or `devices=min` add to it."""
    for done, cell in enumerate(searched):
        say(f"{_place(cell)}:")
        own_deadline = _share(deadline, max(1, MOST_PLANS - done) if cell.point.sought else 1)
        search_cell(folder, cell, own_deadline, functools.partial(say, style="dim", indent=2))
        if cell.point.sought and (deadline is None or time.time() < deadline):
            searched += filter(None, [next_cell(folder, searched)])


def _share(deadline: float | None, parts: int) -> float | None:
    """The end of the first of as many equal parts of the time that is left."""
    return None if deadline is None else time.time() + (deadline - time.time()) / parts


def _place(cell: Cell) -> str:
    return str(cell.point).replace(f"{cell.point.workload} jit", cell.point.workload, 1).replace(" processes=1", "")


def _say_how_to_run(records: list[Record], folder: SweepFolder) -> None:
    by_file: dict[str, list[Record]] = {}
    passed = stepping_stones(records)
    for record in (record for record in records if record["id"] not in passed):
        if (layout := record["layout"]) and layout["file"] and not record["step"]:
            by_file.setdefault(layout["file"], []).append(record)
    for name, (first, *rest) in by_file.items():
        words = [f"workload={shown(folder.path / name)}", f"devices={first['devices']}", f"size={first['size']}"]
        words.append(f"strategy={','.join(record['strategy'] for record in (first, *rest))}")
        say(f"To run, check and time {counted(1 + len(rest), 'layout')}: {program()} {shlex.join(words)}")
