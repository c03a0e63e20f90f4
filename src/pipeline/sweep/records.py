"""The shape of `results.json`. What was not measured is None, never 0."""

from typing import Any, Literal, TypedDict

FORMAT = 1

Status = Literal["ok", "wrong", "unchecked", "failed", "skipped", "planned", "pending"]
# A PartitionSpec as JSON: for each axis of the array, None, a mesh axis or a list of mesh axes.
Spec = list[str | list[str] | None]


class Leaf(TypedDict):
    """One array among the inputs or outputs."""

    path: str
    shape: list[int]
    dtype: str
    bytes: int
    spec: Spec | None  # None where the layout has no name on the point's mesh
    shard_shape: list[int] | None


class Check(TypedDict):
    size: int  # below the point's size when the reference fits one device only there
    max_abs_error: float | None  # the largest; among the elements beyond their tolerance, if there are any
    tolerance: float | None  # of that element
    replicas_differ: bool


class Time(TypedDict):
    median_s: float
    ci_low_s: float | None
    ci_high_s: float | None
    samples_s: list[float]
    block_sizes: list[int]  # samples_s is these blocks, end to end
    turn_group: str  # points with one turn_group took turns: their blocks of equal index are neighbours in time
    compile_s: float | None
    placement_s: float


class Memory(TypedDict):
    per_device_bytes: int | None  # the compiler's: arguments + outputs + temporaries - aliases
    temporary_bytes: int | None
    unplaced_bytes: int | None  # whole inputs that the first device holds besides
    unsharded_bytes: int | None
    limit_bytes: int | None
    peak_bytes: int | None  # the allocator's, where the platform has one


class Transfer(TypedDict):
    kind: Literal["host-to-device", "device-to-device"]
    shape: list[int] | None
    dtype: str | None
    bytes: int | None
    count: int


class Collective(TypedDict):
    kind: str  # HLO's name, without -start
    result_bytes: int | None  # per device and execution
    result_shapes: list[list[int]]  # one for each array that it carries
    group_size: int | None
    mesh_axes: list[str] | None
    executions: int | None  # per call; None when it depends on data
    in_loop: bool
    alone: bool  # the program computes nothing besides, so its time is this collective's
    sent_bytes: int | None  # modelled, per device and execution
    source: str | None  # "loss.py:21"


class Bandwidth(TypedDict):
    """As nccl-tests defines them, for a program that is one collective."""

    kind: str
    message_bytes: int
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float


class Finding(TypedDict):
    code: str
    message: str
    source: str | None
    source_text: str | None
    expected: bool  # listed in the workload's EXPECTED


class Failure(TypedDict):
    stage: str
    rank: int | None
    log: str | None  # relative to the sweep folder
    traceback: str | None


class Environment(TypedDict):
    """Where a point was measured, which on a cluster is not where the sweep was submitted."""

    device_kind: str  # the card, the plan's target, or the CPU's model
    virtual_devices: bool
    hosts: list[str]
    cpu_count: int
    versions: dict[str, str]
    xla_flags: str  # all of XLA_FLAGS, the user's own included
    job: str | None


class Record(TypedDict):
    id: str  # unique within a sweep, the same in every sweep, and safe as a file name
    workload: str
    strategy: str
    devices: int
    processes: int
    nodes: int
    size: int  # global, under weak scaling too
    xla_flags: str | None  # the name of a set of flags
    scaling: Literal["strong", "weak"]
    platform: str | None  # "cpu" or "gpu"
    status: Status
    reason: str | None
    check: Check | None
    mesh: dict[str, int] | None
    inputs: list[Leaf] | None
    outputs: list[Leaf] | None
    time: Time | None
    memory: Memory
    transfers: list[Transfer] | None
    collectives: list[Collective] | None
    bandwidth: Bandwidth | None
    findings: list[Finding]
    expected: list[str]
    source: str | None  # where the point's function is defined
    failure: Failure | None
    environment: Environment | None


class SweepInfo(TypedDict):
    id: str
    name: str
    verb: Literal["run", "plan"]
    created: str  # ISO 8601, UTC
    command: str
    config: dict[str, Any]
    versions: dict[str, str]
    hardware: dict[str, Any]  # of the submitting machine, with "devices": the kinds that the points ran on
    xla_flags: dict[str, str]  # name -> flags; "XLA_FLAGS" holds the user's own, if any
    commit: str | None


class Results(TypedDict):
    format: int
    sweep: SweepInfo
    points: list[Record]


def fits(record: Record) -> bool | None:
    """Whether the fullest device has room for the point; None where need or limit is unknown."""
    need, limit = needed_bytes(record), record["memory"]["limit_bytes"]
    return None if need is None or limit is None else need <= limit


def needed_bytes(record: Record) -> int | None:
    memory = record["memory"]
    if memory["per_device_bytes"] is None:
        return None
    return memory["per_device_bytes"] + (memory["unplaced_bytes"] or 0)


def sent_bytes(record: Record) -> int | None:
    """Bytes that a device sends in one call; None where a size or a count is unknown."""
    if record["collectives"] is None:
        return None
    total = 0
    for collective in record["collectives"]:
        if collective["sent_bytes"] is None or collective["executions"] is None:
            return None
        total += collective["sent_bytes"] * collective["executions"]
    return total
