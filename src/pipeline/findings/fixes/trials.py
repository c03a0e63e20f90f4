"""Compiling a change of specs, to advise it only if it works."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.findings import costs
from pipeline.findings.reading import Reading, note_sizes
from pipeline.program.offline import compiled_for_target
from pipeline.results.records import Edit, Record, Remedy, fits, sent_bytes
from pipeline.runtime.executable import Executable

_MOST_COMPILES = 6  # for one point
_MORE_MEMORY = 1.5  # that a change may cost, for sending less; the advice shows both
_LESS_MEMORY = 0.9


@dataclasses.dataclass(frozen=True)
class Change:
    kind: str
    edits: list[Edit]
    strategy: Mapping[str, Any] | None = None  # the fields that it changes, if it is one to compile


class Trials:
    def __init__(self, reading: Reading, record: Record) -> None:
        self._reading, self._record = reading, record
        self._outcomes: dict[str, Record | None] = {}

    def first_to_work(self, code: str, source: str | None, changes: Iterable[Change]) -> Remedy | None:
        """For `wont_fit`, failing one that makes it fit, the last that helps."""
        helping = None
        for change in changes:
            remedy = Remedy(
                code=code, source=source, change=change.kind, edits=change.edits, sent_bytes=None, per_device_bytes=None
            )
            if change.strategy is None:
                return remedy
            key = str(change.edits)
            if key not in self._outcomes and len(self._outcomes) < _MOST_COMPILES:
                self._outcomes[key] = self._compiled(change.strategy)
            if (after := self._outcomes.get(key)) and self._works(code, source, after):
                remedy["sent_bytes"], remedy["per_device_bytes"] = sent_bytes(after), _memory(after)
                if code != "wont_fit" or fits(after):
                    return remedy
                helping = remedy
        return helping

    def _works(self, code: str, source: str | None, after: Record) -> bool:
        before = self._record
        old, new = ([(d.code, d.source) for d in costs(r) if d.code != "no_memory_saving"] for r in (before, after))
        if {other for other, _ in new} - {other for other, _ in old}:
            return False
        if code == "wont_fit":
            return bool(fits(after)) or _memory(after) <= _LESS_MEMORY * _memory(before)
        if code != "full_gather":
            return all(other != code for other, _ in new) and _memory(after) <= _memory(before)
        # The gather must be gone, and not just have moved to another line.
        gone = (code, source) not in new and sum(c == code for c, _ in new) < sum(c == code for c, _ in old)
        sends_less = (sent_bytes(after) or 0) < (sent_bytes(before) or 1)
        return gone and _memory(after) <= _memory(before) * (_MORE_MEMORY if sends_less else _LESS_MEMORY)

    def _compiled(self, changed: Mapping[str, Any]) -> Record | None:
        program = self._reading.program
        if (
            type(program) is not Executable
            or program.strategy.place is not None
            or program.strategy.name == "shard_map"
        ):
            return None  # specs are part of the meaning of a function that is written for one shard
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they would be about a program that is not the user's
                trial = Executable(dataclasses.replace(program.strategy, **changed), program.inputs, program.devices)
                lowered, on_cpu = trial.lower(trial.abstract_arguments()), program.devices[0].platform == "cpu"
                # Autotuning would wait for the other ranks, which do not compile this.
                compiled = trial.compiled = lowered.compile() if on_cpu else compiled_for_target(lowered)
        except Exception:  # the change is of our choosing, and the function need not accept it
            return None
        after = self._record.copy()
        after["memory"], after["inputs"], after["remedies"] = after["memory"].copy(), trial.describe_inputs(), None
        note_sizes(trial, compiled, after)
        Reading(trial, compiled, compiled.as_text() or "", self._reading.is_user_file).note(after)
        return after


def _memory(record: Record) -> int:
    return record["memory"]["per_device_bytes"] or 0
