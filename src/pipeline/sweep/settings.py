"""A setting is one key with its value, whether it was typed or stands in a file."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.sweep import keys, schema
from pipeline.sweep.syntax import as_typed

DEFAULT = object()  # the value of `~key`
_MERGED = (*keys.SECTIONS, "cluster.env", "cluster.sbatch")


@dataclass(frozen=True)
class Setting:
    key: str
    value: object
    file: Path | None = None

    @property
    def where(self) -> str:
        return f" in {self.file}" if self.file else ""

    @property
    def bases(self) -> list[Path]:
        """Where a relative path in the value starts."""
        return [self.file.parent, Path.cwd()] if self.file else [Path.cwd()]


def flattened(key: str, value: object, file: Path | None) -> Iterator[Setting]:
    """`timing: {samples: 5}` is `timing.samples: 5`, and leaves the section's other keys alone."""
    key = keys.spelled(key)
    of_hydra = key.partition(".")[0] == "hydra" and key != "hydra.sweeper.params"
    if (key in _MERGED or of_hydra) and isinstance(value, Mapping):
        for name, item in value.items():
            yield from flattened(f"{key}.{name}", item, file)
    elif key == "cluster.kind":
        yield Setting("cluster", value, file)
    elif key in ("exclude", "grids") and (value is None or isinstance(value, Mapping)):
        yield Setting(key, [value] if value else [], file)
    elif value is not None or key not in (*_MERGED, "hydra"):
        yield Setting(key, value, file)
    elif file is None:  # in a file it is a section whose lines are commented out
        yield Setting(key, DEFAULT)


def settings_of(mapping: Mapping[str, object], file: Path | None) -> list[Setting]:
    settings: dict[str, Setting] = {}
    for setting in (setting for key, value in mapping.items() for setting in flattened(key, value, file)):
        if settings.setdefault(setting.key, setting) is not setting:
            raise UsageError(f"{setting.key} is given twice{setting.where}; keep one.")
    return list(settings.values())


def variables(settings: Sequence[Setting]) -> set[str]:
    """The user's own keys, which are welcome where an interpolation reads them: `+rows=1k size=${rows}`."""
    return {
        name for setting in settings for name in re.findall(r"\$\{\s*(?:oc\.select:)?\.*([\w-]+)", str(setting.value))
    }


def check(setting: Setting, own_names: Collection[str] = ()) -> None:
    """Refuses an unknown key, which Hydra would add without a word, and a bad value while its file is known."""
    key, value = setting.key, setting.value
    if section := keys.section_of(key):
        key, value = section, {keys.path_of(key)[-1]: value}
    if key not in keys.READERS:
        head = key.partition(".")[0]
        for_anchors = setting.file is not None and key.startswith("_")
        if head not in keys.READERS and (head in own_names or for_anchors):
            return
        raise UsageError(f"unknown key '{key}'{setting.where}; {keys.advice(key)}")
    settled_later = setting.value is DEFAULT or value == "???" or "${" in as_typed(value)
    if not settled_later and key not in (*keys.GROUPS, "grids"):
        schema.read_value(key, value, keys.READERS[key], setting.where)


def grid_settings(grids: Setting) -> list[list[Setting]]:
    if not isinstance(grids.value, list) or not all(isinstance(grid, Mapping) for grid in grids.value):
        raise UsageError(f"grids{grids.where} must be a list of mappings, such as [{{devices: 2, size: 1k}}].")
    each = [settings_of(grid, grids.file) for grid in grids.value]
    for setting in (setting for settings in each for setting in settings):
        check(setting)
        if keys.path_of(setting.key)[0] not in keys.GRID_KEYS:
            raise UsageError(f"{setting.key}{setting.where} is for the whole sweep; move it out of `grids`.")
    return each
