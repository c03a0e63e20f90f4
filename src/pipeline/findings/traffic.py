"""What the findings about collectives share."""

import json
import math
from collections.abc import Iterable, Sequence

from pipeline.analysis.selection import grouped
from pipeline.analysis.senders import sending
from pipeline.findings import costs
from pipeline.findings.inputs import compiled_bytes, held_bytes, is_trifle
from pipeline.results.records import Collective, Record
from pipeline.wording import counted, format_bytes

_LEAST_OF_INPUTS, _LEAST_SHARE = 0.02, 0.05  # of what a device holds; of its traffic, or of the predicted time
_MORE_MEMORY = 1.1  # that a fix may cost


def with_excess(record: Record, *causes: str) -> list[Collective]:
    """Those that send more than their floor, whatever their pattern."""
    return [each for each in sending(record) if each["excess"] in causes]


def matters(collectives: Sequence[Collective], record: Record) -> bool:
    cost = costs.of_traffic(collectives, record)
    spare = cost["sent_bytes"] or 0
    is_large = spare >= _LEAST_OF_INPUTS * held_bytes(record) and not is_trifle(spare, record)
    return is_large and cost["share"] >= _LEAST_SHARE


def is_saved(collectives: Sequence[Collective], before: Record, after: Record) -> bool:
    return saves(collectives, before, after) and compiled_bytes(after) <= _MORE_MEMORY * compiled_bytes(before)


def saves(collectives: Sequence[Collective], before: Record, after: Record) -> bool:
    """Whether a changed program sends less, by at least half of what these waste."""
    spare = sum(costs.sent(each) * (1 - (each["needed"] or 0)) for each in collectives)
    saved = sum(map(costs.sent, sending(before))) - sum(map(costs.sent, sending(after)))
    return saved >= spare / 2


def unexplained(record: Record) -> list[Collective]:
    """Those that belong to no pattern."""
    if record["devices"] == 1 or not record["inputs"]:
        return []
    return [collective for collective in sending(record) if not collective["pattern"]]


def costly(record: Record, *uses: str) -> list[Collective]:
    """The unexplained ones that have one of these uses, and are no trifle."""
    return [each for each in unexplained(record) if each["use"] in uses and not sends_a_trifle(each, record)]


def sends_a_trifle(collective: Collective, record: Record) -> bool:
    return is_trifle(largest_array_bytes(collective) * (collective["executions"] or 1), record)


def by_line(collectives: Iterable[Collective]) -> dict[str | None, list[Collective]]:
    return grouped(collectives, lambda collective: collective["source"])


def largest_array_bytes(collective: Collective) -> int:
    """XLA merges collectives, and many small arrays are not one large one."""
    if collective["kind"] == "all-to-all":  # on a CPU it has a piece for each device
        return collective["result_bytes"] or 0
    elements = [math.prod(shape) for shape in collective["result_shapes"]] or [1]
    return (collective["result_bytes"] or 0) * max(elements) // max(1, sum(elements))


def bytes_per_call(collective: Collective) -> int:
    return (collective["result_bytes"] or 0) * (collective["executions"] or 1)


def largest_in_words(collectives: Sequence[Collective], record: Record) -> str:
    """'all-gather of 4 MiB over "x"', with the mesh axes of them all, since XLA may gather one axis at a time."""
    largest = max(collectives, key=largest_array_bytes)
    amount = "" if largest["result_bytes"] is None else f" of {format_bytes(largest_array_bytes(largest))}"
    used = {axis for collective in collectives for axis in collective["mesh_axes"] or []}
    axes = [axis for axis in record["mesh"] or {} if axis in used]
    over = spelt_axes(axes) if axes else counted(largest["group_size"] or record["devices"], "device")
    return f"{largest['kind']}{amount} over {over}"


def how_often(collective: Collective) -> str:
    return f"{collective['executions']:,} times a call" if collective["executions"] else "as often as the data decides"


def spelt_axes(axes: Sequence[str]) -> str:
    """As in a `PartitionSpec` or a call of `psum`."""
    names = [json.dumps(axis, ensure_ascii=False) for axis in axes]
    return "None" if not names else names[0] if len(names) == 1 else f"({', '.join(names)})"
