"""What the doctor's job shows of the nodes."""

from collections import Counter
from collections.abc import Iterator
from typing import TypedDict

from pipeline.drivers import OLDEST_DRIVER
from pipeline.errors import UsageError
from pipeline.results.folder import SweepFolder
from pipeline.results.records import Record
from pipeline.results.validation import read_as
from pipeline.sweep.doctor.lines import Line
from pipeline.targets import builtin_target
from pipeline.wording import counted, format_bytes, format_rate, listed

NOTES = "ranks"
# The first of these that a failure's words hold names the topic and what to try.
_CAUSES = (
    ("wrote no log", "folder", "Set out= to a folder that the nodes share."),
    ("cluster.setup failed", "Python", "Fix cluster.setup."),
    ("finds no GPU", "driver", "Set cluster.setup or cluster.python to an environment that suits the driver."),
    ("but JAX finds", "GPUs", "Set cluster.gpus_per_node or cluster.gpu_request."),
    ("cannot reach rank 0", "network", "Set cluster.interface."),
    ("SLURM", "job", "Set cluster.partition, cluster.account, cluster.qos or cluster.time to what it takes."),
    ("", "Python", "Set cluster.python or cluster.setup so that the nodes run a Python with Shardsweep."),
)


class _Note(TypedDict):
    rank: int
    host: str
    python: str
    visible: int
    cards: list[str]
    driver: str | None
    cuda: int | None


def read_job(folder: SweepFolder, records: list[Record]) -> Iterator[Line]:
    notes = [note for path in (folder.path / NOTES).glob("*.json") if (note := read_as(path, _Note))]
    place = next((record["environment"] for record in records if record["environment"]), None)
    if not notes or place is None:
        words = _failure(records[0])
        _, topic, advice = next(cause for cause in _CAUSES if cause[0] in words)
        yield Line(topic, "FAIL", f"{words} {advice}")
        yield Line("collectives", "not tried", "the job did not get that far")
        return
    notes.sort(key=lambda note: note["rank"])
    yield Line("folder", "pass", f"{listed(place['hosts'])} can read and write {folder.path}")
    versions = place["versions"]
    yield Line("Python", "pass", f"{notes[0]['python']}: Python {versions['python']}, JAX {versions.get('jax')}")
    if place["virtual_devices"]:
        yield Line("driver", "not tried", "the devices are virtual, on the CPU")
    else:
        drivers, cuda = listed(sorted({str(note["driver"]) for note in notes})), notes[0]["cuda"]
        needs = f" for CUDA {cuda}, which needs {OLDEST_DRIVER[cuda]}" if cuda else ""
        yield Line("driver", "pass", f"JAX's plugin{needs} opened {place['device_kind']} with driver {drivers}")
    if not place["virtual_devices"] or any(note["visible"] for note in notes):
        yield _cards(notes)
    for record in records:
        yield _collective(record, "" if place["virtual_devices"] else place["device_kind"])


def _cards(notes: list[_Note]) -> Line:
    shown = "; ".join(f"rank {note['rank']} has {note['host']}'s {listed(note['cards'])}" for note in notes)
    # A rank that sees only its own cards may be in a control group, where each is numbered from 0.
    open_to_all = [note for note in notes if note["visible"] != len(note["cards"])]
    shared = Counter((note["host"], card) for note in open_to_all for card in note["cards"])
    if max(shared.values(), default=1) > 1:
        return Line(
            "GPUs", "FAIL", f"{shown}. Ranks share a card; check cluster.gpu_request and cluster.gpus_per_node."
        )
    bound = len(open_to_all) < len(notes) and len({note["host"] for note in notes}) < len(notes)
    return Line("GPUs", "pass", shown + (". Each sees only its own, which can keep NCCL off NVLink" if bound else ""))


def _collective(record: Record, card: str) -> Line:
    across = bool(record["params"]["across"])
    topic, link = ("across nodes", "network_bandwidth") if across else ("within a node", "node_bandwidth")
    if record["status"] != "ok":
        key = "cluster.interface, or NCCL's variables" if across else "NCCL's variables"
        return Line(topic, "FAIL", f"The sum is {record['status']}: {_failure(record)} Set {key} in cluster.env.")
    if (bandwidth := record["bandwidth"]) is None:
        return Line(topic, "pass", f"a computation on {counted(record['devices'], 'device')} is right")
    rate = bandwidth["bus_bytes_per_s"]
    text = f"an all-reduce of {format_bytes(bandwidth['message_bytes'])} is right, at {format_rate(rate)}"
    if usual := _usual_rate(card, link):
        text += f", {rate / usual:.0%} of this card's usual {format_rate(usual)}"
        if rate < usual / 2:
            text += f". For plans, set target.{link}={rate:.3g}" + ("; try cluster.interface" if across else "")
    return Line(topic, "pass", text)


def _usual_rate(card: str, link: str) -> float | None:
    words = card.lower().replace("-", " ").split()
    if {"pcie", "nvl"}.intersection(words):  # the targets are SXM cards, whose links are others
        return None
    for word in words:
        try:
            rate: float | None = getattr(builtin_target(word), link)
        except UsageError:
            continue
        return rate
    return None


def _failure(record: Record) -> str:
    log = record["failure"] and record["failure"]["log"]
    return (record["reason"] or "The job ended with nothing done.") + (f" Its log is {log}." if log else "")
