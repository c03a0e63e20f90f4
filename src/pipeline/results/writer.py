"""What a rank writes into the sweep folder. This needs only the standard library."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.privacy import Secrets
from pipeline.results.copies import copy_named_files
from pipeline.results.files import write_atomically, write_json
from pipeline.results.records import Record
from pipeline.wording import clipped


@dataclass(frozen=True)
class RecordWriter:
    path: Path  # of the sweep folder
    secrets: Secrets

    def write_record(self, record: Record) -> None:
        """With its texts free of secrets, and cut to a size that can be shown. The rank's log has them whole."""
        record = self.secrets.scrubbed_record(record)
        record["reason"] = record["reason"] and clipped(record["reason"])
        if failure := record["failure"]:
            record["failure"] = failure | {"traceback": failure["traceback"] and clipped(failure["traceback"])}
        write_json(record_path(self.path, record["id"]), record)

    def write_sources(self, record: Record) -> None:
        copy_named_files(record, self.path / "source" / record["workload"])

    def write_program(self, point_id: str, text: str) -> None:
        write_atomically(self.path / "programs" / f"{point_id}.txt", text, durable=False)

    def write_trace(self, point_id: str, trace: bytes) -> str:
        """Returns its path within the folder."""
        name = f"traces/{point_id}.json.gz"
        write_atomically(self.path / name, trace, durable=False)
        return name


def record_path(folder: Path, point_id: str) -> Path:
    return folder / "points" / f"{point_id}.json"
