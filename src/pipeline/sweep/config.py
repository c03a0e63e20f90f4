"""The keys of a sweep and the values they take. Defaults are in `conf/`."""

import re
from dataclasses import dataclass
from typing import Any

from pipeline.sweep import schema
from pipeline.sweep.quantities import parse_bytes, parse_count, parse_counts, split_items
from pipeline.sweep.schema import key, one_of, optional, text
from pipeline.sweep.target import Target, parse_target
from pipeline.wording import suggestion

FINDING_CODES = (
    "wrong_result",
    "replicas_differ",
    "full_gather",
    "output_replicated",
    "collective_in_loop",
    "no_memory_saving",
    "transfer_per_call",
    "wont_fit",
)
PER_NODE, PER_DEVICE = "per_node", "per_device"
NO_TRACKING = "none"

# Each job is sized for its batch and found again by its name and logs.
_OUR_SBATCH_OPTIONS = frozenset(
    {"nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task"}
    | {"job-name", "output", "error", "array", "wait", "wrap", "parsable", "test-only", "clusters"}
)


def finding_codes(value: object) -> list[str]:
    known = (*FINDING_CODES, "slower")
    codes = [name.lower() for name in schema.names(value)]
    for code in codes:
        if code not in known:
            raise ValueError(f"names no finding '{code}'; {suggestion(code, known)}")
    return codes


def _processes(value: object) -> list[int | str]:
    counts: list[int | str] = []
    for item in split_items(value):
        counts += [str(item).lower()] if str(item).lower() in (PER_NODE, PER_DEVICE) else parse_counts(item)
    return counts


def _flag_sets(value: object) -> dict[str, str]:
    sets = {name: " ".join(schema.lines(flags)) if flags else "" for name, flags in schema.mapping(value).items()}
    for name, flags in sets.items():
        if flags and not flags.lstrip().startswith("--"):
            raise ValueError(f"gives '{name}' a value that is not a flag such as --xla_gpu_autotune_level=0")
    return sets


def _exclusions(value: object) -> list[dict[str, list[Any]]]:
    readers: dict[str, schema.Reader[list[Any]]] = {
        "workload": schema.names,
        "strategy": schema.names,
        "devices": parse_counts,
        "processes": parse_counts,
        "size": parse_counts,
        "xla_flags": schema.names,
    }
    rules = [schema.mapping(rule) for rule in (value if isinstance(value, list) else [value])]
    for rule in rules:
        schema.refuse_unknown_keys(rule, readers, "exclude.")
    return [{axis: readers[axis](values) for axis, values in rule.items()} for rule in rules if rule]


def _slurm_time(value: object) -> str:
    if units := re.fullmatch(r"(?:(\d+)h)?(?:(\d+)m(?:in)?)?", text(value).lower()):
        return str(int(units[1] or 0) * 60 + int(units[2] or 0))
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text(value)):
        raise ValueError("must be minutes or a time such as 1:30:00 or 2h")
    return text(value)


def _slurm_memory(value: object) -> str:
    amount = re.fullmatch(r"(0)|(\d+)\s*([KMGT])I?B?", text(value).upper())
    if amount is None:
        raise ValueError("must be a whole amount with a unit, such as 64G, or 0 for all of a node's")
    return amount[1] or amount[2] + amount[3]


def _environment(value: object) -> dict[str, str]:
    variables = schema.mapping(value)
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
            raise ValueError(f"holds '{name}', which cannot name an environment variable")
    return {name: str(item).lower() if isinstance(item, bool) else str(item) for name, item in variables.items()}


def _sbatch_options(value: object) -> dict[str, Any]:
    options = {name.lstrip("-").replace("_", "-"): item for name, item in schema.mapping(value).items()}
    if ours := sorted(_OUR_SBATCH_OPTIONS.intersection(options)):
        raise ValueError(f"holds --{ours[0]}, which would stop a job from being sized or followed for its batch")
    return options


@dataclass(frozen=True)
class Timing:
    samples: int | None = key(optional(parse_count))
    budget_s: float = key(schema.seconds)


@dataclass(frozen=True)
class Grid:
    workload: list[str] = key(lambda value: [] if value is None else schema.names(value))
    strategy: list[str] | None = key(optional(schema.names))
    devices: list[int] = key(parse_counts)
    processes: list[int | str] | None = key(optional(_processes))
    size: list[int] = key(parse_counts)
    xla_flags: dict[str, str] = key(_flag_sets)
    scaling: str = key(one_of("strong", "weak"))
    exclude: list[dict[str, list[Any]]] = key(_exclusions)
    timing: Timing = key(lambda value: schema.build(Timing, value, "timing."))
    timeout_s: float = key(schema.seconds)


@dataclass(frozen=True)
class Cluster:
    kind: str = key(one_of("local", "slurm"))
    platform: str = key(one_of("auto", "cpu", "gpu"))
    env: dict[str, str] = key(_environment)
    max_retries: int = key(schema.whole)
    startup_timeout_s: float = key(schema.seconds)
    # Only SLURM has the rest.
    partition: str | None = key(optional(text), default=None)
    account: str | None = key(optional(text), default=None)
    qos: str | None = key(optional(text), default=None)
    constraint: str | None = key(optional(text), default=None)
    gpus_per_node: int | None = key(optional(parse_count), default=None)
    gpu_type: str | None = key(optional(text), default=None)
    time: str | None = key(optional(_slurm_time), default=None)
    memory: str | None = key(optional(_slurm_memory), default=None)
    cpus_per_gpu: int | None = key(optional(parse_count), default=None)
    cpus_per_task: int | None = key(optional(parse_count), default=None)
    exclusive: bool = key(schema.flag, default=False)
    setup: list[str] = key(schema.lines, default_factory=list)
    sbatch: dict[str, Any] = key(_sbatch_options, default_factory=dict)
    python: str | None = key(optional(text), default=None)
    interface: str | None = key(optional(text), default=None)
    max_jobs: int = key(parse_count, default=1)


@dataclass(frozen=True)
class Tracking:
    uri: str | None = key(optional(text))
    experiment: str = key(text)


@dataclass(frozen=True)
class Config:
    grids: list[Grid] = key(lambda grids: [schema.build(Grid, grid) for grid in grids])
    cluster: Cluster = key(lambda value: schema.build(Cluster, value, "cluster."))
    target: Target = key(parse_target)
    device_memory: int | None = key(optional(parse_bytes))
    fail_on: list[str] = key(finding_codes)
    min_difference: float = key(schema.number)
    detach: bool = key(schema.flag)
    out: str | None = key(optional(text))
    tracking: Tracking = key(lambda value: schema.build(Tracking, value, "tracking."))
