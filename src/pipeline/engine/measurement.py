"""One point on its way to a record: what its stages have found so far, and the loop that runs them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from pipeline.engine.tasks import Description, Task
from pipeline.failures import Failure, PointEndedError, describe_error
from pipeline.findings.reading import Compilation
from pipeline.numerics.comparison import Comparison
from pipeline.numerics.problem import Candidate
from pipeline.numerics.verdicts import Verdict
from pipeline.results.records import ArrayInfo, LineTime, Record, Remedy, Time, Transfer
from pipeline.runtime.executable import Executable
from pipeline.runtime.outputs import Output


class _Part(Protocol):
    def added_to(self, record: Record) -> Record: ...


@dataclass(frozen=True)
class Observation:
    """Of the second call. The first may copy constants once."""

    outputs: list[ArrayInfo]
    transfers: list[Transfer] | None
    recompiles: list[str | None]
    peak_bytes: int | None

    def added_to(self, record: Record) -> Record:
        memory = record["memory"] | {"peak_bytes": self.peak_bytes}
        return record | {
            "outputs": self.outputs,
            "transfers": self.transfers,
            "recompiles": self.recompiles,
            "memory": memory,
        }


@dataclass(frozen=True)
class Profile:
    lines: list[LineTime] | None
    trace: str | None  # its path in the sweep folder

    def added_to(self, record: Record) -> Record:
        return record | {"profile": self.lines, "trace": self.trace}


@dataclass(frozen=True, eq=False)
class Measurement:
    task: Task
    description: Description | None = None
    laid_out: Candidate | None = None
    compilation: Compilation | None = None
    fixes: list[Remedy] | None = None
    planned: bool = False
    unsharded_bytes: int | None = None
    lacking_room_bytes: int | None = None  # what a device had, if that was too little
    placement_s: float = 0.0
    observation: Observation | None = None
    outputs: list[Output] | None = None  # from the call until they have been localized
    comparison: Comparison | None = None  # likewise
    verdict: Verdict | None = None
    on_given_inputs: Verdict | None = None  # what stands if varied ones show nothing
    time: Time | None = None
    profile: Profile | None = None
    failure: Failure | None = None

    @property
    def candidate(self) -> Candidate:
        assert self.laid_out is not None
        return self.laid_out

    @property
    def executable(self) -> Executable:
        return self.candidate.executable

    @property
    def program_text(self) -> str | None:
        return self.compilation.text if self.compilation else None

    def record(self, log_of: Callable[[int], str | None] = lambda rank: None) -> Record:
        """`log_of` gives a rank's log."""
        record = self._before_any_result()
        parts: list[_Part | None] = [self.description, self.compilation, self.observation, self.verdict, self.profile]
        for part in filter(None, parts):
            record = part.added_to(record)
        record |= {"remedies": self.fixes, "time": self.time}
        seconds = self.time["median_s"] if self.time else record["predicted"] and record["predicted"]["time_s"]
        if (work := record["throughput"]) and seconds:
            record |= {"throughput": work | {"per_s": work["per_call"] / seconds}}
        return self.failure.added_to(record, log_of) if self.failure else record

    def _before_any_result(self) -> Record:
        point, site, devices = self.task.point, self.task.context.site, self.task.devices
        record = point.record("planned" if self.planned else "pending", site.platform)
        executable = self.laid_out and self.laid_out.executable
        limit = site.limit_bytes if self.lacking_room_bytes is None else self.lacking_room_bytes
        unplaced = executable.unplaced_bytes if executable else None
        # A target's devices have one process for each node.
        nodes = max(point.nodes, len({device.process_index for device in devices})) if site.target else point.nodes
        return record | {
            "nodes": nodes,
            "environment": site.environment,
            "mesh": dict(executable.mesh.shape) if executable else None,
            "inputs": executable.describe_inputs() if executable else None,
            "memory": record["memory"]
            | {"limit_bytes": limit, "unplaced_bytes": unplaced, "unsharded_bytes": self.unsharded_bytes},
        }


class Stage(NamedTuple):
    name: str  # as errors give it
    run: Callable[[Measurement], Measurement]


# Runs one stage. It raises PointEndedError for an error that belongs in the point's record.
Guard = Callable[[Measurement, Stage], Measurement]


def recording_errors(measurement: Measurement, stage: Stage) -> Measurement:
    try:
        return stage.run(measurement)
    except Exception as error:
        raise PointEndedError(describe_error(error, stage.name, 0)) from None


def run_stages(measurement: Measurement, stages: Iterable[Stage], guard: Guard = recording_errors) -> Measurement:
    """Until one ends the point. Every rank runs the same stages in the same order."""
    for stage in stages:
        if measurement.failure:
            break
        try:
            measurement = guard(measurement, stage)
        except PointEndedError as end:
            measurement = replace(measurement, outputs=None, comparison=None, failure=end.failure)
    return measurement
