"""A workload's text taken to its record, and its printed remedy applied."""

import json
from pathlib import Path

from support.in_process import opened

TESTS = Path(__file__).parents[1]
REPORTS = json.loads((TESTS / "diagnoses" / "expected.json").read_text())


def measured(text, folder, strategy="jit", size=64, **options):
    folder.mkdir(exist_ok=True)
    (folder / "w.py").write_text(text)
    with opened(folder / "w.py", folder / "copies") as measure:
        return measure(size, strategy, **options)[strategy]


def finding(record, code="wrong_result"):
    (found,) = [finding for finding in record["findings"] if finding["code"] == code]
    return found


def remedied(text, record, by_hand=None):
    """With the edits that the finding prints, or with its code put in by hand."""
    if by_hand:
        old, new = by_hand
        assert old in text
        return text.replace(old, new.replace("{}", finding(record)["remedy"] or ""))
    edits = [edit for fault in record["location"]["faults"] for edit in fault["edits"]]
    assert edits
    lines = text.splitlines(keepends=True)
    for edit in edits:
        assert f"replace `{edit['old']}` with `{edit['new']}`" in finding(record)["message"]
        number = int(edit["source"].partition(":")[2]) - 1
        assert edit["old"] in lines[number]
        lines[number] = lines[number].replace(edit["old"], edit["new"])
    return "".join(lines)
