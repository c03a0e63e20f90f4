"""The keys of a sweep and the values they take. Defaults are in `conf/`."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from pipeline.config import parameters, schema, scripts
from pipeline.config.quantities import parse_bytes, parse_count, parse_counts
from pipeline.config.schema import key, one_of, optional, text
from pipeline.config.syntax import as_typed, split_words
from pipeline.errors import UsageError
from pipeline.results.axes import FAMILIES, PLAIN_AXES, Value
from pipeline.results.codes import COLLECTIVE_KINDS, FINDING_CODES
from pipeline.results.commands import parse_command
from pipeline.results.points import FIRST_COUNT
from pipeline.results.records import Sought
from pipeline.targets import Target, parse_target
from pipeline.wording import suggestion

PER_NODE, PER_DEVICE = "per_node", "per_device"
ALL_STRATEGIES = "all"
LARGEST, FEWEST = "max", "min"
_FIRST_SIZE = 64  # at least, for `size=max`
NO_TRACKING = "none"
ONLY_IN_COMPARE = ("slower", "changed")

# Each job is sized for its batch and found again by its name and logs.
_OUR_SBATCH_OPTIONS = frozenset(
    {"nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task"}
    | {"job-name", "output", "error", "array", "wait", "wrap", "parsable", "test-only", "clusters"}
)


def finding_codes(value: object) -> list[str]:
    """Also kinds of collectives, and what only `compare` finds."""
    known = {name.replace("-", "_"): name for name in (*FINDING_CODES, *COLLECTIVE_KINDS, *ONLY_IN_COMPARE)}
    codes = [name.lower().replace("-", "_") for name in schema.words(value)]
    for code in codes:
        if code not in known:
            raise ValueError(f"names no finding or collective '{code}'; {suggestion(code, known.values())}")
    return [known[code] for code in codes]


def workload_name(name_or_path: object) -> str:
    """For comparing: `Loss`, `loss` and `jobs/loss.py` are alike."""
    return PurePath(str(name_or_path)).name.lower().removesuffix(".py")


def _processes(value: object) -> list[int | str]:
    items = [item.lower() for item in split_words(value)]
    named = [item for item in items if item.startswith("per")]
    for item in named:
        if item not in (PER_NODE, PER_DEVICE):
            raise ValueError(f"is not known; {suggestion(item, (PER_NODE, PER_DEVICE))}")
    return [*parse_counts([item for item in items if item not in named]), *dict.fromkeys(named)]


def _counts_or(word: str) -> schema.Reader[list[int | str]]:
    def read(value: object) -> list[int | str]:
        items = [item.lower() for item in split_words(value)]
        if {LARGEST, FEWEST}.isdisjoint(items):
            return [*parse_counts(value)]
        if items != [word]:
            raise ValueError(f"must be numbers, or {word} alone")
        return [word]

    return read


def _step(value: object) -> str:
    if not re.fullmatch(r"[^\W\d][\w.<>]*|<\w+>|.+:[1-9]\d*", text(value)) or text(value).endswith(".py"):
        raise ValueError("must be a function's name, or FILE:LINE")
    return text(value)


def _flag_sets(value: object) -> dict[str, str]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError("must give each set of flags a name, in quotes: xla_flags='{base: null, NAME: --xla_FLAG=1}'")
    sets = {}
    for name, flags in schema.mapping(value).items():
        parts = flags if isinstance(flags, list) else [] if flags is None else [flags]
        sets[name] = " ".join(map(as_typed, parts)).replace("\n", " ").strip()
        if not name.strip() or name.startswith("--"):
            raise ValueError("must give each set of flags a name, as in {NAME: --xla_FLAG=1}")
        # XLA stops reading at the first word that is not a flag, or takes the whole for a file's name.
        for word in re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", sets[name]):
            if not re.match(r"--\w", word):
                raise ValueError(f"gives '{name}' the word {word}, which is not a flag such as --xla_FLAG=1")
        if re.search(r",\s*--", sets[name]):
            raise ValueError(f"has a comma between the flags of '{name}'; part them with spaces")
    return sets


_RULE_READERS: dict[str, schema.Reader[list[Any]]] = {
    "workload": schema.names,
    "strategy": schema.words,
    "devices": parse_counts,
    "processes": parse_counts,
    "size": parse_counts,
    "xla_flags": schema.names,
    "params": parameters.parameter_values,
    "mesh": parameters.axis_lengths,
    "env": parameters.variable_values,
}


def _exclusions(value: object) -> list[dict[str, list[Any]]]:
    rules = value if isinstance(value, list) else [value]
    if any(rule is not None and not isinstance(rule, Mapping) for rule in rules):
        raise ValueError("must be rules such as '[{strategy: pmap, devices: [1, 2]}]', in quotes if typed")
    return [read for rule in rules if (read := dict(_conditions(schema.mapping(rule))))]


def _conditions(rule: Mapping[str, object]) -> Iterator[tuple[str, list[Any]]]:
    for written, values in rule.items():
        head, dot, name = written.partition(".")
        head = head.lower()
        if head in FAMILIES and not name:
            yield from _conditions({f"{head}.{each}": item for each, item in schema.mapping(values).items()})
            continue
        if head not in FAMILIES and (axis := head + dot + name) not in PLAIN_AXES:
            near = suggestion(axis, PLAIN_AXES)
            hint = near if near.endswith("?") else f"did you mean 'params.{written}'?"
            raise UsageError(f"unknown key '{axis}' in exclude; {hint}")
        yield head + dot + name, schema.read_value(written, values, _RULE_READERS[head], " in exclude")


# These are read by parse_target.
_TARGET_TEXT = ("name", "compute_capability", "measured", "node_bandwidth", "network_bandwidth", "host_bandwidth")


def _target(value: Any) -> Target:
    """Numbers arrive as text when they are typed, or written as 80e9 or 80GB."""
    values = dict(value) if isinstance(value, Mapping) else value
    for name in values if isinstance(values, dict) else ():
        if isinstance(values[name], str) and name not in _TARGET_TEXT:
            values[name] = values[name].lower()
            for read in (parse_bytes, schema.number, schema.share):
                with contextlib.suppress(ValueError):
                    values[name] = read(values[name])
                    break
    return parse_target(values)


def tracking_uri(value: object) -> str:
    return NO_TRACKING if as_typed(value).lower() in (NO_TRACKING, "false", "off") else text(value)


def _slurm_time(value: object) -> str:
    if units := re.fullmatch(r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m(?:in)?)?", text(value).lower().replace(" ", "")):
        return str((int(units[1] or 0) * 24 + int(units[2] or 0)) * 60 + int(units[3] or 0))
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text(value)):
        raise ValueError("must be minutes or a time such as 1:30:00 or 2h")
    return text(value)


def _slurm_memory(value: object) -> str:
    amount = re.fullmatch(r"(0)|(\d+)\s*([KMGT])I?B?", text(value).upper())
    if amount is None:
        raise ValueError("must be a whole amount with a unit, such as 64G, or 0 for all of a node's")
    return amount[1] or amount[2] + amount[3]


def _gpu_request(value: object) -> str:
    return one_of("gpus-per-node", "gres", "none")(str(value).lstrip("-").replace("_", "-"))


def _environment(value: object) -> dict[str, str]:
    return {name: "" if item is None else as_typed(item) for name, item in schema.variables(value).items()}


def _sbatch_options(value: object) -> dict[str, Any]:
    options = {name.lstrip("-").replace("_", "-"): item for name, item in schema.mapping(value).items()}
    if ours := sorted(_OUR_SBATCH_OPTIONS.intersection(options)):
        raise ValueError(f"holds --{ours[0]}, which would stop a job from being sized or followed for its batch")
    switches = {"true": True, "false": False}
    return {name: switches.get(str(item).lower(), item) for name, item in options.items()}


@dataclass(frozen=True)
class Timing:
    samples: int | None = key(optional(parse_count))
    budget_s: float = key(schema.seconds)


@dataclass(frozen=True)
class GridConfig:
    workload: list[str] = key(lambda value: [] if value is None else schema.names(value))
    strategy: list[str] | None = key(optional(schema.words))
    devices: list[int | str] = key(_counts_or(FEWEST))
    processes: list[int | str] | None = key(optional(_processes))
    size: list[int | str] = key(_counts_or(LARGEST))
    xla_flags: dict[str, str] = key(_flag_sets)
    scaling: str = key(one_of("strong", "weak"))
    exclude: list[dict[str, list[Any]]] = key(_exclusions)
    timing: Timing = key(lambda value: schema.build(Timing, value, "timing."))
    timeout_s: float = key(schema.seconds)
    params: dict[str, list[Value]] = key(parameters.read_params, default_factory=dict)
    mesh: dict[str, list[int]] = key(parameters.read_mesh, default_factory=dict)
    env: dict[str, list[str | None]] = key(parameters.read_env, default_factory=dict)
    labels: dict[str, Value] = key(schema.mapping, default_factory=dict)  # stand for composed params in ids and tables
    script: list[str] | None = key(optional(scripts.read_command), default=None)
    step: str | None = key(optional(_step), default=None)
    call: int | None = key(optional(parse_count), default=None)
    work: dict[str, str] = key(scripts.read_work, default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Of its workloads, or of its script."""
        return [parse_command(self.script).name] if self.script else [PurePath(path).stem for path in self.workload]

    @property
    def sought(self) -> Sought | None:
        return "size" if LARGEST in self.size else "devices" if FEWEST in self.devices else None

    @property
    def counts(self) -> list[int]:
        """Of devices, for its first points."""
        return [count if isinstance(count, int) else FIRST_COUNT for count in self.devices]

    def sizes_on(self, devices: int) -> list[int]:
        """For its first points."""
        first = _FIRST_SIZE // FIRST_COUNT if self.scaling == "weak" else devices
        while first < _FIRST_SIZE and self.scaling != "weak":
            first *= 2
        return [size if isinstance(size, int) else first for size in self.size]

    @property
    def placeholders(self) -> list[str]:
        """What its script uses of a point's values."""
        return scripts.placeholders([*self.script, *self.work.values()]) if self.script else []


@dataclass(frozen=True)
class SearchConfig:
    keep: int = key(parse_count, default=5)
    budget_s: float | None = key(optional(schema.seconds), default=None)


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
    gpu_request: str = key(_gpu_request, default="gpus-per-node")
    poll_s: float = key(schema.seconds, default=3.0)


@dataclass(frozen=True)
class Tracking:
    uri: str | None = key(optional(tracking_uri))
    experiment: str = key(text)


@dataclass(frozen=True)
class Config:
    grids: list[GridConfig] = key(lambda grids: [schema.build(GridConfig, grid) for grid in grids])
    cluster: Cluster = key(lambda value: schema.build(Cluster, value, "cluster."))
    target: Target = key(_target)
    device_memory: int | None = key(optional(parse_bytes))
    fail_on: list[str] = key(finding_codes)
    min_difference: float = key(schema.share)
    detach: bool = key(schema.flag)
    out: str | None = key(optional(text))
    tracking: Tracking = key(lambda value: schema.build(Tracking, value, "tracking."))
    profile: bool = key(schema.flag, default=False)
    vary_inputs: bool = key(schema.flag, default=True)
    search: SearchConfig = key(lambda value: schema.build(SearchConfig, value, "search."), default=SearchConfig())
