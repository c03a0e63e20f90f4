"""Changes of a point's outputs, from their fingerprints."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.results.records import ArrayInfo, Fingerprint, Fingerprints, Record
from pipeline.wording import listed

# Beyond this part of an output, its rounding hides any change.
_DROWNED = 0.5
_MOST_NAMED = 8


@dataclass(frozen=True)
class Values:
    changed: str | None = None  # which outputs did, and how
    unknown: str | None = None  # or why that cannot be told
    drowned: str | None = None  # outputs that are all rounding


def compare_values(old: Record, new: Record) -> Values:
    if reshaped := list(_structure_changes(old["outputs"], new["outputs"])):
        return Values(changed=_some(reshaped, "; "))
    before, after = old["fingerprints"], new["fingerprints"]
    if before is None or after is None:
        if "planned" in (old["status"], new["status"]):
            return Values(unknown="a plan computes none")
        side = "old" if before is None else "new"
        return Values(unknown=f"the {side} sweep is from a release that kept no fingerprints; run it again")
    least = 0.0
    if before["constants"] != after["constants"]:
        least = max(before["constants_rounding"] or 0.0, after["constants_rounding"] or 0.0)
    known = {output["path"]: output for output in before["outputs"]}
    pairs = [(known[output["path"]], output) for output in after["outputs"] if output["path"] in known]
    moved = sorted((pair for pair in pairs if _differ(*pair, least)), key=lambda pair: -_part(*pair))
    if not moved:
        drowned = [b["path"] for a, b in pairs if _distance(a, b) and _rounding(a, b) > _DROWNED * _size(a, b)]
        return Values(drowned=_some(drowned) or None)
    if other := _other_inputs(before, after):
        return Values(unknown=f"the sweeps had other inputs ({other})")
    types = {leaf["path"]: leaf["dtype"] for leaf in new["outputs"] or ()}
    return Values(changed=_some([_described(a, b, types.get(b["path"], "")) for a, b in moved], "; "))


def _structure_changes(old: list[ArrayInfo] | None, new: list[ArrayInfo] | None) -> Iterator[str]:
    if old is None or new is None:
        return
    before, after = ({leaf["path"]: f"{leaf['dtype']}{leaf['shape']}" for leaf in side} for side in (old, new))
    for path in before | after:
        if path not in before or path not in after:
            yield f"{path} is {'new' if path in after else 'gone'}"
        elif before[path] != after[path]:
            yield f"{path} was {before[path]}, and is {after[path]}"


def _other_inputs(old: Fingerprints, new: Fingerprints) -> str:
    """By position, since their names are those of the function's parameters."""
    if len(old["inputs"]) != len(new["inputs"]):
        return f"{len(old['inputs'])} arrays, then {len(new['inputs'])}"
    return _some([b["path"] for a, b in zip(old["inputs"], new["inputs"], strict=True) if _differ(a, b)])


def _differ(old: Fingerprint, new: Fingerprint, least: float = 0.0) -> bool:
    allowed = max(_rounding(old, new), least * _size(old, new))
    return old["not_finite"] != new["not_finite"] or _distance(old, new) > allowed


def _distance(old: Fingerprint, new: Fingerprint) -> float:
    """The sums give an estimate, and the norms a lower bound."""
    return max(math.dist(old["sums"], new["sums"]), abs(old["norm"] - new["norm"]))


def _rounding(old: Fingerprint, new: Fingerprint) -> float:
    return math.hypot(old["rounding"], new["rounding"])


def _size(old: Fingerprint, new: Fingerprint) -> float:
    return old["norm"] or new["norm"]


def _part(old: Fingerprint, new: Fingerprint) -> float:
    return _distance(old, new) / (_size(old, new) or 1.0)


def _described(old: Fingerprint, new: Fingerprint, dtype: str) -> str:
    path = new["path"]
    if old["not_finite"] != new["not_finite"]:
        return f"{path} had {old['not_finite']:,} elements that are not finite, and has {new['not_finite']:,}"
    if "float" not in dtype and "complex" not in dtype:
        return f"{path} has other values"
    if abs(old["norm"] - new["norm"]) <= _rounding(old, new):
        return f"{path} moved, but kept its norm, as under a permutation or a change of sign"
    percent = float(f"{100 * _part(old, new):.1g}")  # eight sums tell no more than one digit
    return f"{path} moved by about {percent:g}%, its norm {old['norm']:.5g} -> {new['norm']:.5g}"


def _some(texts: list[str], separator: str | None = None) -> str:
    shown = texts if len(texts) <= _MOST_NAMED else [*texts[:_MOST_NAMED], f"{len(texts) - _MOST_NAMED:,} more"]
    return separator.join(shown) if separator else listed(shown)
