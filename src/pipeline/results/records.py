"""The shape of `results.json`. What was not measured is None, never 0.

A new field also needs an entry in `migration.ADDED`, for the records that were written without it.
"""

from typing import Any, Literal, TypedDict, cast, get_args

from pipeline.results.axes import Value
from pipeline.results.location import Excuse, Location, NotFinite

FORMAT = 2

Status = Literal["ok", "wrong", "unchecked", "failed", "skipped", "planned", "pending"]
# A PartitionSpec as JSON: for each axis of the array, None, a mesh axis or a list of mesh axes.
Spec = list[str | list[str] | None]


class ArrayInfo(TypedDict):
    """One array among the inputs or outputs."""

    path: str
    shape: list[int]
    dtype: str
    bytes: int
    spec: Spec | None  # None where the layout has no name on the point's mesh
    shard_shape: list[int] | None
    multiplied: bool | None  # an input that a matmul or a model's lookup takes as it is, as they do weights
    scope: str | None  # of the first such operation, which names an array whose path is only a position
    parameter: bool | None  # an input that the program trains, or in one that trains nothing, multiplies as weights
    donation: Literal["reused", "unused"] | None


# With the other copies of a replicated output; with the same trace on one device; with a program for another mesh.
Compared = Literal["copies", "as_written", "another_mesh"]


class Check(TypedDict):
    size: int | None  # below the point's size when the reference fits one device only there
    max_abs_error: float | None  # the largest; among the elements beyond their tolerance, if there are any
    tolerance: float | None  # of that element
    replicas_differ: bool
    precision: str | None  # the float type whose rounding limited the check
    widened_from: list[str]  # the low-precision types that were replaced by it
    resolution: float | None  # the result, as it is written, is within about this part of an output's largest value
    upcast_resolution: float | None  # the same for the upcast programs, in which a finer fault would have shown
    note: str | None  # what kept the check from being finer
    compared: list[Compared] | None  # the comparisons that were made
    varied: list[str]  # the further inputs that were compared, in words; of a wrong result, the last shows it


class Fingerprint(TypedDict):
    path: str
    sums: list[float]  # two arrays' are about as far apart as the arrays
    norm: float
    rounding: float  # a distance that rounding may account for
    not_finite: int  # elements, which the sums leave out


class Fingerprints(TypedDict):
    inputs: list[Fingerprint]
    outputs: list[Fingerprint]
    constants: str | None  # a digest of the program's constants of low precision
    constants_rounding: float | None  # the part of an output that other such constants may round differently


class Time(TypedDict):
    median_s: float
    ci_low_s: float | None
    ci_high_s: float | None
    samples_s: list[float]  # each is the slowest rank's
    block_sizes: list[int]  # samples_s is these blocks, end to end
    turn_group: str  # points with one turn_group took turns: their blocks of equal index are neighbours in time
    compile_s: float | None
    placement_s: float


HeldAs = Literal["input", "output", "temporary"]


class CodeOrigin(TypedDict):
    """Where in the code something comes from."""

    source: str | None  # the frame that tells operations apart: "loss.py:21", "maxtext/layers/moe.py:5793"
    stack: list[str]  # the frames outside JAX, outermost first
    scope: str | None  # the name stack, "block_0/gate"; for several operations, a * stands for what differs


CLOSED_OVER = "closed-over arrays"  # the name of that part


class MemoryPart(CodeOrigin):
    """A part of a device's memory at the peak. Only temporaries have an origin."""

    what: HeldAs
    name: str  # a subtree of the inputs or outputs; for temporaries, the shape of the largest
    bytes: int
    kept: bool  # from the forward pass, for the backward one


class Memory(TypedDict):
    per_device_bytes: int | None  # inputs, read or not + closed-over arrays + outputs + temporaries - aliases
    host_bytes: int | None  # what a GPU keeps in pinned_host besides
    temporary_bytes: int | None
    unplaced_bytes: int | None  # unsharded inputs that the first device holds besides
    unsharded_bytes: int | None  # a plan of a large program leaves it out if the inputs alone overfill a GPU
    limit_bytes: int | None
    peak_bytes: int | None  # the allocator's, where the platform has one
    at_peak: list[MemoryPart] | None  # largest first


class Transfer(TypedDict):
    kind: Literal["host-to-device", "device-to-device"]
    shape: list[int] | None
    dtype: str | None
    bytes: int | None
    count: int


