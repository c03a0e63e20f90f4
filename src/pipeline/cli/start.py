"""The verbs `run`, `plan` and `search`. Each step imports what it needs once the one before has found no mistake."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from pipeline.cli.arguments import CommandLine
from pipeline.launch import warm
from pipeline.wording import printable

if TYPE_CHECKING:
    from pipeline.config.compose import Composed


def verb_run(arguments: CommandLine) -> int:
    return _start("run", arguments)


def verb_plan(arguments: CommandLine) -> int:
    return _start("plan", arguments)


def verb_search(arguments: CommandLine) -> int:
    return _start("search", arguments)


def _start(verb: Literal["run", "plan", "search"], arguments: CommandLine) -> int:
    if not arguments.flags.isdisjoint(("--info", "--shell-completion")):
        from pipeline.cli import hydra_flags

        return (hydra_flags.show_info if "--info" in arguments.flags else hydra_flags.complete)(arguments)
    if "--cfg" in arguments.flags:
        _show_config(_composed(arguments))
        return 0
    with contextlib.ExitStack() as forking:
        forking.enter_context(warm.serving())  # first, since it takes longest
        started, composed = time.time(), _composed(arguments)
        if verb != "search":
            return _sweep(verb, arguments, composed, forking.close)

        from pipeline.cli import search

        return search.begin(composed, started)


def _composed(arguments: CommandLine, *further: str) -> "Composed":
    from pipeline.config.compose import compose

    return compose([*arguments.overrides, *further], arguments.config_dirs, arguments.config_name)


def _show_config(composed: "Composed") -> None:
    from pipeline.config.config_text import config_text

    for note in composed.notes:
        print("#", printable(note.replace("\n", " ")))
    print(config_text(composed.config, ascii_only="utf" not in sys.stdout.encoding.lower()), end="")


def _sweep(
    verb: Literal["run", "plan"], arguments: CommandLine, composed: "Composed", end_forking: Callable[[], None]
) -> int:
    from pipeline.cli import drive
    from pipeline.launch import hardware
    from pipeline.sweep.creation import create_sweep, tracking_uri
    from pipeline.sweep.publishing import Publisher

    cluster, has_work = composed.config.cluster, all(grid.names for grid in composed.config.grids)
    if verb == "run" and has_work and cluster.kind == "slurm" and cluster.gpus_per_node is None:
        # Interpolations may depend on it, and only SLURM knows it.
        known = hardware.resolve(composed.config, planning=False)[0].gpus_per_node
        composed = _composed(arguments, f"cluster.gpus_per_node={known}")
    works_here = not composed.config.detach and (verb == "plan" or cluster.kind == "local")
    with Publisher() as publisher:
        if has_work and works_here:
            publisher.load_mlflow(tracking_uri(composed.config))
        folder, notes = create_sweep(verb, composed)
        if not works_here:
            end_forking()
        return drive.begin(folder, notes, publisher)
