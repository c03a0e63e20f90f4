"""A setting is one key with its value, in our spelling, whether it was typed or stands in a file."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config import keys, limits, parameters, schema
from pipeline.config.syntax import as_typed, parse_value, unmarked
from pipeline.errors import UsageError

DEFAULT = object()  # the value of `~key`
_TYPED_HERE: dict[str | None, schema.Reader[Any]] = {
    "params": parameters.parameter_values,
    "env": parameters.variable_values,
    "labels": parameters.typed,
}
# Their readers split the text themselves, and `out=runs/${size}` gets it as it was typed.
_LISTS = ("sweep", "workload", "strategy", "devices", "processes", "size", "fail_on")

_LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}
_NEEDLESS = ("hydra.mode", "hydra.sweeper.max_batch_size")  # these ask for what happens anyway
_WITHOUT_EFFECT = re.compile(r"hydra[./](sweep\.subdir|output_subdir|verbose|job\.(chdir|name)|\w+_logging|output)\b.*")


@dataclass(frozen=True, eq=False)
class Setting:
    key: str
    value: object
    file: Path | None = None
    adds: bool = True  # typed without a +, it must name a key that a user's group has
    unprefixed: bool = False  # `model.layers`, for `params.model.layers`
    natural: bool = False  # not ours, and given to Hydra as its file has it

    @property
    def where(self) -> str:
        return f" in {self.file}" if self.file else ""

    @property
    def bases(self) -> list[Path]:
        """Where a relative path in the value starts."""
        return [self.file.parent, Path.cwd()] if self.file else [Path.cwd()]

    @property
    def head(self) -> str:
        return self.key.partition(".")[0]

    @property
    def data(self) -> Any:
        """Parameters get their types here, where quotes can still be seen."""
        return schema.read_value(self.key, self.value, _TYPED_HERE.get(keys.section_of(self.key), unmarked), self.where)

    @property
    def for_hydra(self) -> Any:
        """A parameter's range stays text, since Hydra takes quadratic time to parse a list."""
        if self.key == "grids":
            return [nested(settings) for settings in self.grids]
        if self.head in keys.VERBATIM:
            return None
        return as_typed(self.value) if self.head in ("params", "labels") else self.data

    @property
    def grids(self) -> list[list["Setting"]]:
        assert isinstance(self.value, list)
        return self.value

    def undoes(self, other: "Setting") -> bool:
        """Whether `~key` is about the other. `~cluster` takes back the choice of a file, and no more."""
        return other.key == self.key or (other.key.startswith(f"{self.key}.") and self.key not in keys.GROUPS)