class CollectivePart(CodeOrigin):
    """One array of a collective that XLA merged."""

    result_bytes: int | None
    sent_bytes: int | None


class Collective(CodeOrigin):
    kind: str  # HLO's name, without -start
    result_bytes: int | None  # per device and execution
    result_shapes: list[list[int]]  # one for each array that it carries
    group_size: int | None
    mesh_axes: list[str] | None
    executions: int | None  # per call; None when it depends on data
    in_loop: bool
    per_iteration: int | None  # executions in one iteration of the nearest loop whose length depends on data
    counted: int | None  # executions that a run saw in one call, where they depend on data
    alone: bool  # the program computes nothing besides, so its time is this collective's
    sent_bytes: int | None  # modelled, per device and execution
    parts: list[CollectivePart]  # if XLA merged it from several lines; its own origin is then that of most bytes
    pattern: str | None  # one of PATTERNS
    use: str | None  # of one that has no pattern: what takes its result, such as "sort"
    part_of_input: float | None  # a gathered shard, against that of the largest input that it comes from
    rebuilds_axis: bool  # it gathers an axis as long as an input's sharded one
    excess: str | None  # why it sends more than its floor, such as "halo"
    needed: float | None  # then the share of its bytes that the floor allows


class Traffic(TypedDict):
    """The collectives of one line that are alike."""

    source: str | None
    scope: str | None
    kind: str
    mesh_axes: list[str] | None
    count: int | None  # executions per call; a merged collective counts at each of its lines
    sent_bytes: int | None  # per device and call
    iteration_bytes: int | None  # per device and iteration, in a loop whose length depends on data
    share: float | None  # of the bytes that are known
    pattern: str | None
    finding: str | None  # a code


class Loop(CodeOrigin):
    """One whose length depends on data."""

    sent_bytes: int | None  # per device and iteration, without those of such a loop inside it
    time_s: float | None  # predicted, of an iteration
    iterations: int | None  # that a run saw in one call, on the device with most


class Bandwidth(TypedDict):
    """As nccl-tests defines them, for a program that is one collective."""

    kind: str
    message_bytes: int
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float


class Throughput(TypedDict):
    unit: str
    per_call: float
    per_s: float | None  # in a plan, from the predicted time


class LineTime(TypedDict):
    source: str | None
    kind: str  # a collective's; else a kernel's, such as "matmul", or in a profile "compute" or "other"
    time_s: float


class Unmodelled(TypedDict):
    what: str
    source: str | None


Limit = Literal["arithmetic", "memory", "launches", "node", "network", "host"]
LIMITS: tuple[Limit, ...] = get_args(Limit)


class Predicted(TypedDict):
    """One call on one device of a plan's target."""

    time_s: float  # compute_s + exposed_s
    compute_s: float
    communication_s: float  # all collectives and copies to or from the host, hidden or not
    exposed_s: float  # the part of the communication that kernels do not hide
    flops: float
    utilization: float  # their rate, as a share of the GPU's peak for their types
    limits_s: dict[Limit, float]  # time_s, by what the device is waiting for
    lines: list[LineTime]  # longest first; they add up to compute_s + communication_s
    lower_bound: bool  # because something is unmodelled
    unmodelled: list[Unmodelled]


class Waste(CodeOrigin):
    """Memory or arithmetic of a device beyond its floor, as the engine measured it for the finding with this code."""

    code: str
    what: str
    amount: float  # bytes or flops
    total: float  # of which that is a part


class Cost(TypedDict):
    """What a device would save in a call."""

    sent_bytes: int | None
    memory_bytes: int | None
    flops: float | None
    time_s: float | None  # predicted
    share: float  # of the predicted time if there is one; else of the device's traffic, memory or arithmetic


class Finding(CodeOrigin):
    code: str
    cost: Cost | None  # None for a fault that has no price, such as a wrong result
    message: str
    source_text: str | None
    expected: bool  # listed in the workload's EXPECTED
    remedy: str | None  # the code in `message` that can be pasted
    # `message`, in parts.
    facts: list[str]  # what is wrong, then the evidence
    advice: str | None
    edits: list["Edit"]


class Edit(TypedDict):
    source: str | None
    old: str | None  # the text that `new` replaces; None for a line to add
    new: str


class Remedy(TypedDict):
    """What the engine worked out for the finding with this code and line."""

    code: str
    source: str | None
    change: str | None  # its kind; None if no code can be given
    edits: list[Edit]
    sent_bytes: int | None  # of the changed program, if that was compiled
    per_device_bytes: int | None


