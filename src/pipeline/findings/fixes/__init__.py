"""Trying the fixes that the rules propose, in the engine. A point that has no finding costs nothing here."""

import logging

from pipeline.findings.fixes.trials import FixTrials, recorded
from pipeline.findings.fixes.workbench import Workbench
from pipeline.findings.reading import Reading
from pipeline.findings.rules import RULES, recompiles
from pipeline.results.codes import is_expected
from pipeline.results.records import Record, Remedy
from pipeline.runtime.executable import Executable


def advise(reading: Reading, record: Record) -> list[Remedy]:
    bench, trials = Workbench(reading, record), FixTrials(reading, record)
    fixes = []
    try:
        for code, rule in sorted(RULES.items(), key=lambda row: row[1].turn):
            for proposal in rule.propose(bench) if rule.propose else ():
                is_wanted = not is_expected(code, proposal.source, record["expected"])
                fix = trials.first_to_work(code, proposal) if is_wanted else None
                fixes.append(fix or recorded(code, proposal.source, None))
    except Exception:  # the point's results stand, and its findings have general advice
        logging.getLogger(__name__).exception("Could not work out a fix.")
    return fixes


def advise_on_recompiles(executable: Executable, record: Record) -> list[Remedy] | None:
    """A function that is driven from the host has no compiled program to read."""
    fix = recompiles.jitted(executable, record)
    return [recorded("recompiles", recompiles.line_at_fault(record), fix)] if fix else None
