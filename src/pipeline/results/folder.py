"""The sweep folder, which is the truth: everything else is a view of it. docs/results.md has its layout."""

import contextlib
import dataclasses
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.config import schema
from pipeline.config.sections import Cluster, Config
from pipeline.errors import UsageError
from pipeline.privacy import Secrets, public_config, public_sweep
from pipeline.results.assignment import PlanSettings, RankSettings
from pipeline.results.axes import Axes
from pipeline.results.copies import quoted_line
from pipeline.results.files import keep_private, names_in, read_json, write_atomically, write_json
from pipeline.results.migration import Relabelling, upgraded_manifest, upgraded_sweep
from pipeline.results.points import Point, WorkloadInfo
from pipeline.results.records import FORMAT, Record, Results, SweepInfo
from pipeline.results.validation import DamagedError, converted, migrated, valid_record
from pipeline.results.writer import RecordWriter, record_path

_OURS = (
    *("sweep.json", "config.yaml", "results.json", "results.csv", "report.html"),
    *("points", "programs", "traces", "plots", "source", "jobs"),
)


@dataclass(frozen=True)
class Manifest:
    """What a sweep set out to do. It is written once, but for the points that are chosen on the way."""

    sweep: SweepInfo
    cwd: str
    environment: dict[str, str]  # the variables that shape a measurement, as they were at submission
    workloads: dict[str, WorkloadInfo]
    points: list[Point]
    secret_values: list[str] = dataclasses.field(default_factory=list)  # also those that the config alone does not show

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets(self.sweep["config"], known=self.secret_values)

    def variables(self, point: Point) -> dict[str, str]:
        """What the point's ranks are given, secrets included. A plan for a cluster runs here, without the nodes'."""
        cluster = self.config.cluster
        return ({} if self.planning and cluster.kind == "slurm" else cluster.env) | point.variables

    def rank_settings(self, job: str, rank: int, local_rank: int) -> RankSettings:
        config = self.config
        return RankSettings(
            job,
            rank,
            local_rank,
            self.platform,
            config.device_memory,
            config.cluster.startup_timeout_s,
            config.profile,
            config.vary_inputs,
        )

    @property
    def plan_settings(self) -> PlanSettings:
        config = self.config
        return PlanSettings(
            dataclasses.asdict(config.target),
            config.device_memory or config.target.limit_bytes,
            config.cluster.kind == "slurm",
        )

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
        self.damaged: dict[str, str] = {}  # by point: what is wrong with its record's file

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
        self.refuse_if_taken()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.source.mkdir()  # only one of two sweeps that start at once gets past this
        except FileExistsError:
            raise UsageError(f"{self.path} already holds a sweep; `resume` it, or choose another out.") from None
        try:
            shutil.copytree(source, self.source, dirs_exist_ok=True)
            (self.path / "points").mkdir()  # now, since NFS would remember for a minute that it was missing
            self.jobs.mkdir(mode=0o700)  # logs hold whatever a user's program prints
            self._write_settings(manifest)
        except BaseException:
            self.discard()
            raise

    def replace_points(self, points: list[Point]) -> None:
        """For a search, which knows its points only at its end, and for `size=max` and `devices=min`."""
        self._write_manifest(dataclasses.replace(self.manifest, points=points))

    def read_again(self) -> None:
        """Another process may have added points."""
        for name in ("_opened", "_points"):
            vars(self).pop(name, None)

    def replace_cluster(self, cluster: Cluster) -> None:
        sweep = self.manifest.sweep.copy()
        sweep["config"] = sweep["config"] | {"cluster": dataclasses.asdict(cluster)}
        self._write_settings(dataclasses.replace(self.manifest, sweep=sweep))

    def tighten(self) -> None:
        """Hides what a folder of format 1 shows of its secrets. Its views are then to be written anew."""
        manifest, relabelling = self._opened
        if relabelling is None:
            return
        for name in ("sweep.json", "jobs", "detached.log"):
            keep_private(self.path / name)
        if public_config(manifest.sweep["config"], manifest.secrets) == manifest.sweep["config"]:
            return
        self._write_config(manifest)
        for path in sorted(self.path.rglob("*"), reverse=True):  # a folder after what it holds
            renamed = path.with_name(relabelling.name(path.name))
            if not renamed.exists():
                path.rename(renamed)
        for record in filter(None, map(self.read_record, self.recorded_ids())):
            self.write_record(record)
        self._scrub_layouts()

    def _scrub_layouts(self) -> None:
        """A search writes the arguments of `build` into them."""
        for path in self.path.glob("layouts*.py"):
            if (text := self.manifest.secrets.scrubbed(path.read_text())) != path.read_text():
                write_atomically(path, text)

    def _write_settings(self, manifest: Manifest) -> None:
        self._write_config(manifest)
        self._write_manifest(manifest)

    def _write_config(self, manifest: Manifest) -> None:
        from pipeline.config.config_text import as_sweep_file, literal_config  # here, since no rank needs YAML

        config_yaml = as_sweep_file(public_config(literal_config(manifest.sweep["config"]), manifest.secrets))
        write_atomically(self.path / "config.yaml", config_yaml)

    def _write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / "sweep.json", {"format": FORMAT, **dataclasses.asdict(manifest)}, mode=0o600)
        self.read_again()

    def discard(self) -> None:
        """Undo `create`, for a sweep of which nothing was launched."""
        for path in (self.path / name for name in _OURS):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for lock in self.path.glob(".*.lease"):
            lock.unlink(missing_ok=True)
        if not any(self.path.iterdir()):
            self.path.rmdir()

    @property
    def manifest(self) -> Manifest:
        return self._opened[0]

    @cached_property
    def _opened(self) -> tuple[Manifest, Relabelling | None]:
        _read_versioned(self.path / "results.json")  # refuses a newer format
        path = self.path / "sweep.json"
        content = _read_versioned(path)
        if content is None:
            problem = "is damaged" if path.exists() else "does not exist"
            raise UsageError(f"{self.path} cannot be opened as a sweep folder: its sweep.json {problem}.")
        try:
            if content["format"] == FORMAT:
                return converted(content, Manifest), None
            stored = converted(migrated(content, upgraded_manifest), Manifest)
        except DamagedError as error:
            raise UsageError(f"{self.path} cannot be opened: its sweep.json is damaged ({error}).") from None
        secrets = Secrets(stored.sweep["config"], inherited=False)  # the labels must not depend on who reads it
        points = secrets.labelled(stored.points)
        return dataclasses.replace(stored, points=points), Relabelling(stored.points, points)

    def stored_results(self) -> Results | None:
        return read_results(self.path / "results.json")

    @property
    def writer(self) -> RecordWriter:
        return RecordWriter(self.path, self.manifest.secrets)

    def write_record(self, record: Record) -> None:
        self.writer.write_record(record)

    def write_answer(self, name: str, content: bytes) -> None:
        write_atomically(self.jobs / "answers" / f"{name}.npz", content, durable=False)

    def read_answer(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):  # the job then works it out
            return (self.jobs / "answers" / f"{name}.npz").read_bytes()
        return None

    def read_record(self, point_id: str) -> Record | None:
        path, relabelling = self._record_path(point_id), self._opened[1]
        if relabelling and not path.exists():
            path = self._record_path(relabelling.former_id(point_id))
        try:
            return self._own_record(read_json(path), point_id)
        except DamagedError as error:
            if path.exists():
                self.damaged[point_id] = str(error) if read_json(path) is not None else "it is not whole JSON"
            return None

    def _own_record(self, content: object, point_id: str) -> Record:
        record, point = self._migrated(content), self._points.get(point_id)
        if record["id"] != point_id or (point is not None and Axes.of(record).key() != point.key()):
            raise DamagedError("its axes are not those of its point")
        return record

    def _migrated(self, content: object) -> Record:
        record, (manifest, relabelling) = valid_record(content), self._opened
        return manifest.secrets.scrubbed_record(relabelling.record(record)) if relabelling else record

    @cached_property
    def _points(self) -> dict[str, Point]:
        return {point.id: point for point in self.manifest.points}

    def forget_record(self, point_id: str) -> None:
        self._record_path(point_id).unlink(missing_ok=True)

    def recorded_ids(self) -> set[str]:
        ids, relabelling = {name.removesuffix(".json") for name in names_in(self.path / "points")}, self._opened[1]
        return set(map(relabelling.name, ids)) if relabelling else ids

    def records(self) -> list[Record]:
        """A record for each point, in the grid's order. A damaged one is taken from results.json if that has it."""
        recorded = self.recorded_ids()
        found = {point.id: self.read_record(point.id) for point in self.manifest.points if point.id in recorded}
        if None in found.values():
            copies = (_read_versioned(self.path / "results.json") or {}).get("points")
            for copy in copies if isinstance(copies, list) else ():
                with contextlib.suppress(DamagedError):
                    if (point_id := self._migrated(copy)["id"]) in found and found[point_id] is None:
                        found[point_id] = self._own_record(copy, point_id)
        return [found.get(point.id) or self._unmeasured(point) for point in self.manifest.points]

    def source_line(self, workload: str, source: str) -> str | None:
        """The text at a place such as `loss.py:21`, from the sweep's copies."""
        text = quoted_line(self.source / workload, source)
        return text and self.manifest.secrets.scrubbed(text)

    def _unmeasured(self, point: Point) -> Record:
        return point.record("skipped" if point.skipped else "pending", self.manifest.platform, point.skipped)

    def _record_path(self, point_id: str) -> Path:
        return record_path(self.path, point_id)


def read_results(path: Path) -> Results | None:
    """None if the file is missing or not JSON of ours."""
    content = _read_versioned(path)
    if content is None or "points" not in content:
        return None
    try:
        points = [valid_record(record) for record in converted(content["points"], list[object])]
        if content["format"] == FORMAT:
            return Results(format=FORMAT, sweep=converted(content.get("sweep"), SweepInfo), points=points)
        sweep = converted(migrated(content.get("sweep"), upgraded_sweep), SweepInfo)
    except DamagedError as error:
        raise UsageError(f"{path} is damaged ({error}); `collect` writes it anew from its folder.") from None
    secrets, axes = Secrets(sweep["config"], inherited=False), list(map(Axes.of, points))
    relabelling = Relabelling(axes, secrets.labelled(axes))
    points = [secrets.scrubbed_record(relabelling.record(record)) for record in points]
    return Results(format=FORMAT, sweep=public_sweep(sweep, secrets), points=points)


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
