"""What a point's run says in words."""

from pipeline.analysis.diagnoses import diagnosis_lines
from pipeline.analysis.precision import checked_in
from pipeline.report.cells import predicted_text, utilisation_text
from pipeline.report.details import details
from pipeline.results.records import Record, fits, needed_bytes
from pipeline.tracking import markdown
from pipeline.wording import format_bytes

_DETAIL_ROWS = 8
_LONGEST_CODE = 5000


def shortfall(record: Record) -> str | None:
    if fits(record) is not False:
        return None
    needed, limit = needed_bytes(record) or 0, record["memory"]["limit_bytes"] or 0
    return f"A device needs {format_bytes(needed)} and has {format_bytes(limit)}."


def point_description(record: Record) -> str:
    paragraphs = []
    if record["reason"]:
        paragraphs.append(f"**{record['status'].capitalize()}.** {markdown.text(record['reason'])}")
    elif record["status"] == "pending":
        paragraphs.append("**Pending.** This point had not run when the sweep was last logged.")
    if layout := record["layout"]:
        paragraphs.append(f"**Layout:** {markdown.text(layout['sentence'])}.")
        if code := layout["code"]:
            is_short = len(code) <= _LONGEST_CODE
            paragraphs.append(
                markdown.code(code, _LONGEST_CODE) if is_short else "Its code is the artifact layout.txt."
            )
    if missing := shortfall(record):
        paragraphs.append(f"**Does not fit.** {missing}")
    if (check := record["check"]) and check["size"] != record["size"]:
        paragraphs.append(
            f"Checked at size {check['size']:,}, since the reference does not fit one device at this size."
        )
    if check and (precision := checked_in(record)):
        paragraphs.append(markdown.text(f"Checked in {precision}. {check['note'] or ''}"))
    if predicted := record["predicted"]:
        time, compute, exposed = (predicted_text(part, record) for part in ("time_s", "compute_s", "exposed_s"))
        use = "" if predicted["lower_bound"] else f", at a utilisation of {utilisation_text(record)}"
        paragraphs.append(
            f"**Predicted:** {time}, of which {compute} compute and {exposed} exposed communication{use}."
        )
    for finding in record["findings"]:
        label = markdown.text(finding["code"]) + (" (expected)" if finding["expected"] else "")
        told = [*finding["facts"], finding["advice"] or ""] if finding["facts"] else [finding["message"]]
        paragraphs.append(f"**{label}:** {markdown.text(' '.join(told))}")
        lines = diagnosis_lines(finding, record["source_lines"] or {})
        if quoted := [lead + text for kind, lead, text in lines if kind in ("source", "removed", "added")]:
            paragraphs.append(markdown.code("\n".join(quoted)))
    if failure := record["failure"]:
        rank = "" if failure["rank"] is None else f", rank {failure['rank']}"
        log = f" The log is {failure['log']} in the sweep folder." if failure["log"] else ""
        paragraphs.append(markdown.text(f"Stage: {failure['stage']}{rank}.{log}"))
        if failure["traceback"]:
            paragraphs.append(markdown.code(failure["traceback"]))
    for table in details(record, _DETAIL_ROWS):
        heading = f"**{table.title}.** {markdown.text(table.note)}".rstrip()
        paragraphs.append(f"{heading}\n\n{markdown.table(table.headings, table.rows, table.left)}")
    return markdown.description(paragraphs)
