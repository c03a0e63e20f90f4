"""`devices="min"`, for `plan` and `search`."""

from collections.abc import Callable, MutableSequence
from dataclasses import replace
from typing import Any, TypeVar

from pipeline.analysis.seeking import Bracket, next_value
from pipeline.analysis.verdict.sought import bracket_sentence
from pipeline.errors import UsageError
from pipeline.results.points import FIRST_COUNT
from pipeline.results.records import Record, blank_record
from pipeline.targets import Target, builtin_target

_Results = TypeVar("_Results", bound=MutableSequence[Any])


def fewest(results_on: Callable[[int], _Results], target: str | Target) -> _Results:
    """`results_on` a count of devices have the best first, and raise ValueError for a count that cannot apply."""
    try:
        target = target if isinstance(target, Target) else builtin_target(target)
    except UsageError as error:
        raise ValueError(str(error)) from None
    if target.limit_bytes is None:
        raise ValueError('devices="min" needs a limit to the memory; give a target such as "h100".')
    results: dict[int, _Results] = {}
    records: list[Record] = []
    errors: list[ValueError] = []
    count: int | None = FIRST_COUNT
    while count is not None:
        try:
            results[count] = results_on(count)
            records += [result.record for result in results[count]]
        except ValueError as error:
            errors.append(error)
            records.append(blank_record(devices=count, status="skipped"))
        count = next_value(Bracket("devices", records), lambda _: True, target.gpus_per_node or 1)
    if not results:
        raise errors[0]
    if not (bracket := Bracket("devices", records)).planned:
        return next(iter(results.values()))
    chosen = results[bracket.outcome[0]["devices"]]
    chosen[0] = replace(chosen[0], note=bracket_sentence(bracket))
    return chosen
