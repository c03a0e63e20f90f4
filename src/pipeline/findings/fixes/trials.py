"""Compiling a change of specs, to advise it only if it works."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable

from pipeline.findings import costs
from pipeline.findings.reading import Reading
from pipeline.program.compilation import UNTUNED
from pipeline.program.program import Program
from pipeline.results.records import Edit, Record, Remedy, fits, sent_bytes
from pipeline.runtime.executable import Executable

_MOST_COMPILES = 6  # for one point
_MORE_MEMORY = 1.5  # that a change may cost, for sending less; the advice shows both
_LESS_MEMORY = 0.9


@dataclasses.dataclass(frozen=True)
class Change:
    kind: str
    edits: list[Edit]
    apply: Callable[[Program], Program] | None = None  # if it is one to compile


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
            if change.apply is None:
                return remedy
            key = str(change.edits)
            if key not in self._outcomes and len(self._outcomes) < _MOST_COMPILES:
                self._outcomes[key] = self._compiled(change.apply)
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

    def _compiled(self, change: Callable[[Program], Program]) -> Record | None:
        original = self._reading.executable
        if not original.definition.specs_are_free:
            return None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they would be about a program that is not the user's
                with original.in_mesh():
                    changed = Executable.of(change(original.sharded_program), original.inputs, original.mesh)
                changed.options = UNTUNED  # autotuning would wait for the other ranks, which do not compile this
                changed.compile()
        except Exception:  # the change is of our choosing, and the function need not accept it
            return None
        assert changed.compiled is not None
        reading = Reading(changed, changed.compiled, changed.compiled.as_text() or "", self._reading.is_user_file)
        return reading.compilation().added_to(self._record)


def _memory(record: Record) -> int:
    return record["memory"]["per_device_bytes"] or 0
