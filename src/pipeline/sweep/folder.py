"""The sweep folder, which is the truth: everything else is a view of it. docs/results.md has its layout."""

import dataclasses
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.sweep import schema
from pipeline.sweep.config import Config
from pipeline.sweep.files import names_in, read_json, write_atomically, write_json
from pipeline.sweep.points import Point, WorkloadInfo
from pipeline.sweep.provenance import without_passwords
from pipeline.sweep.records import FORMAT, Record, Results, SweepInfo

_OURS = (
    *("sweep.json", "config.yaml", "results.json", "results.csv", "report.html"),
    *("points", "programs", "plots", "source", "jobs"),
)


@dataclass(frozen=True)
class Manifest:
    """What a sweep set out to do. It is written once."""

    sweep: SweepInfo
    cwd: str
    environment: dict[str, str]  # the variables that shape a measurement, as they were at submission
    workloads: dict[str, WorkloadInfo]
    points: list[Point]

    @cached_property
    def config(self) -> Config:
        config: Config = schema.build(Config, self.sweep["config"])
        return config

    @property
    def planning(self) -> bool:
        return self.sweep["verb"] == "plan"

    @property
    def platform(self) -> str:
        return self.config.target.platform if self.planning else self.config.cluster.platform


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.source = self.path / "source"
        self.jobs = self.path / "jobs"
        self.cancelled = self.path / "cancelled"
        self.damaged: set[str] = set()  # ids of the points whose record file could not be read

    def refuse_if_taken(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"out={self.path} is a file; name a new folder.")
        if (self.path / "sweep.json").exists() or (self.path / "results.json").exists():
            raise UsageError(f"{self.path} already holds a sweep; `resume` it, or choose another out.")
        if taken := [name for name in _OURS if (self.path / name).exists()]:
            raise UsageError(
                f"{self.path} already holds '{taken[0]}', which a sweep would overwrite; choose another out."
            )

    def create(self, manifest: Manifest, source: Path) -> None:
        """The manifest comes last, so a folder that has one is whole."""
        import yaml  # here, since every rank imports this module and none needs that

        self.refuse_if_taken()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.source.mkdir()  # only one of two sweeps that start at once gets past this
        except FileExistsError:
            raise UsageError(f"{self.path} already holds a sweep; `resume` it, or choose another out.") from None
        try:
            shutil.copytree(source, self.source, dirs_exist_ok=True)
            config_yaml = yaml.safe_dump(manifest.sweep["config"], sort_keys=False, allow_unicode=True)
            write_atomically(self.path / "config.yaml", without_passwords(config_yaml))
            secret = without_passwords(str(manifest.sweep)) != str(manifest.sweep)
            content = {"format": FORMAT, **dataclasses.asdict(manifest)}
            write_json(self.path / "sweep.json", content, mode=0o600 if secret else 0o666)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        """Undo `create`, for a sweep of which nothing was launched."""
        for path in (self.path / name for name in _OURS):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for lock in self.path.glob(".*.lock"):
            lock.unlink()
        if not any(self.path.iterdir()):
            self.path.rmdir()

    @cached_property
    def manifest(self) -> Manifest:
        self.stored_results()  # refuses a newer format
        path = self.path / "sweep.json"
        content = _read_versioned(path)
        if content is None:
            problem = "is damaged" if path.exists() else "does not exist"
            raise UsageError(f"{self.path} cannot be opened as a sweep folder: its sweep.json {problem}.")
        del content["format"]
        content["workloads"] = {name: WorkloadInfo(**info) for name, info in content["workloads"].items()}
        content["points"] = [Point(**point) for point in content["points"]]
        return Manifest(**content)

    def stored_results(self) -> Results | None:
        return read_results(self.path / "results.json")

    def write_record(self, record: Record) -> None:
        write_json(self._record_path(record["id"]), record)

    def write_program(self, point_id: str, text: str) -> None:
        write_atomically(self.path / "programs" / f"{point_id}.txt", text, durable=False)

    def read_record(self, point_id: str) -> Record | None:
        record: Record | None = read_json(self._record_path(point_id))
        if isinstance(record, dict) and record.get("id") == point_id and "status" in record:
            return record
        if self._record_path(point_id).exists():
            self.damaged.add(point_id)
        return None

    def forget_record(self, point_id: str) -> None:
        self._record_path(point_id).unlink(missing_ok=True)

    def recorded_ids(self) -> set[str]:
        return {name.removesuffix(".json") for name in names_in(self.path / "points")}

    def records(self) -> list[Record]:
        """A record for each point, in the grid's order. A damaged one is taken from results.json if that has it."""
        recorded = self.recorded_ids()
        found = {point.id: self.read_record(point.id) for point in self.manifest.points if point.id in recorded}
        if None in found.values() and (stored := self.stored_results()):
            found |= {r["id"]: r for r in stored["points"] if r["id"] in found and found[r["id"]] is None}
        return [found.get(point.id) or self._unmeasured(point) for point in self.manifest.points]

    def source_line(self, workload: str, source: str) -> str | None:
        """The text at a place such as `loss.py:21`, from the sweep's copy of the workload."""
        name, _, number = source.rpartition(":")
        files = [path for path in (self.source / workload).rglob("*.py") if path.name == name]
        if len(files) != 1 or not number.isdigit():
            return None
        lines = files[0].read_bytes().splitlines()
        return lines[int(number) - 1].decode(errors="replace").strip() if 0 < int(number) <= len(lines) else None

    def _unmeasured(self, point: Point) -> Record:
        return point.record("skipped" if point.skipped else "pending", self.manifest.platform, point.skipped)

    def _record_path(self, point_id: str) -> Path:
        return self.path / "points" / f"{point_id}.json"


def read_results(path: Path) -> Results | None:
    results: Any = _read_versioned(path)
    return results if results is not None and "points" in results else None


def _read_versioned(path: Path) -> dict[str, Any] | None:
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        return None
    if content["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {content['format']}, newer than the format {FORMAT} that this version reads; "
            "upgrade shardsweep."
        )
    return content
