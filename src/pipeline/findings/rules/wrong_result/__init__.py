"""The values differ from the reference's: where they first diverge, why, and the fix."""

from collections import defaultdict
from collections.abc import Iterator

from pipeline.findings.diagnosis import Diagnosis, subject
from pipeline.findings.rules.wrong_result.causes import cause_sentences
from pipeline.results.location import Difference, Divergence, Edges, Fault, Location, Margin, NotFinite
from pipeline.results.records import Edit, Record
from pipeline.wording import counted, first_few


def detect(record: Record) -> Iterator[Diagnosis]:
    if record["status"] != "wrong":
        return
    reason, location = record["reason"] or "", record["location"]
    source, fix, evidence = line_at_fault(record), None, [reason]
    sentences, causes, advice, edits = [], [], [], list[Edit]()
    if location:
        evidence += [f"The wrong elements lie {_edges(location['edges'])}."] if location["edges"] else []
        evidence += [_divergence(location["parting"], location["edges"])] if location["parting"] else []
        for fault in location["faults"]:
            cause, remedy, code = cause_sentences(fault)
            sentences += [cause, remedy]
            causes.append(cause)
            is_plain = fault["edits"] and not any(edit["shared"] for edit in fault["edits"])
            advice.append("Make the change below." if is_plain else remedy)
            edits += [Edit(source=edit["source"], old=edit["old"], new=edit["new"]) for edit in fault["edits"]]
            fix = fix or (code if location["mended"] else None)
    endings = [_outcome(location)] if location else []
    is_other_tree = record["check"] and record["check"]["tolerance"] is None and not (location and location["faults"])
    if is_other_tree and not record["step"]:  # a script's user wrote no reference
        endings.append("Return the same leaves, shapes and dtypes as the reference.")
    lead = f"{subject(record, source)} gives a wrong result"
    told = " ".join(filter(None, [*evidence, *sentences, *endings]))
    facts = [*(causes[:1] or [f"{lead}."]), *filter(None, evidence), *causes[1:]]
    help_text = " ".join(filter(None, [*dict.fromkeys(advice), *endings])) or None
    message = f"{lead}: {told[:1].lower()}{told[1:]}"
    yield Diagnosis("wrong_result", message, source, fix, facts=facts, advice=help_text, edits=edits)


def line_at_fault(record: Record) -> str | None:
    if not (location := record["location"]):
        return record["source"]
    parting = location["parting"]
    earlier = location["suspects"] if parting and not parting["exact"] else []
    lines = [*map(_line_to_change, location["faults"]), *earlier, parting and parting["source"]]
    return next(filter(None, lines), record["source"])


def _line_to_change(fault: Fault) -> str | None:
    """A part that is used as the whole is completed where it is made."""
    if fault["cause"] != "missing_reduction" or fault["origin_backward"]:
        return fault["source"]
    return fault["edits"][0]["source"] if fault["edits"] else fault["origin"] or fault["source"]


def _edges(edges: Edges) -> str:
    def in_words(margin: Margin) -> str:
        ends = [(end, count) for end, count in (("first", margin["first"]), ("last", margin["last"])) if count]
        counts = " and ".join(f"{end} {count}" if count > 1 else end for end, count in ends)
        plural = "s" * (margin["first"] + margin["last"] > 1)
        return (
            f"the {counts} row{plural}" if margin["dim"] == 0 else f"the {counts} slice{plural} of axis {margin['dim']}"
        )

    margins = [in_words(margin) for margin in edges["margins"] if margin["first"] or margin["last"]]
    if edges["at_corners"]:
        return "only at shard corners"
    return f"only in {' or '.join(margins)} of each shard"


def _divergence(found: Divergence, told: Edges | None) -> str:
    other = "one device" if found["against"] == "one_device" else "the reference"
    place = f"{'at' if found['exact'] else 'at or before'} {operation_in_words(found)}"
    if found["iterations"]:
        place += f", in iteration {' of '.join(str(number + 1) for number in reversed(found['iterations']))}"
    if found["difference"]:
        return f"It first diverges from {other} {place}: {_difference(found['difference'], other, told)}."
    if found["against"] == "reference":
        return f"It first diverges from the reference {place}, whose result the reference has nowhere."
    return f"It first diverges from {other} {place}."


def operation_in_words(found: Divergence | NotFinite) -> str:
    return f"the `{found['operation']}` of {'the gradient of ' * found['backward']}{found['source'] or 'a library'}"


def _difference(difference: Difference, other: str, told: Edges | None) -> str:
    devices, count = difference["devices"], difference["differing"]
    where = f" on device{'s' * (len(devices) > 1)} {first_few(devices, 8)}" if devices else ""
    factor = f", by a factor of {difference['factor']:.6g}" if difference["factor"] and count > 1 else ""
    values = f"{difference['held']} where {other} has {difference['expected']}"
    if difference["elements"] == 1:
        return f"it differs{where}, with {values}"
    amount = f"{count:,} of {counted(difference['elements'], 'element')} differ{'s' * (count == 1)}"
    where += f", {_edges(edges)}" if (edges := difference["edges"]) and edges != told else ""
    return f"{amount}{where}{factor}, and {difference['index']} is {values}"


def _outcome(location: Location) -> str:
    faults = location["faults"]
    if location["untold"]:
        return f"Which line is at fault cannot be told, because {location['untold']}."
    if location["suspects"]:
        return f"No one line is sure; look at {_ranges(location['suspects'])}."
    if not faults:
        return "The values do not show why."
    if faults[0]["cause"] in ("same_key", "different_keys"):
        then = " The point is then unchecked, as its random numbers depend on the device count."
        return f"Given the same numbers, all else agrees.{then}" if location["mended"] else ""
    if location["mended"]:
        return f"Tried with {'these changes' if faults[1:] else 'that change'}, the result was right."
    if faults[0]["cause"] in ("repeated_index", "compiler", "partitioning_rule", "misplaced"):
        return ""
    return "That change was not seen to make the whole result right, so check it again."


def _ranges(sources: list[str]) -> str:
    by_file = defaultdict(list)
    for file, _, line in (source.rpartition(":") for source in sources):
        by_file[file].append(int(line))
    ends = {file: dict.fromkeys(map(str, (min(lines), max(lines)))) for file, lines in by_file.items()}
    return first_few([f"{file}:{'-'.join(lines)}" for file, lines in ends.items()], 3)
