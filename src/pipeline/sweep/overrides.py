"""From `key=value` as people type it, on the command line or in `hydra.sweeper.params`, to settings."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.sweep import keys, schema
from pipeline.sweep.settings import DEFAULT, Setting, flattened
from pipeline.sweep.syntax import parse_value

# Their readers split the text themselves, and `out=runs/${size}` gets it as it was typed.
_LISTS = ("sweep", "workload", "strategy", "devices", "processes", "size", "fail_on")

_LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}
# These ask for what happens anyway.
_NEEDLESS = ("hydra.mode", "hydra.sweeper.max_batch_size")
_WITHOUT_EFFECT = re.compile(r"hydra[./](sweep\.subdir|output_subdir|verbose|job\.(chdir|name)|\w+_logging|output)\b.*")


def parse_override(argument: str, file: Path | None = None) -> list[Setting]:
    """`+key=` and `++key=` are `key=`; `~key` goes back to the default."""
    match = re.fullmatch(r"\s*(\+{0,2}|~)([^\s=+~][^=]*)(?:=(.*))?", argument, re.S)
    if match is None or (match[3] is None and match[1] != "~"):
        raise UsageError(f"'{argument}' is not of the form key=value; put quotes around a value with spaces.")
    key, text = keys.spelled(match[2].removesuffix("@_global_")), (match[3] or "").strip()
    if match[1] == "~":
        if re.match(r"hydra\b", key):
            raise UsageError(f"~{key} cannot apply, since Hydra only composes the config; name our key, as in ~size.")
        return [Setting(key, DEFAULT, file)]
    if not text and not keys.section_of(key) and (key in keys.READERS or key == "sweep"):
        raise UsageError(f"{key}= has no value; give one, or leave it out.")
    as_it_is = key in _LISTS and text.lower() != "null"
    return list(flattened(key, text if as_it_is else schema.read_value(key, text, parse_value), file))


def without_hydra_keys(settings: Iterable[Setting], notes: list[str]) -> list[Setting]:
    """Hydra neither sweeps nor launches here, so its own keys become ours or are refused. Its `params` come last."""
    ours, swept = list[Setting](), list[Setting]()
    for setting in settings:
        key, value = setting.key, setting.value
        if not re.match(r"hydra\b", key):
            ours.append(setting)
        elif key == "hydra.sweeper.params" or key.startswith("hydra.sweeper.params."):
            params = value if key.endswith("params") else {key.removeprefix("hydra.sweeper.params."): value}
            swept += _parameters(schema.read_value(key, params, schema.mapping, setting.where), setting.file)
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


def _parameters(params: Mapping[str, object], file: Path | None) -> Iterable[Setting]:
    for key, value in params.items():
        if isinstance(value, str):
            yield from parse_override(f"{key}={value}", file)
        else:
            yield from flattened(key.lstrip("+"), value, file)
