"""What the terminal's table, the report's and MLflow's say of a point, in the same words."""

from collections.abc import Sequence
from typing import Literal

from pipeline.analysis.phrases import factor, percent
from pipeline.analysis.predictions import is_bound
from pipeline.analysis.standings import Standing
from pipeline.results.axes import PLAIN_AXES, Axes, Value
from pipeline.results.records import Record, fits, needed_bytes, sent_bytes
from pipeline.wording import format_amount, format_bytes, format_rate, format_seconds


def family_axes(record: Record) -> dict[str, Value]:
    """The point's `params.*`, `mesh.*` and `env.*`."""
    return {name: value for name, value in Axes.of(record).flat().items() if name not in PLAIN_AXES}


def whole_mesh(record: Record) -> dict[str, int]:
    """A point that never got a mesh has the lengths that it asked for."""
    return record["mesh"] or record["asked_mesh"]


def shown_mesh(record: Record) -> dict[str, int]:
    """Without the axes of length 1, which shard nothing, unless the user set them."""
    return {axis: length for axis, length in whole_mesh(record).items() if length != 1 or axis in record["asked_mesh"]}


def mesh_text(record: Record) -> str | None:
    """'data=4,model=2'."""
    return _spelt_mesh(shown_mesh(record))


def whole_mesh_text(record: Record) -> str | None:
    return _spelt_mesh(whole_mesh(record))


def _spelt_mesh(mesh: dict[str, int]) -> str | None:
    return ",".join(f"{axis}={length}" for axis, length in mesh.items()) or None


def meshes_tell(points: Sequence[Record]) -> bool:
    """Whether meshes say more than device counts do."""
    return any(point["asked_mesh"] or len(point["mesh"] or {}) > 1 for point in points)


def rank_text(standing: Standing | None) -> str | None:
    if standing is None:
        return None
    return "≥ " * standing.bound + factor(standing.ratio.value) if standing.ratio else standing.outcome


def bus_text(record: Record) -> str | None:
    return record["bandwidth"] and format_rate(record["bandwidth"]["bus_bytes_per_s"])


def memory_text(record: Record) -> str | None:
    return None if (need := needed_bytes(record)) is None else format_bytes(need)


def fits_text(record: Record) -> str | None:
    return {True: "yes", False: "no", None: None}[fits(record)]


def sent_text(record: Record) -> str | None:
    sent = sent_bytes(record)
    return None if record["collectives"] is None else "unknown" if sent is None else format_bytes(sent)


def finding_codes(record: Record, *, expected: bool = False) -> str | None:
    return " ".join(sorted({f["code"] for f in record["findings"] if f["expected"] == expected})) or None


def predicted_text(part: Literal["time_s", "compute_s", "exposed_s"], record: Record) -> str | None:
    if (predicted := record["predicted"]) is None:
        return None
    return "≥ " * (predicted["lower_bound"] and part == "time_s") + format_seconds(predicted[part])


def utilisation_text(record: Record) -> str | None:
    # With work left out, both the time and the arithmetic are too low, so their ratio bounds nothing.
    predicted = record["predicted"]
    return percent(predicted["utilization"]) if predicted and not predicted["lower_bound"] else None


def throughput_text(unit: str, record: Record) -> str | None:
    return None if (rate := throughput_in(unit, record)) is None else "≤ " * is_bound(record) + format_amount(rate)


def work_units(points: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(point["throughput"]["unit"] for point in points if point["throughput"]))


def throughput_in(unit: str, record: Record) -> float | None:
    work = record["throughput"]
    return work["per_s"] if work and work["unit"] == unit else None
