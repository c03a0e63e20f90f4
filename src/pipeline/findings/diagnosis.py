"""What a rule finds in a record, the fixes that it proposes, and both in words."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.findings import costs
from pipeline.results.records import Cost, Edit, MemoryPart, Record, Remedy, Waste, sent_bytes
from pipeline.wording import counted, format_bytes, listed, sentences_in

if TYPE_CHECKING:
    from pipeline.program.program import Program

# Where a script's user writes each setting.
_IN_A_SCRIPT = {
    "jax.device_put(": " before the first call (with in_shardings to match, if the jit has them)",
    "out_shardings=": " in the step's jax.jit",
    "donate_argnames=": " in the step's jax.jit, in place of any donate_argnums",
    "donate_argnums=": " in the step's jax.jit",
}


@dataclass(frozen=True)
class Diagnosis:
    code: str
    message: str
    source: str | None
    fix: str | None = None  # the code in `message` that can be pasted
    cost: Cost | None = None
    causes: tuple["Diagnosis", ...] = ()  # those of which it is only the effect
    # `message` in parts, where it is more than its facts.
    facts: Sequence[str] = ()
    advice: str | None = None
    edits: Sequence[Edit] = ()


@dataclass(frozen=True)
class Fix:
    kind: str  # a record's `change`
    edits: list[Edit]
    apply: Callable[["Program"], "Program"] | None = None  # if it is one to compile before it is advised


@dataclass(frozen=True)
class Proposal:
    """The fixes to try for the finding at one line, most promising first."""

    source: str | None
    fixes: Iterable[Fix]
    # Both are asked of the changed program's record. By default the finding must be gone, with no more memory.
    helps: Callable[[Record], bool] | None = None
    suffices: Callable[[Record], bool] = lambda _: True


def advised(
    code: str,
    source: str | None,
    what: str,
    leads: Mapping[str, str],
    otherwise: str,
    record: Record,
    cost: Cost | None = None,
) -> Diagnosis:
    """`what` happens, and its cost; then the record's fix for it, after the lead for its kind, or else `otherwise`."""
    fix, what = fix_for(code, source, record), f"{what} {costs.in_words(cost)}" if cost else what
    if fix is None or fix["change"] is None:
        return Diagnosis(code, f"{what} {otherwise}", source, cost=cost, facts=sentences_in(what), advice=otherwise)
    edits = listed(_told(edit, source, record) for edit in fix["edits"]).replace("` and write `", "` and `")
    message = f"{what} {leads[fix['change']]}: {edits}.{_saving(fix, record)}"
    places = dict.fromkeys(filter(None, (_place_in_a_script(edit, record) for edit in fix["edits"])))
    advice = f"{leads[fix['change']]}{',' * bool(places)}{listed(places)}.{_saving(fix, record)}"
    pasted = "\n".join(edit["new"] for edit in fix["edits"])
    return Diagnosis(code, message, source, pasted, cost, facts=sentences_in(what), advice=advice, edits=fix["edits"])


def fix_for(code: str, source: str | None, record: Record) -> Remedy | None:
    return next((fix for fix in record["remedies"] or [] if (fix["code"], fix["source"]) == (code, source)), None)


def waste_of(code: str, record: Record) -> list[Waste]:
    return [waste for waste in record["waste"] or [] if waste["code"] == code]


def line_of(code: str, record: Record) -> str | None:
    """For a finding about the whole program: the line that its fix names, or else the function's."""
    return next((fix["source"] for fix in record["remedies"] or [] if fix["code"] == code), None) or record["source"]


def subject(record: Record, source: str | None = None) -> str:
    return source or record["source"] or record["workload"]


def out_specs_setting(record: Record) -> str:
    """Where this point's user says how outputs are sharded."""
    return (
        "out_shardings in the step's jax.jit"
        if record["step"]
        else "out_shardings in jax.jit (OUT_SPECS in a workload)"
    )


def and_more(found: Sequence[object], noun: str) -> str:
    return f" (and {counted(len(found) - 1, f'more {noun}')})" if len(found) > 1 else ""


def part_in_words(part: MemoryPart) -> str:
    if part["what"] != "temporary":
        return f"{format_bytes(part['bytes'])} of {'the input ' if part['what'] == 'input' else ''}{part['name']}"
    where = f" at {part['source']}" if part["source"] else ""
    return f"{format_bytes(part['bytes'])} of temporaries{where} ({part['name']})"


def _told(edit: Edit, source: str | None, record: Record) -> str:
    where = f" at {edit['source']}" if edit["source"] not in (None, source) else ""
    if edit["old"] is not None:
        return f"replace `{' '.join(edit['old'].split())}`{where} with `{edit['new']}`"
    return f"write `{edit['new']}`{_place_in_a_script(edit, record) or where}"


def _place_in_a_script(edit: Edit, record: Record) -> str | None:
    is_setting = record["step"] and edit["old"] is None
    return next((place for setting, place in _IN_A_SCRIPT.items() if is_setting and setting in edit["new"]), None)


def _saving(fix: Remedy, record: Record) -> str:
    pairs = {
        "sends": (fix["sent_bytes"], sent_bytes(record)),
        "needs": (fix["per_device_bytes"], record["memory"]["per_device_bytes"]),
    }
    told = {verb: [format_bytes(n) for n in pair if n is not None] for verb, pair in pairs.items() if any(pair)}
    figures = [
        f"{verb} {sizes[0]} {'as before' if sizes[0] == sizes[1] else f'instead of {sizes[1]}'}"
        for verb, sizes in told.items()
        if len(sizes) == 2
    ]
    return f" Compiled with that change, a device {listed(figures)}." if figures else ""
