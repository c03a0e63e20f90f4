"""Algorithm and bus bandwidth, for a program that is little else than one collective."""

import math

from pipeline.hlo.traffic import message_bytes
from pipeline.sweep.records import Bandwidth, Record


def bandwidth(record: Record) -> Bandwidth | None:
    collectives, time = record["collectives"], record["time"]
    if not collectives or len(collectives) > 1 or time is None or record["status"] != "ok":
        return None
    (collective,) = collectives
    message = message_bytes(collective["kind"], collective["result_bytes"], collective["group_size"])
    if collective["executions"] != 1 or not message or not collective["sent_bytes"] or not time["median_s"]:
        return None
    # One array in and one of the same size out: the time of anything more would not be the collective's.
    inputs, outputs = record["inputs"] or [], record["outputs"] or []
    if len(inputs) != 1 or len(outputs) != 1 or inputs[0]["shape"] != outputs[0]["shape"]:
        return None
    held = inputs[0]["bytes"] * math.prod(inputs[0]["shard_shape"] or [1]) / max(1, math.prod(inputs[0]["shape"]))
    if message < held:
        return None
    return Bandwidth(
        kind=collective["kind"],
        message_bytes=message,
        algorithm_bytes_per_s=message / time["median_s"],
        bus_bytes_per_s=collective["sent_bytes"] / time["median_s"],
    )
