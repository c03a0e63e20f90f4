"""Algorithm and bus bandwidth, for a program that is nothing but one collective."""

from pipeline.hlo.traffic import message_bytes
from pipeline.results.records import Bandwidth, Record


def bandwidth(record: Record) -> Bandwidth | None:
    collectives, time = record["collectives"], record["time"]
    if not collectives or not collectives[0]["alone"] or time is None or record["status"] != "ok":
        return None
    (collective,) = collectives
    message = message_bytes(collective["kind"], collective["result_bytes"], collective["group_size"])
    if collective["executions"] != 1 or not message or not collective["sent_bytes"] or not time["median_s"]:
        return None
    return Bandwidth(
        kind=collective["kind"],
        message_bytes=message,
        algorithm_bytes_per_s=message / time["median_s"],
        bus_bytes_per_s=collective["sent_bytes"] / time["median_s"],
    )
