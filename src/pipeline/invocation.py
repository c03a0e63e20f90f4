"""How this command was typed, so that the commands that it prints work in the same shell."""

import sys
from pathlib import Path

AS_MODULE = "python -m pipeline"
AS_TOOL = "shardsweep"


def program() -> str:
    return AS_TOOL if Path(sys.argv[0]).name == AS_TOOL else AS_MODULE
