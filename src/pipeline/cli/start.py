"""The verbs `run` and `plan`. Each step imports what it needs only once the one before has found no mistake."""

import sys
from typing import Literal

from pipeline.cli.arguments import Arguments
from pipeline.sweep.compose import compose
from pipeline.sweep.config_text import config_text
from pipeline.wording import printable


def verb_run(arguments: Arguments) -> int:
    return _start("run", arguments)


def verb_plan(arguments: Arguments) -> int:
    return _start("plan", arguments)


def _start(verb: Literal["run", "plan"], arguments: Arguments) -> int:
    composed = compose(arguments.overrides, arguments.config_dirs, arguments.config_name)
    if "--cfg" in arguments.flags:
        for note in composed.notes:
            print("#", printable(note.replace("\n", " ")))
        print(config_text(composed.config, ascii_only="utf" not in sys.stdout.encoding.lower()), end="")
        return 0

    from pipeline.cli.creation import create_sweep

    folder, notes = create_sweep(verb, composed)

    from pipeline.cli import drive

    return drive.begin(folder, notes)