def nested(settings: Iterable[Setting]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for setting in settings:
        *parents, last = keys.path_of(setting.key)
        node = content
        for name in parents:
            node[name] = node[name] if isinstance(node.get(name), dict) else {}
            node = node[name]
        node[last] = setting.for_hydra
    return content


def parse_override(argument: str, groups: Collection[str] = (), file: Path | None = None) -> list[Setting]:
    """`+key=` and `++key=` are `key=`; `~key` goes back to the default."""
    match = re.fullmatch(r"\s*(\+{0,2}|~)([^\s=+~][^=]*)(?:=(.*))?", argument, re.S)
    if match is None or (match[3] is None and match[1] != "~"):
        raise UsageError(f"'{argument}' is not of the form key=value; put quotes around a value with spaces.")
    key, text = keys.spelled(match[2]), (match[3] or "").strip()
    if key != "script":
        limits.measure_text(argument, match[2])
    if match[1] == "~":
        if re.match(r"hydra\b", key):
            raise UsageError(f"~{key} cannot apply, since Hydra only composes the config; name our key, as in ~size.")
        return list(flattened(key, DEFAULT, file, groups))
    if not text and (key in (*keys.READERS, "sweep", *groups) or keys.section_of(key) in ("params", "mesh")):
        raise UsageError(f"{key}= has no value; give one, or leave it out.")
    head, dot, _ = key.partition(".")
    is_axis = key in _LISTS or (head in ("params", "env", *groups) and dot)
    is_line = key == "script" and not text.startswith("[")
    value = text if (is_axis or is_line) and text.lower() != "null" else schema.read_value(key, text, parse_value)
    return [replace(setting, adds=bool(match[1])) for setting in flattened(key, value, file, groups)]


def flattened(key: str, value: object, file: Path | None, groups: Collection[str]) -> Iterator[Setting]:
    """`timing: {samples: 5}` is `timing.samples: 5`. `groups` are the user's own."""
    key = keys.spelled(key)
    head = key.partition(".")[0]
    merged = key in (*keys.SECTIONS, *keys.OPEN) or (head == "hydra" and key != "hydra.sweeper.params")
    if isinstance(value, Mapping) and (merged or (head in groups and value)):
        yield from [Setting(key, None, file)] if key == "xla_flags" else []  # given whole, it replaces
        for name, item in value.items():
            yield from flattened(f"{key}.{name}", item, file, groups)
    elif head in groups and head != key:
        yield Setting(f"params.{key}", value, file, unprefixed=True)
    elif key == "cluster.kind":
        yield Setting("cluster", value, file)
    elif key in ("exclude", "grids") and value is not DEFAULT:
        items = [value] if isinstance(value, Mapping) and value else [] if value in (None, {}) else value
        yield Setting(key, items if key == "exclude" else _grids(items, file, groups), file)
    elif value is not None or key == "xla_flags" or key not in (*keys.SECTIONS, *keys.OPEN, "hydra"):
        yield Setting(key, value, file)
    elif file is None:  # in a file it is a section whose lines are commented out
        yield Setting(key, DEFAULT)


def _grids(value: object, file: Path | None, groups: Collection[str]) -> list[list[Setting]]:
    where = f" in {file}" if file else ""
    if not isinstance(value, list) or not all(isinstance(grid, Mapping) for grid in value):
        raise UsageError(f"grids{where} must be a list of mappings, such as [{{devices: 2, size: 1k}}].")
    grids = [settings_of(grid, file, groups) for grid in value]
    for setting in (setting for grid in grids for setting in grid):
        check(setting)
        if setting.head in keys.TOP_LEVEL and setting.head not in keys.GRID_KEYS:
            raise UsageError(f"{setting.key}{where} is for the whole sweep; move it out of `grids`.")
    return grids


def settings_of(mapping: Mapping[str, object], file: Path | None, groups: Collection[str] = ()) -> list[Setting]:
    settings: dict[str, Setting] = {}
    for setting in (setting for key, value in mapping.items() for setting in flattened(str(key), value, file, groups)):
        if settings.setdefault(setting.key, setting) is not setting:
            raise UsageError(f"{setting.key} is given twice{setting.where}; keep one.")
    return list(settings.values())


def check(setting: Setting) -> None:
    """Refuses a bad value while its file is known. A key that is not ours may yet be read by an interpolation."""
    section = keys.section_of(setting.key)
    if not section and setting.key not in keys.READERS:
        if setting.head in keys.TOP_LEVEL or (setting.file is None and not keys.is_plain(setting.key)):
            raise UsageError(f"unknown key '{setting.key}'{setting.where}; {keys.advice(setting.key)}")
    elif setting.key in ("params", "labels", "work") and setting.value is not DEFAULT:
        name = "tokens" if setting.key == "work" else "seq"
        raise UsageError(f"{setting.key}{setting.where} needs a name, as in {setting.key}.{name}=1k.")
    elif setting.value not in (DEFAULT, "???") and setting.key not in (*keys.GROUPS, "grids"):
        value = {keys.path_of(setting.key)[-1]: setting.data} if section else setting.data
        if "${" not in as_typed(value) or setting.head in keys.VERBATIM:
            schema.read_value(section or setting.key, value, keys.READERS[section or setting.key], setting.where)


def without_hydra_keys(settings: Iterable[Setting], groups: Collection[str], notes: list[str]) -> list[Setting]:
    """Hydra neither sweeps nor launches here, so its own keys become ours or are refused. Its `params` come last."""
    ours, swept = list[Setting](), list[Setting]()
    for setting in settings:
        key, value = setting.key, setting.value
        if not re.match(r"hydra\b", key):
            ours.append(setting)
        elif key == "hydra.sweeper.params" or key.startswith("hydra.sweeper.params."):
            params = value if key.endswith("params") else {key.removeprefix("hydra.sweeper.params."): value}
            for name, item in schema.read_value(key, params, schema.mapping, setting.where).items():
                if isinstance(item, str):
                    swept += parse_override(f"{name}={item}", groups, setting.file)
                else:
                    swept += flattened(name.lstrip("+"), item, setting.file, groups)
        elif key in ("hydra.run.dir", "hydra.sweep.dir"):
            ours.append(Setting("out", value, setting.file))
        elif key == "hydra/launcher" and str(value) in _LAUNCHERS:
            ours.insert(0, Setting("cluster", _LAUNCHERS[str(value)], setting.file))  # `cluster` says more
        elif _WITHOUT_EFFECT.fullmatch(key):
            notes.append(f"{key}{setting.where} has no effect, since Hydra only composes the config.")
        elif key not in _NEEDLESS and (key, value) != ("hydra/sweeper", "basic"):
            hint = keys.advice("cluster." + key.rpartition(".")[2])
            hint = hint if key.startswith("hydra.launcher.") and hint.endswith("?") else "see `cluster` and `out`."
            raise UsageError(f"{key}{setting.where} cannot apply, since Hydra only composes the config; {hint}")
    return ours + swept
