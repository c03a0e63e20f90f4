"""What a point's record says of its result."""

from dataclasses import dataclass
from typing import Literal

from pipeline.numerics.comparison import Comparison
from pipeline.numerics.reference import Basis
from pipeline.numerics.verify import Judgement
from pipeline.program.dtypes import coarsest_first, float_bits
from pipeline.results.location import Excuse, Location, NotFinite
from pipeline.results.records import Check, Fingerprints, Record


@dataclass(frozen=True)
class Verdict:
    status: Literal["ok", "wrong", "unchecked"]
    reason: str | None
    check: Check | None = None
    fingerprints: Fingerprints | None = None
    doubt: str | None = None  # why agreement with this reference would not be enough
    location: Location | None = None
    excuse: Excuse | None = None
    not_finite: NotFinite | None = None

    def added_to(self, record: Record) -> Record:
        return record | {
            "status": self.status,
            "reason": self.reason,
            "check": self.check,
            "fingerprints": self.fingerprints,
            "location": self.location,
            "excuse": self.excuse,
            "not_finite": self.not_finite,
        }


def of_copies(differing: Judgement, size: int | None, prints: Fingerprints | None) -> Verdict:
    """They need no reference."""
    summary = Check(
        size=size,
        max_abs_error=differing.error,
        tolerance=differing.tolerance,
        replicas_differ=True,
        precision=None,
        widened_from=[],
        resolution=None,
        upcast_resolution=None,
        note=None,
        compared=["copies"],
        varied=[],
    )
    return Verdict("wrong", differing.reason, summary, prints)


def of_comparison(decided: Comparison, point_size: int | None, prints: Fingerprints | None) -> Verdict:
    judgement, problem, size = decided.judgement, decided.problem, decided.problem.inputs.size
    status, reason = judgement.status, judgement.reason
    if status == "unchecked" and problem.computation.tolerance_name and not decided.suspicion:
        reason = f"{reason} Set {problem.computation.tolerance_name} to decide."
    if reason and size != point_size:
        reason = f"At size {size}, the largest that could be checked: {reason}"
    basis = problem.ranks.broadcast(problem.reference.basis if problem.ranks.leads else Basis("another_mesh"))
    if status == "ok" and basis.doubt:
        status, reason = "unchecked", basis.doubt
    elif decided.suspicion:
        unsure = f"It differs from its run for one device, but that may be another program: {decided.suspicion}."
        status, reason = "unchecked", f"Its copies agree. {unsure} {reason}"
    floats = {output.dtype for output in decided.outputs if float_bits(output.dtype)}
    used = decided.low_precision_types if decided.rounds_coarsely else coarsest_first(floats)
    seen = [(leaf.allowed, leaf.extent.largest) for leaf in judgement.leaves.values()]
    parts = [allowed / largest for allowed, largest in seen if allowed is not None and largest]
    summary = Check(
        size=size,
        max_abs_error=judgement.error,
        tolerance=judgement.tolerance,
        replicas_differ=judgement.replicas_differ,
        precision="float32" if decided.upcast else str(used[0]) if used else None,
        widened_from=[str(dtype) for dtype in decided.low_precision_types] if decided.upcast else [],
        resolution=_rounded_up(max(*parts, decided.as_written_error)) if parts else None,
        upcast_resolution=_rounded_up(max(parts)) if parts and decided.upcast else None,
        note=" ".join(filter(None, (decided.note, basis.note))) or None,
        compared=["copies", basis.compared],
        varied=[],
    )
    return Verdict(status, reason, summary, prints, basis.doubt)


def _rounded_up(part: float) -> float:
    """To two digits."""
    short = float(f"{part:.2g}")
    return short if short >= part else float(f"{part * 1.05:.2g}")
