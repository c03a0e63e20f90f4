"""Code to paste for each of a point's findings. A point that has none costs nothing here."""

import itertools
import logging
from collections.abc import Iterator

from pipeline.findings import memory, traffic
from pipeline.findings.fixes import constraints, loops, respecs, rewrites
from pipeline.findings.fixes.spelling import Definitions
from pipeline.findings.fixes.trials import Change, Trials
from pipeline.findings.reading import Reading
from pipeline.findings.twins import replicated_state
from pipeline.hlo.purposes import Purpose
from pipeline.results.codes import is_expected
from pipeline.results.records import Edit, Record, Remedy, fits
from pipeline.runtime.executable import Executable


def advise(reading: Reading, record: Record) -> list[Remedy]:
    trials, definitions = Trials(reading, record), Definitions(reading.executable, reading.is_user_file)
    remedies = []
    try:
        for code, source, changes in _proposals(reading, record, definitions):
            is_wanted = not is_expected(code, source, record["expected"])
            remedy = trials.first_to_work(code, source, changes) if is_wanted else None
            remedies.append(remedy or _remedy(code, source, None, []))
    except Exception:  # the point's results stand, and its findings have general advice
        logging.getLogger(__name__).exception("Could not work out a remedy.")
    return remedies


def advise_on_recompiles(executable: Executable, record: Record) -> list[Remedy] | None:
    """A function that is driven from the host has no compiled program to read."""
    if record["recompiles"] and not executable.is_compiled and (edit := rewrites.jitted(executable)):
        return [_remedy("recompiles", record["recompiles"][0] or record["source"], "jit", [edit])]
    return None


def _remedy(code: str, source: str | None, change: str | None, edits: list[Edit]) -> Remedy:
    return Remedy(code=code, source=source, change=change, edits=edits, sent_bytes=None, per_device_bytes=None)


def _proposals(
    reading: Reading, record: Record, definitions: Definitions
) -> Iterator[tuple[str, str | None, Iterator[Change]]]:
    """Each finding with its line, and the changes to try for it, most promising first."""
    specs = respecs.Respecs(reading, record, definitions)
    outputs = record["outputs"] or []
    if record["devices"] > 1:
        if pairs := replicated_state(record):
            yield "state_replicated", definitions.line_of("in_specs") or record["source"], specs.like_weights(pairs)
        if whole := memory.whole_outputs(record):
            maker = reading.equations.maker_of_output(outputs.index(max(whole, key=lambda leaf: leaf["bytes"])))
            yield "output_replicated", (maker and maker.source) or record["source"], specs.split_outputs(whole)
        for (code, source), collectives in traffic.at_fault(record).items():
            largest = max(collectives, key=traffic.largest_array_bytes)
            purpose = next(purpose for collective, purpose in reading.collectives if collective is largest)
            if purpose:
                yield code, source, _for_traffic(reading, specs, purpose, largest.get("use"), source)
    if unused := memory.unused_donations(record):
        donated = max(unused, key=lambda leaf: leaf["bytes"])
        successor = memory.successor(donated, record)
        maker = reading.equations.maker_of_output(outputs.index(successor)) if successor else None
        is_cast = successor is not None and successor["dtype"] != donated["dtype"]
        changes = rewrites.cast(maker, donated["dtype"]) if is_cast else specs.for_donation(unused)
        yield "donation_unused", (maker and maker.source) or record["source"], changes
    if fits(record) is False:
        yield "wont_fit", record["source"], itertools.chain(loops.recomputed(reading, record), specs.to_fit())


def _for_traffic(
    reading: Reading, specs: respecs.Respecs, purpose: Purpose, use: str | None, source: str | None
) -> Iterator[Change]:
    if use == "saved":
        yield from loops.checkpointed(reading, purpose)
    elif use == "copies":
        yield from rewrites.checking_vma(reading, source)
    elif use in ("accumulated", "vote"):
        yield from loops.per_shard(reading, specs.definitions)
    else:
        yield from rewrites.for_gather(reading, purpose, source)
        yield from constraints.for_gather(reading, purpose, use)
        yield from specs.for_gather(purpose)
        if use == "output":
            yield from constraints.padded(reading, purpose)
