"""The keys that a user can set, in dotted form, and what to say about one that is not among them."""

import dataclasses
import difflib
import re
from typing import Any

from pipeline.config import schema
from pipeline.config.sections import Cluster, Config, GridConfig, SearchConfig, Timing, Tracking
from pipeline.targets import Target
from pipeline.wording import listed

GROUPS = ("cluster", "target")
SECTIONS = (*GROUPS, "timing", "tracking", "search")
AXES = ("workload", "strategy", "devices", "processes", "size", "xla_flags")
LOCAL_KEYS = ("kind", "platform", "env", "max_retries", "startup_timeout_s")  # of a cluster; only SLURM has the rest
GRID_KEYS = tuple(schema.readers(GridConfig))
# Mappings whose keys are the user's to choose.
OPEN = ("xla_flags", "params", "mesh", "env", "labels", "work", "cluster.env", "cluster.sbatch")
VERBATIM = ("script", "work")  # their text is never interpolated, so Hydra is not given it

READERS: dict[str, schema.Reader[Any]] = {
    **schema.readers(GridConfig),
    **schema.readers(Config),
    **schema.readers(Timing, "timing."),
    **schema.readers(Tracking, "tracking."),
    **schema.readers(SearchConfig, "search."),
    **schema.readers(Cluster, "cluster."),
    **{f"target.{field.name}": lambda value: value for field in dataclasses.fields(Target)},  # checked as a whole
}
TOP_LEVEL = {key.partition(".")[0] for key in READERS} | {"sweep", "include", "defaults", "hydra"}

# What other tools, and other habits, call our keys.
_ALSO_KNOWN_AS = {
    "timeout_min": "cluster.time",
    "mem_gb": "cluster.memory",
    "mem": "cluster.memory",
    "additional_parameters": "cluster.sbatch",
    "array_parallelism": "cluster.max_jobs",
    "cpus": "cluster.cpus_per_task",
    "cluster.gpus": "cluster.gpus_per_node",
    "launcher": "cluster",
    "tasks_per_node": "processes",
    "nodes": "devices",
    "gpus": "devices",
    "command": "script",
    "rows": "size",
    "n": "size",
    "repeats": "timing.samples",
    "flags": "xla_flags",
    "output_dir": "out",
    "mlflow": "tracking",
    "tracking_uri": "tracking.uri",
}


def path_of(key: str) -> list[str]:
    """A name in an open mapping may itself hold dots."""
    for section in OPEN:
        if key.startswith(section + "."):
            return [*section.split("."), key[len(section) + 1 :]]
    return key.split(".")


def section_of(key: str) -> str | None:
    """The open mapping of which the key is an entry."""
    return next((section for section in OPEN if key.startswith(section + ".") and key != section + "."), None)


def spelled(key: str) -> str:
    """Our spelling of a key in any letter case. The user's own names stay as they are."""
    ours = "".join(character.lower()[0] for character in key.strip())
    if section := section_of(ours):
        return section + key.strip()[len(section) :]
    return ours if ours.replace("/", ".").partition(".")[0] in TOP_LEVEL else key.strip()


def is_ours(key: object) -> bool:
    return re.split(r"[./]", spelled(str(key)))[0] in TOP_LEVEL


def is_plain(key: str) -> bool:
    """Whether Hydra can be given it."""
    return re.fullmatch(r"[A-Za-z_][\w-]*(\.[\w-]+)*", key, re.A) is not None


def advice(key: str) -> str:
    """The end of a sentence about an unknown key."""
    known = [*READERS, "sweep", "include"]
    key = key.lower().replace("-", "_").replace("/", ".")
    parent, _, last = key.rpartition(".")
    if parent == "exclude":
        return f"write exclude='{{{last}: VALUE}}'."
    by_last = {name.rpartition(".")[2]: name for name in reversed(known) if not name.startswith("target.")}
    siblings = {name.rpartition(".")[2]: name for name in known if name.rpartition(".")[0] == parent}
    guesses = [
        _ALSO_KNOWN_AS.get(key),
        _ALSO_KNOWN_AS.get(last),
        by_last.get(last),
        *(siblings[name] for name in difflib.get_close_matches(last, siblings, n=1, cutoff=0.7)),
        *difflib.get_close_matches(key, known, n=1, cutoff=0.8),
        *(by_last[name] for name in difflib.get_close_matches(last, by_last, n=1, cutoff=0.8)),
        None if siblings else key.partition(".")[0],
    ]
    if meant := next((guess for guess in guesses if guess in known), None):
        return f"did you mean '{meant}'?"
    return f"choose from {listed(siblings or [name for name in known if '.' not in name], 'or')}."
