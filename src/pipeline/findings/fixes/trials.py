"""Compiling a fix, to advise it only if it works."""

import warnings
from collections.abc import Callable

from pipeline.findings.diagnosis import Fix, Proposal
from pipeline.findings.inputs import compiled_bytes
from pipeline.findings.reading import Reading
from pipeline.findings.rules import diagnoses
from pipeline.program.compilation import UNTUNED
from pipeline.program.program import Program
from pipeline.results.records import Record, Remedy, sent_bytes
from pipeline.runtime.executable import Executable

_MOST_COMPILES = 6  # for one point


class FixTrials:
    def __init__(self, reading: Reading, record: Record) -> None:
        self._reading, self._record = reading, record
        self._outcomes: dict[str, Record | None] = {}

    def first_to_work(self, code: str, proposal: Proposal) -> Remedy | None:
        """Failing one that suffices, the last that helps."""
        helping = None
        for fix in proposal.fixes:
            if fix.apply is None:
                return recorded(code, proposal.source, fix)
            key = str(fix.edits)
            if key not in self._outcomes and len(self._outcomes) < _MOST_COMPILES:
                self._outcomes[key] = self._compiled(fix.apply)
            if (after := self._outcomes.get(key)) and self._helps(code, proposal, after):
                helping = recorded(code, proposal.source, fix, after)
                if proposal.suffices(after):
                    break
        return helping

    def _helps(self, code: str, proposal: Proposal, after: Record) -> bool:
        old, new = ({diagnosis.code for diagnosis in diagnoses(record)} for record in (self._record, after))
        if new - old - {"no_memory_saving"}:
            return False
        if proposal.helps:
            return proposal.helps(after)
        return code not in new and compiled_bytes(after) <= compiled_bytes(self._record)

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


def recorded(code: str, source: str | None, fix: Fix | None, after: Record | None = None) -> Remedy:
    """`after` is the changed program's record, if that was compiled."""
    return Remedy(
        code=code,
        source=source,
        change=fix.kind if fix else None,
        edits=fix.edits if fix else [],
        sent_bytes=sent_bytes(after) if after else None,
        per_device_bytes=compiled_bytes(after) if after else None,
    )
