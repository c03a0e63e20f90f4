"""Doing what a finding says, from its printed message alone."""

import re
import warnings

from support.command import write
from support.in_process import opened


def measured(path, folder, size=1024, strategy="jit", **options):
    with opened(path, folder) as measure, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return measure(size, strategy, **options)[strategy]


def pasted(text, finding):
    message, lines = finding["message"], text.splitlines(keepends=True)
    replacements = re.findall(r"replace `([^`]+)`(?: at \S+:(\d+))? with `([^`]+)`", message)
    additions = re.findall(r"`([^`]+)`", message.partition(": write")[2])
    assert replacements or additions, message
    for old, line, new in replacements:
        start = int(line or finding["source"].rpartition(":")[2]) - 1
        rest, count = re.subn(r"\s+".join(map(re.escape, old.split())), new, "".join(lines[start:]), count=1)
        assert count == 1, message
        lines[start:] = rest.splitlines(keepends=True)
    return "\n".join(["".join(lines), "from pipeline import ops", *additions, ""])


def fixed(path, findings, folder, answer="{}", **options):
    """The workload's record with the fixes in it. The reference is `answer`, of the unchanged function's result."""
    text = changed = path.read_text()
    for finding in findings:
        changed = pasted(changed, finding)
    if "def reference" not in text:
        result = answer.format("_before['fn'](*inputs)")
        changed += f"_before = {{}}\nexec({text!r}, _before)\nreference = lambda *inputs: {result}\n"
    return measured(write(folder / path.name, changed), folder / "fixed", **options)
