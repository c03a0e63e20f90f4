"""Sorting the command line into a verb, flags, folders and `key=value` overrides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.wording import suggestion

VERBS = ("run", "plan", "list", "status", "resume", "cancel", "collect", "compare", "ui")
_TAKE_FOLDERS = VERBS[3:]
_FLAGS = ("--help", "--version", "--multirun", "--cfg", "--resolve", "--config-dir")
_SHORT = {"-h": "--help", "-m": "--multirun", "-c": "--cfg", "-cd": "--config-dir"}

HELP = """\
Shardsweep runs a JAX function over device counts, sizes and sharding strategies, and tells for each point
whether it is right, what it communicates, whether it fits, how fast it is and what to change.

usage: python -m pipeline [VERB] [KEY=VALUE ...]

  python -m pipeline +sweep=quick
  python -m pipeline workload=my.py devices=1,2,4 size=64k,1M
  python -m pipeline plan workload=my.py devices=8,64,1024 size=2**30 target=h100
  python -m pipeline +sweep=loss cluster=slurm cluster.partition=gpu cluster.gpus_per_node=4

verbs
  run (default)      run the sweep
  plan               compile only: collectives, memory and findings for a target, with no GPU
  list               show sweeps, workloads, clusters and targets
  status DIR         show a sweep's jobs and points
  resume DIR         re-attach to its jobs and run what is not done
  cancel DIR         end its jobs; unfinished points stay pending
  collect DIR        rebuild results and report, and bring MLflow up to date
  compare OLD NEW    list what became wrong, slower, larger or chattier
  ui [DIR]           serve MLflow on loopback and print the link (port=N)

keys (docs/config.md has them all)
  +sweep=NAME|FILE   a built-in sweep or your own YAML file; a,b runs both
  workload=, strategy=, devices=, processes=, size=, xla_flags=
                     the axes: a value, a,b,c, range(1,5) or geom(1k,1M,10); sizes as 1e6, 2**20, 64k, 64Ki
  scaling=weak       size is per device
  fail_on=[CODE]     exit 1 on these findings
  timing.samples=N   timeout_s=N   out=DIR   detach=true   tracking.uri=URI|none
  cluster=local|slurm|FILE   target=cpu|a100|h100|h200|b200|FILE

flags
  --cfg job [--resolve]   print the config and exit
  --config-dir DIR        also look for sweep/, cluster/ and target/ files in DIR

exit status, the first that applies
  2 bad usage or config   1 a point is wrong, failed or does not fit   4 points are pending   3 MLflow was not reached
"""


@dataclass
class Arguments:
    verb: str = "run"
    folders: list[Path] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    config_dirs: list[Path] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)


def parse_arguments(argv: Sequence[str]) -> Arguments:
    arguments, verb_given = Arguments(), False
    words = list(argv)
    while words:
        word = words.pop(0)
        if word.startswith("-"):
            _read_flag(word, words, arguments)
        elif not verb_given and word.lower() in (*VERBS, "help"):
            arguments.verb, verb_given = word.lower(), True
            arguments.flags |= {"--help"} if word.lower() == "help" else set()
        elif arguments.verb in _TAKE_FOLDERS and ("=" not in word or Path(word).exists()):
            arguments.folders.append(Path(word).expanduser())
        elif "=" in word or word.startswith("~"):
            arguments.overrides.append(_rejoined(word, words))
        elif word.endswith((".py", ".yaml", ".yml")):
            raise UsageError(
                f"'{word}' needs a key; did you mean '{'workload' if word.endswith('.py') else '+sweep'}={word}'?"
            )
        elif verb_given or arguments.overrides:
            raise UsageError(f"'{word}' is not of the form key=value; put quotes around a value with spaces.")
        else:
            raise UsageError(f"unknown verb '{word}'; {suggestion(word, VERBS)}")
    return arguments


def _rejoined(override: str, following: list[str]) -> str:
    """The shell cuts `devices=[1, 2, 4]` at its spaces."""
    while override.endswith(",") and following and "=" not in following[0] and not following[0].startswith("-"):
        override += following.pop(0)
    return override


def _read_flag(word: str, following: list[str], arguments: Arguments) -> None:
    name, has_value, value = word.partition("=")
    name = _SHORT.get(name, name)
    if name not in _FLAGS:
        hint = suggestion(name, _FLAGS)
        keyed = f"settings are written without dashes, as {name.lstrip('-')}={value or 'VALUE'}."
        raise UsageError(f"unknown flag '{name}'; {hint if hint.endswith('?') else keyed}")
    arguments.flags.add(name)
    if name not in ("--cfg", "--config-dir"):
        return
    if not has_value:
        value = following.pop(0) if following else ""
    if name == "--cfg" and value not in ("job", "all"):
        raise UsageError("--cfg needs the word 'job' after it.")
    if name == "--config-dir":
        if not value or not Path(value).expanduser().is_dir():
            raise UsageError(f"--config-dir needs a folder, and '{value}' is none.")
        arguments.config_dirs.append(Path(value).expanduser().resolve())