class FailureInfo(TypedDict):
    stage: str
    rank: int | None
    log: str | None  # relative to the sweep folder
    traceback: str | None


class Environment(TypedDict):
    """Where a point was measured, which on a cluster is not where the sweep was submitted."""

    device_kind: str  # the GPU, the plan's target, or the CPU's model
    virtual_devices: bool
    hosts: list[str]
    cpu_count: int
    versions: dict[str, str]
    xla_flags: str  # all of XLA_FLAGS, the user's own included
    job: str | None


class FoundLayout(TypedDict):
    """Of a point that a search found. Its mesh is the point's."""

    sentence: str
    split: dict[str, list[str]]  # for each mesh axis, the dimensions that it shards
    store: dict[str, str]  # for a mesh axis, "weights" or "optimizer"
    notes: list[str]  # on the whole search; only its first point has any
    file: str | None  # the workload in the sweep folder that has it as a variant
    code: str | None  # in plain JAX
    constraints: list[Edit]  # those that the code asks for


class OtherProgram(TypedDict):
    name: str
    source: str | None
    calls: int


class StepInfo(TypedDict):
    """The program of a script that the point is about."""

    name: str
    source: str | None  # where its function is defined
    call: int  # whose arguments were the inputs, counted from 1
    others: list[OtherProgram]  # that ran on several devices, most work first
    note: str | None  # what the stand-ins of a plan may have changed


Sought = Literal["size", "devices"]  # by `size=max` or `devices=min`


class Record(TypedDict):
    id: str  # unique within a sweep, the same in every sweep, and safe as a file name
    workload: str
    strategy: str
    devices: int
    processes: int
    nodes: int
    size: int | None  # global, under weak scaling too; None for a script that does not use it
    xla_flags: str | None  # the name of a set of flags
    params: dict[str, Value]  # a config group is given by its file's name
    asked_mesh: dict[str, int]  # the point's `mesh.AXIS` values
    env: dict[str, str]
    scaling: Literal["strong", "weak"]
    sought: Sought | None  # the axis on which its value was chosen
    command: list[str] | None  # of a script in a plan, with its values filled in and secrets hidden
    platform: str | None  # "cpu" or "gpu"
    status: Status
    reason: str | None
    check: Check | None
    location: Location | None  # of a wrong result
    excuse: Excuse | None
    not_finite: NotFinite | None
    fingerprints: Fingerprints | None
    mesh: dict[str, int] | None
    inputs: list[ArrayInfo] | None
    outputs: list[ArrayInfo] | None
    time: Time | None
    memory: Memory
    transfers: list[Transfer] | None
    collectives: list[Collective] | None
    traffic: list[Traffic] | None  # most bytes first
    loops: list[Loop] | None
    bandwidth: Bandwidth | None
    throughput: Throughput | None
    predicted: Predicted | None
    profile: list[LineTime] | None  # longest first
    trace: str | None  # relative to the sweep folder
    layout: FoundLayout | None
    recompiles: list[str | None] | None  # the line of each program that the second call compiled
    callback_shapes: list[list[int]] | None  # of the arrays that callbacks take and return
    waste: list[Waste] | None
    remedies: list[Remedy] | None
    findings: list[Finding]
    source_lines: dict[str, str] | None  # the text of the lines that have a figure or an edit
    expected: list[str]  # the codes and lines of findings that the workload intends
    source: str | None  # where the point's function is defined
    step: StepInfo | None
    failure: FailureInfo | None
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
    commit: str | None  # with "-dirty" if tracked files had changed


class Results(TypedDict):
    format: int
    sweep: SweepInfo
    points: list[Record]


def blank_record(**known: object) -> Record:
    """With nothing measured but what is `known`."""
    empty: dict[str, object] = {"params": {}, "asked_mesh": {}, "env": {}, "findings": [], "expected": []}
    memory = dict.fromkeys(Memory.__annotations__)
    return cast(Record, {**dict.fromkeys(Record.__annotations__), **empty, "memory": memory, **known})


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
        if collective["sent_bytes"] is None or (count := executions_of(collective)) is None:
            return None
        total += collective["sent_bytes"] * count
    return total


def executions_of(collective: Collective) -> int | None:
    """In one call: what the program says, or else what a run saw."""
    return collective["counted"] if collective["executions"] is None else collective["executions"]
