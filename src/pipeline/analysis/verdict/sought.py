"""Sentences about `size=max` and `devices=min`. They claim only what was planned."""

from collections.abc import Sequence

from pipeline.analysis.phrases import some
from pipeline.analysis.seeking import Bracket, brackets
from pipeline.analysis.seeking.brackets import need
from pipeline.analysis.seeking.sizes import even_step, size_at
from pipeline.analysis.selection import by_parameters, contender, nominal_size
from pipeline.results.records import Record
from pipeline.wording import counted, format_bytes

_MOST_SENTENCES = 10


def sought_sentences(points: Sequence[Record]) -> list[str]:
    labels = {point["id"]: label for label, group in by_parameters(points).items() for point in group}
    known = [bracket for bracket in brackets(points) if bracket.planned]
    known.sort(key=lambda bracket: (bracket.answer is None, not bracket.tried[0]["layout"]))
    sentences = [bracket_sentence(bracket, labels[bracket.tried[0]["id"]]) for bracket in known]
    if len(sentences) > _MOST_SENTENCES:
        sentences[_MOST_SENTENCES - 1 :] = [f"The table has {len(sentences) - _MOST_SENTENCES + 1:,} more settings."]
    return sentences


def bracket_sentence(bracket: Bracket, parameters: str = "") -> str:
    answer, miss, first = bracket.answer, bracket.miss, bracket.outcome[0]
    name = ("the best layout found" if first["layout"] else contender(first)) + (parameters and f" with {parameters}")
    if bracket.axis == "size":
        given, best = f"On {counted(first['devices'], 'device')}, ", "largest"
    else:
        given, best = f"At {_size(first)}, " if first["size"] else "", "fewest"
    limit, refused = format_bytes(bracket.limit), _refusals(bracket)
    if answer is None:
        assert miss is not None
        planned = _at(bracket, list(bracket.planned))
        nearest = (
            f"at best it needs {format_bytes(need(miss))} of {limit} per device, {_at(bracket, [bracket.value(miss)])}"
        )
        return f"{given}{name} does not fit {planned}: {nearest}.{refused}"
    where, needs = _at(bracket, [bracket.value(answer)]), f"{format_bytes(need(answer))} of {limit} per device"
    return f"{given}{name} fits {where} ({needs}), the {best} planned that does.{_beyond(bracket, answer)}{refused}"


def _beyond(bracket: Bracket, answer: Record) -> str:
    value, miss, noun = bracket.value(answer), bracket.miss, "size" if bracket.axis == "size" else "count"
    if miss is None:
        if bracket.axis == "devices":
            return " No smaller count was planned." * (value > 1)
        return f" No larger size was planned{_extrapolated(bracket)}."
    excess = format_bytes(need(miss) - bracket.limit)
    text = f" It needs {excess} too much {_at(bracket, [bracket.value(miss)])}"
    if (gap := abs(bracket.value(miss) - value)) == 1:
        return f"{text}."
    if bracket.axis == "size" and gap == even_step(bracket):
        return f"{text}, the next size whose arrays shard evenly."
    return f"{text}; no {noun} between was planned{_extrapolated(bracket) if bracket.axis == 'size' else ''}."


def _extrapolated(bracket: Bracket) -> str:
    if len(bracket.planned) < 2 or len({need(bracket.planned[size]) for size in bracket.nearest_pair()}) == 1:
        return ""
    return f", and by estimate the limit is reached at {size_at(bracket, bracket.limit):,}"


def _refusals(bracket: Bracket) -> str:
    return f" It could not be planned {_at(bracket, bracket.refused)}." if bracket.refused else ""


def _at(bracket: Bracket, values: list[int]) -> str:
    numbers = some((f"{value:,}" for value in values), conjunction="or")
    if bracket.axis == "size":
        return f"at size {numbers}" + " per device" * (bracket.tried[0]["scaling"] == "weak")
    return f"on {numbers} {'device' if values == [1] else 'devices'}"


def _size(record: Record) -> str:
    return f"size {nominal_size(record):,}" + " per device" * (record["scaling"] == "weak")
