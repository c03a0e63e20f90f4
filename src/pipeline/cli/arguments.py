"""Sorting the command line into a verb, flags, folders and `key=value` overrides."""

import difflib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import resources
from pipeline.errors import UsageError
from pipeline.wording import suggestion

VERBS = ("run", "plan", "search", "doctor", "list", "status", "resume", "cancel", "collect", "compare", "ui")
_TAKE_FOLDERS = VERBS[VERBS.index("status") :]
_WITH_VALUE = ("--cfg", "--config-dir", "--config-path", "--config-name")
_FLAGS = (
    "--help",
    "--version",
    "--details",
    "--multirun",
    "--run",
    "--resolve",
    "--info",
    "--shell-completion",
    *_WITH_VALUE,
)
_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_SHORT = {
    "-h": "--help",
    "-m": "--multirun",
    "-r": "--run",
    "-c": "--cfg",
    "-i": "--info",
    "-sc": "--shell-completion",
    "-cd": "--config-dir",
    "-cp": "--config-path",
    "-cn": "--config-name",
}
_INSTEAD = {
    **dict.fromkeys(("--dry-run", "--dryrun", "-n"), "use the verb `plan`, or --cfg job."),
    **dict.fromkeys(("--package", "-p"), "--cfg job prints the config."),
}
_DASHES = "\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}"  # what a word processor makes of - and --

HELP = """\
Shardsweep runs a JAX script or function over device counts, sizes and sharding strategies, and tells for each point
whether it is right, what it communicates, whether it fits, how fast it is and what to change.

usage: python -m pipeline [VERB] [KEY=VALUE ...] [-- python SCRIPT ...]

  python -m pipeline devices=4 -- python train.py --lr 0.1
  python -m pipeline +sweep=quick
  python -m pipeline workload=my.py devices=1,2,4 size=64k,1M
  python -m pipeline plan workload=my.py devices=8,64,1024 size=2**30 target=h100
  python -m pipeline +sweep=loss cluster=slurm cluster.partition=gpu cluster.gpus_per_node=4

verbs
  run (default)      run the sweep
  plan               compile only: collectives, memory and findings for a target, with no GPU
  search             find the best layouts for a target, and write them to DIR/layouts.py (search.keep, .budget_s)
  doctor             try this machine or cluster=... with one small job, and print a site.yaml (timeout_s)
  list               show sweeps, workloads, clusters and targets
  status DIR         show a sweep's jobs and points
  resume DIR         re-attach to its jobs and run what is not done; cluster.KEY=VALUE changes its requests
  cancel DIR         end its jobs; unfinished points stay pending
  collect DIR        rebuild results and report, and bring MLflow up to date
  compare OLD NEW    list what became wrong, slower, larger or chattier
  ui [DIR]           serve MLflow on loopback and print the link (port=N)

keys (docs/config.md has them all)
  +sweep=NAME|FILE   a built-in sweep or your own YAML file; a,b runs both
  workload=, strategy=, devices=, processes=, size=, xla_flags=
                     the axes: a value, a,b,c, range(1,5) or geom(1k,1M,10); sizes as 1e6, 2**20, 64k, 64Ki
  params.seq=1k,2k   mesh.model=1,2   env.NCCL_ALGO=Ring,Tree   +model=small,large
                     more axes: keywords of `build`, the mesh, variables of the ranks, your Hydra groups
  -- python FILE     your own script, in place of workload=; it may use '${size}', '${devices}', '${params.NAME}'
  step=NAME|FILE:LINE   call=N   work.tokens='${size}*4096'
                     the script's step, whose arguments it gets, and what a call gets done
  scaling=weak       size is per device
  fail_on=[CODE]     exit 1 on these findings or kinds of collectives
  timing.samples=N   timeout_s=N   out=DIR   detach=true   tracking.uri=URI|none
  cluster=local|slurm|FILE   target=cpu|a100|h100|h200|b200|FILE

flags
  --details            also print a point's traffic, memory and time by line, which report.html always has
  --cfg job            print the config as it would run, and exit
  --config-dir DIR     your own groups, such as DIR/model/, and sweep/, cluster/ and target/ files
  --config-name NAME   a file of your own defaults, which sweeps and keys override
  --info [WHAT]        Hydra's account of the composition: defaults, defaults-tree, config, searchpath
  -sc install=bash     tab completion: eval "$(python -m pipeline -sc install=bash)"

exit status, the first that applies
  2 bad usage or config   1 a point is wrong, failed or does not fit   4 points are pending   3 MLflow was not reached
"""


@dataclass
class CommandLine:
    verb: str = "run"
    folders: list[Path] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    config_dirs: list[Path] = field(default_factory=list)
    config_name: str | None = None
    info: str = "all"
    flags: set[str] = field(default_factory=set)


def parse_arguments(argv: Sequence[str]) -> CommandLine:
    if "--" not in argv:
        return _parse_ours(argv)
    at = argv.index("--")
    arguments, command = _parse_ours(argv[:at]), argv[at + 1 :]
    if "--help" in arguments.flags:
        return arguments
    if arguments.verb not in ("run", "plan", "search"):
        raise UsageError(f"{arguments.verb} takes no command after --.")
    if not command:
        raise UsageError("nothing follows --; give your script's command there, as in `-- python train.py`.")
    if any(re.match(r"\+*script\s*=", override, re.I) for override in arguments.overrides):
        raise UsageError("a script is given twice, as script= and after --; keep one.")
    arguments.overrides.append(f"script={shlex.join(command)}")
    return arguments


