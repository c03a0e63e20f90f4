"""An output holds NaN or infinity on one device too."""

from collections.abc import Iterator

from pipeline.findings.diagnosis import Diagnosis, subject
from pipeline.findings.rules.wrong_result import operation_in_words
from pipeline.results.location import NotFinite
from pipeline.results.records import Record
from pipeline.wording import counted, first_few


def detect(record: Record) -> Iterator[Diagnosis]:
    if not (found := record["not_finite"]):
        return
    value = {"nan": "NaN"}.get(found["value"], found["value"])
    source = found["source"] or record["source"]
    if found["input"]:
        where = "look at what the script passes to the step" if record["step"] else "fix make_inputs"
        origin = f"The input {found['input']} holds it already; {where}."
    elif found["operation"]:
        origin = f"The first {value} that reaches it arises in {operation_in_words(found)}"
        origin += f", from an infinity made at {found['infinity_source']}." if found["infinity_source"] else "."
        origin += _hint(found)
    else:
        origin = "Where it arises cannot be told, because the reference could not be followed step by step."
    if found["value"] != "nan" and found["count"] < found["elements"]:
        then = "nothing needs to change" if record["step"] else 'list "not_finite" in EXPECTED'
        origin += f" If it is meant, as in a mask, {then}."
    message = (
        f"{subject(record, source)} gives {value} on one device too: {found['count']:,} of the "
        f"{counted(found['elements'], 'element')} of {first_few(found['outputs'], 3)} "
        f"{'is' if found['count'] == 1 else 'are'} not finite. {origin}"
    )
    yield Diagnosis("not_finite", message, source, 'mode="clip"' if _is_fill(found) else None)


def _hint(found: NotFinite) -> str:
    if _is_fill(found):
        return ' It fills in NaN for an index that is out of bounds; pass mode="clip", or clip the indices.'
    if found["backward"]:
        return " A `where` after that line does not shield its gradient; make its operand safe before it."
    return ""


def _is_fill(found: NotFinite) -> bool:
    return (found["operation"], found["value"]) == ("gather", "nan")
