"""The findings about a point's values, from the evidence in its record."""

from collections.abc import Iterator, Sequence

from pipeline.findings.causes import cause_sentences
from pipeline.findings.diagnosis import Diagnosis, subject
from pipeline.results.location import Difference, Location, NotFinite, Parting
from pipeline.results.records import Record
from pipeline.wording import counted, listed


def wrong(record: Record) -> Iterator[Diagnosis]:
    if record["status"] == "wrong":
        found = _wrong_result(record)
        yield found
        if record["check"] and record["check"]["replicas_differ"]:
            message = (
                f"{found.source or subject(record)} leaves the {record['devices']} devices with different copies of "
                "a result that is returned as replicated, and printing it shows only the first."
            )
            yield Diagnosis("replicas_differ", message, found.source)
    if record["not_finite"]:
        yield _not_finite(record, record["not_finite"])


def _wrong_result(record: Record) -> Diagnosis:
    reason, location = record["reason"] or "", record["location"]
    source, remedy, sentences = record["source"], None, [f"{reason[:1].lower()}{reason[1:]}"]
    if location:
        faults, parting = location["faults"], location["parting"]
        source = next(filter(None, (one["source"] for one in (*faults, parting) if one)), source)
        sentences += [_parting(parting)] if parting else []
        for fault in faults:
            text, code = cause_sentences(fault)
            sentences.append(text)
            remedy = remedy or code
        sentences.append(_outcome(location))
    if record["check"] and record["check"]["tolerance"] is None and not (location and location["faults"]):
        sentences.append("Return the same leaves, shapes and dtypes as the reference.")
    message = f"{source or subject(record)} gives a wrong result: {' '.join(filter(None, sentences))}"
    return Diagnosis("wrong_result", message, source, remedy)


def _parting(parting: Parting) -> str:
    other = "one device" if parting["against"] == "one_device" else "the reference"
    place = f"{'at' if parting['exact'] else 'at or before'} {_operation(parting)}"
    if parting["iterations"]:
        place += f", in iteration {' of '.join(str(number + 1) for number in reversed(parting['iterations']))}"
    if parting["difference"]:
        return f"It first parts from {other} {place}: {_difference(parting['difference'], other)}."
    if parting["against"] == "reference":
        return f"It first parts from the reference {place}, whose result the reference has nowhere."
    return f"It first parts from {other} {place}."


def _operation(found: Parting | NotFinite) -> str:
    return f"the `{found['operation']}` of {'the gradient of ' * found['backward']}{found['source'] or 'a library'}"


def _difference(difference: Difference, other: str) -> str:
    devices, count = difference["devices"], difference["differing"]
    where = f" on device{'s' * (len(devices) > 1)} {_first(devices, 8)}" if devices else ""
    factor = f", by a factor of {difference['factor']:.6g}" if difference["factor"] and count > 1 else ""
    values = f"{difference['held']} where {other} has {difference['expected']}"
    if difference["elements"] == 1:
        return f"it differs{where}, with {values}"
    amount = f"{count:,} of {counted(difference['elements'], 'element')} differ{'s' * (count == 1)}"
    return f"{amount}{where}{factor}, and {difference['index']} is {values}"


def _outcome(location: Location) -> str:
    faults = location["faults"]
    if location["untold"]:
        return f"Which line is at fault cannot be told, because {location['untold']}."
    if not faults:
        return "The values do not show why."
    if faults[0]["cause"] in ("same_key", "different_keys"):
        then = " The point is then unchecked, as its random numbers depend on the device count."
        return f"Given the same numbers, all else agrees.{then}" if location["mended"] else ""
    if location["mended"]:
        return f"Tried with {'these changes' if faults[1:] else 'that change'}, the result was right."
    if faults[0]["cause"] in ("repeated_index", "compiler"):
        return ""
    return "That was not seen to make the whole result right, so there may be more."


def _not_finite(record: Record, found: NotFinite) -> Diagnosis:
    value = {"nan": "NaN"}.get(found["value"], found["value"])
    outputs = _first(found["outputs"], 3)
    source = found["source"] or record["source"]
    if found["input"]:
        origin = f"The input {found['input']} holds it already; mend make_inputs."
    elif found["operation"]:
        origin = f"The first {value} that reaches it arises in {_operation(found)}"
        origin += f", from an infinity made at {found['infinity_source']}." if found["infinity_source"] else "."
        origin += _hint(found)
    else:
        origin = "Where it arises cannot be told, because the reference could not be followed step by step."
    if found["value"] != "nan" and found["count"] < found["elements"]:
        origin += ' If it is meant, as a mask is, list "not_finite" in EXPECTED.'
    message = (
        f"{source or subject(record)} gives {value} on one device too: {found['count']:,} of the "
        f"{counted(found['elements'], 'element')} of {outputs} {'is' if found['count'] == 1 else 'are'} not finite. "
        f"{origin}"
    )
    return Diagnosis("not_finite", message, source, 'mode="clip"' if _is_fill(found) else None)


def _first(items: Sequence[object], most: int) -> str:
    return listed([*items[:most], f"{len(items) - most} more"] if items[most:] else items)


def _hint(found: NotFinite) -> str:
    if _is_fill(found):
        return ' It fills in NaN for an index that is out of bounds; pass mode="clip", or clip the indices.'
    if found["backward"]:
        return " A `where` after that line does not shield its gradient; make its operand safe before it."
    return ""


def _is_fill(found: NotFinite) -> bool:
    return (found["operation"], found["value"]) == ("gather", "nan")