def _parse_ours(argv: Sequence[str]) -> CommandLine:
    arguments, verb_given = CommandLine(), False
    words = [word for word in argv if word.strip()]
    while words:
        word = words.pop(0)
        if word.startswith(("-", *_DASHES)):
            _read_flag(word, words, arguments)
        elif not verb_given and word.lower() in (*VERBS, "help"):
            arguments.verb, verb_given = word.lower(), True
            arguments.flags |= {"--help"} if word.lower() == "help" else set()
        elif arguments.verb in _TAKE_FOLDERS and _is_folder(word):
            arguments.folders.append(_path(word))
        elif "=" in word or re.fullmatch(r"~([^/]+|\w[\w/@-]+)", word):
            arguments.overrides.append(word)
        elif not _asks_for_help(argv):
            raise UsageError(_about_stray(word, arguments, verb_given))
    if not _asks_for_help(argv):
        _refuse_idle_flags(arguments)
    return arguments


def _asks_for_help(argv: Sequence[str]) -> bool:
    return any(word.lower() in ("help", "--help", "-h") for word in argv[:1]) or not {"--help", "-h"}.isdisjoint(argv)


def _path(word: str) -> Path:
    return Path(os.path.expanduser(word))  # noqa: PTH111 (Path's raises on an unknown user)


def _is_folder(word: str) -> bool:
    keyed = re.match(r"[+~]*[\w.-]+=", word)
    return not keyed or os.path.exists(word)  # noqa: PTH110 (Path's raises on a name that is too long)


def _about_stray(word: str, arguments: CommandLine, verb_given: bool) -> str:
    name = word.lower().lstrip("+")
    if arguments.verb == "list":
        return f"list takes no '{word}'; it takes workload=FILE and --config-dir."
    if name in VERBS:
        return f"'{word}' is a second verb; give only one."
    if re.fullmatch(r"python[\d.]*", Path(word).name):
        return f"a script's command goes after --, as in `-- {word} train.py`."
    is_sweep = word.endswith((".yaml", ".yml")) or name in (path.stem for path in resources.CONF.glob("sweep/*"))
    continues_a_list = "".join(arguments.overrides[-1:]).lstrip("+").startswith(("workload=", "sweep="))
    if (is_sweep or word.endswith(".py")) and not continues_a_list:
        return f"'{word}' needs a key; did you mean '{'+sweep' if is_sweep else 'workload'}={word}'?"
    if arguments.overrides:
        return f"'{word}' is not of the form key=value; part values with commas, and put quotes around one with spaces."
    if verb_given:
        return f"{arguments.verb} takes settings as key=value, not '{word}'; see --help."
    return f"unknown verb '{word}'; {suggestion(word, VERBS)}"


def _read_flag(word: str, following: list[str], arguments: CommandLine) -> None:
    typed, has_value, value = word.partition("=")
    if typed[0] in _DASHES:
        raise UsageError(f"'{word}' starts with a typographic dash; type it again with - or --.")
    name = _SHORT.get(typed.lower(), typed.lower().replace("_", "-"))
    if name not in _FLAGS:
        raise UsageError(f"unknown flag '{typed}'; {_instead_of(name, value or next(iter(following), ''))}")
    arguments.flags.add(name)
    if name == "--info":
        follows = following and re.fullmatch(r"\w[\w-]*", following[0]) and following[0].lower() not in VERBS
        arguments.info = (following.pop(0) if follows and not has_value else value or "all").lower()
        if arguments.info not in _INFO:
            raise UsageError(f"--info has no '{arguments.info}'; {suggestion(arguments.info, _INFO)}")
    if name not in _WITH_VALUE:
        return
    if not has_value:
        value = following.pop(0) if following and not following[0].startswith("-") else ""
    if name == "--cfg":
        if value.lower() not in ("job", "all"):
            raise UsageError("--cfg needs the word 'job' after it.")
    elif name == "--config-name":
        if not value:
            raise UsageError("--config-name needs the name of a YAML file after it.")
        arguments.config_name = value
    elif value and os.path.isdir(_path(value)):  # noqa: PTH112
        arguments.config_dirs.append(_path(value).resolve())
        if name == "--config-path":  # in Hydra, that folder's config.yaml takes the place of the program's
            arguments.config_name = arguments.config_name or "config"
    else:
        raise UsageError(f"{name} needs a folder, and '{value}' is none.")


def _instead_of(flag: str, value: str) -> str:
    bare = flag.lstrip("-")
    if flag in _INSTEAD:
        return _INSTEAD[flag]
    if bare in VERBS:
        return f"did you mean the verb '{bare}'?"
    if near := difflib.get_close_matches(flag, _FLAGS, n=1, cutoff=0.75):
        return f"did you mean '{near[0]}'?"
    if not flag.startswith("--") or not bare:
        return "see --help."
    shown = value if value and not value.startswith("-") and "=" not in value else "VALUE"
    return f"settings are written without dashes, as {bare.replace('-', '_')}={shown}."


def _refuse_idle_flags(arguments: CommandLine) -> None:
    """`resume DIR --cfg job` must not resume."""
    if "--resolve" in arguments.flags and "--cfg" not in arguments.flags:
        raise UsageError("--resolve goes with --cfg job; add that to print the config.")
    for flag in sorted(arguments.flags.intersection((*_WITH_VALUE, "--info", "--shell-completion"))):
        if arguments.verb in _TAKE_FOLDERS or (arguments.verb == "list" and not flag.startswith("--config")):
            raise UsageError(f"{flag} is for `run`, `plan` and `search`, not for `{arguments.verb}`.")
