"""In what precision a point was checked, and how small an error that would have shown."""

from pipeline.results.records import Record
from pipeline.wording import listed


def checked_in(record: Record) -> str | None:
    """Such as 'float32, upcast from bfloat16: an error of about 4e-06 of an output's largest value would show'."""
    check = record["check"]
    if check is None or check["precision"] is None:
        return None
    text = check["precision"] + (f", upcast from {listed(check['widened_from'])}" if check["widened_from"] else "")
    if check["resolution"] is None:
        return text
    if (check["upcast_resolution"] or check["resolution"]) >= 1:
        return f"{text}: one output is all rounding, so an error as large as itself would not show"
    finest = check["upcast_resolution"] or check["resolution"]
    shows = f"{text}: an error of about {finest:.1g} of an output's largest value would show"
    if finest == check["resolution"]:
        return shows
    return f"{shows} there. As it is written, it is within {check['resolution']:.2g} of the reference"
