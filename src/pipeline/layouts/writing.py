"""The text of `layouts.py`."""

import json
import pprint
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline import resources
from pipeline.layouts.searching import Found
from pipeline.privacy import HIDDEN, Secrets
from pipeline.results.points import Point, WorkloadInfo
from pipeline.wording import counted, format_bytes, format_seconds, printable

_WIDTH = 120
_HEAD = '''\
"""Layouts that `search` found, best first. This file is a workload, with each of them as a strategy.

In your own program: step = LAYOUTS["found_1"].apply(fn)
"""

from pipeline.layouts import Layout, with_layouts
'''
_HEAD_OF_A_SCRIPT = '''\
"""Layouts that `search` found for a script's step, best first: step = LAYOUTS["found_1"].apply(fn)"""

from pipeline.layouts import Layout
'''


def layouts_text(best: Sequence[Found], point: Point, info: WorkloadInfo, target: str, secrets: Secrets) -> str:
    path = Path(info.path)
    place = f"For {counted(point.devices, f'{target} device')}{f' at size {point.size}' if point.size else ''}."
    head = _HEAD_OF_A_SCRIPT if info.is_script else _HEAD
    lines = [head, *_comment(f"{place} A dimension is INPUT:AXIS, and stands for all that must be sharded like it.", 0)]
    lines.append("LAYOUTS = {")
    for rank, found in enumerate(best, 1):
        time = f"{format_seconds(found.seconds)} predicted, " if found.record["predicted"] else ""
        lines += _comment(f"{time}{format_bytes(found.need)}: {found.sentence}", 4)
        lines.append(f'    "found_{rank}": Layout(')
        lines += [
            f"        {name}={_literal(value)},"
            for name, value in vars(found.layout).items()
            if value or (value == {} and name == "as_written")
        ]
        lines.append("    ),")
    if info.is_script:
        return "\n".join([*lines, "}", ""])
    lines += ["}", "", f"MESH = {_literal(info.mesh)}", *(["X64 = True"] if info.x64 else [])]
    arguments = [_literal(path.stem if path.parent == resources.JOBS else str(path)), "LAYOUTS"]
    if point.arguments:
        if (public := secrets.public(point.arguments)) != point.arguments:
            lines.append(f"# {HIDDEN} stands for a secret; give it again as params.NAME=VALUE.")
        lines.append(f"PARAMS = {pprint.pformat(public, width=_WIDTH - 9, sort_dicts=False)}")
        arguments.append("**PARAMS")
    return "\n".join([*lines, f"build = with_layouts({', '.join(arguments)})", ""])


def _comment(text: str, indent: int) -> list[str]:
    start = " " * indent + "# "
    return textwrap.wrap(printable(text), _WIDTH, initial_indent=start, subsequent_indent=start)


def _literal(value: object) -> str:
    """Text and whole numbers are written alike in JSON and in Python."""
    if isinstance(value, tuple | bool):
        return repr(value)
    if isinstance(value, list):  # a spec may hold None
        return f"[{', '.join('None' if each is None else _literal(each) for each in value)}]"
    pairs = value.items() if isinstance(value, Mapping) else ()
    text = ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in pairs)
    text = f"{{{text}}}" if isinstance(value, Mapping) else json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping) and len(text) > _WIDTH - 20:
        entries = "".join(f"            {_literal(key)}: {_literal(each)},\n" for key, each in value.items())
        return f"{{\n{entries}        }}"
    return text
