"""A record's remedies in words."""

from pipeline.findings.diagnosis import Diagnosis
from pipeline.results.records import Edit, Record, Remedy, sent_bytes
from pipeline.wording import format_bytes, listed

_CHANGES = {
    "ops": "With `from pipeline import ops`",
    "padded": "JAX cannot split an axis unevenly, so pad it, and go on with the result's `data` and `mask`",
    "per_shard": "Let each device work on its own part",
    "callback": "Remove the callback, or let each device pass its own part",
    "no_constraint": "Leave it split",
    "stages": "Move one mesh axis at a time",
    "pin": "So that XLA gathers the weights, pin the result of each matmul along the batch",
    "checkpoint": "Gather them again in the backward pass",
    "recompute": "Compute them again in the backward pass",
    "check_vma": "Turn the check on, so that JAX knows what is the same",
    "loop_per_shard": "Let each device loop alone, and meet once",
    "other_axis": "Split another axis",
    "whole": "The devices need all of it, so keep it whole",
    "like_weights": "Split them as the weights are",
    "split_outputs": "Say how to split the outputs (`out_shardings` in `jax.jit`)",
    "split_inputs": "Split the inputs that several devices hold",
    "donate": "Let the outputs take the inputs' place",
    "cast": "Keep the state in the type that you return, or return the type that came in",
    "jit": "Compile it once, outside the call",
}


def advised(code: str, source: str | None, what: str, otherwise: str, record: Record) -> Diagnosis:
    """`what` happens, followed by the record's remedy for it, or else by `otherwise`."""
    remedy = remedy_for(code, source, record)
    if remedy is None or remedy["change"] is None:
        return Diagnosis(code, f"{what} {otherwise}", source)
    edits = listed(_told(edit, source) for edit in remedy["edits"]).replace("` and write `", "` and `")
    message = f"{what} {_CHANGES[remedy['change']]}: {edits}.{_saving(remedy, record)}"
    return Diagnosis(code, message, source, "\n".join(edit["new"] for edit in remedy["edits"]))


def remedy_for(code: str, source: str | None, record: Record) -> Remedy | None:
    return next((r for r in record["remedies"] or [] if (r["code"], r["source"]) == (code, source)), None)


def line_of(code: str, record: Record) -> str | None:
    """For a finding about the whole program: the line that its remedy names, or else the function's."""
    return next((r["source"] for r in record["remedies"] or [] if r["code"] == code), None) or record["source"]


def _told(edit: Edit, source: str | None) -> str:
    where = f" at {edit['source']}" if edit["source"] not in (None, source) else ""
    if edit["old"] is None:
        return f"write `{edit['new']}`{where}"
    return f"replace `{' '.join(edit['old'].split())}`{where} with `{edit['new']}`"


def _saving(remedy: Remedy, record: Record) -> str:
    pairs = {
        "sends": (remedy["sent_bytes"], sent_bytes(record)),
        "needs": (remedy["per_device_bytes"], record["memory"]["per_device_bytes"]),
    }
    told = {verb: [format_bytes(n) for n in pair if n is not None] for verb, pair in pairs.items() if any(pair)}
    figures = [
        f"{verb} {sizes[0]} {'as before' if sizes[0] == sizes[1] else f'instead of {sizes[1]}'}"
        for verb, sizes in told.items()
        if len(sizes) == 2
    ]
    return f" Compiled so, a device {listed(figures)}." if figures else ""
