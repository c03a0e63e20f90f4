"""Hydra's own `--info` and tab completion."""

import contextlib
import io
import os
import re
import shlex

from pipeline.cli.arguments import VERBS, CommandLine, parse_arguments
from pipeline.config import catalogue, source
from pipeline.config.compose import read_words
from pipeline.errors import UsageError
from pipeline.invocation import program
from pipeline.privacy import Secrets

# Hydra's script serves only `python app.py`, and is kept for that if it was loaded.
_INSTALL = """\
_shardsweep() {
    if [[ ${COMP_WORDS[0]##*/} == shardsweep ]]; then
        COMPREPLY=($(COMP_LINE=${COMP_LINE:0:$COMP_POINT} "${COMP_WORDS[0]}" -sc query=bash 2>/dev/null))
    elif [[ ${COMP_WORDS[1]} == -m && ${COMP_WORDS[2]} == pipeline ]]; then
        COMPREPLY=($(COMP_LINE=${COMP_LINE:0:$COMP_POINT} "${COMP_WORDS[0]}" -m pipeline -sc query=bash 2>/dev/null))
    elif type hydra_bash_completion >/dev/null 2>&1; then
        hydra_bash_completion
    fi
}
COMP_WORDBREAKS=${COMP_WORDBREAKS//=}
complete -o nospace -o default -F _shardsweep shardsweep python python3"""
_UNINSTALL = "complete -r shardsweep python python3; unset -f _shardsweep"


def show_info(arguments: CommandLine) -> int:
    """For the first of the sweeps and files, where several are given."""
    words = read_words(arguments.overrides, arguments.config_dirs, arguments.config_name)
    with source.errors_as_sentences(), contextlib.closing(words.requests()) as requests:
        request = next(requests)
        composition = request.compose()  # first, so that a mistake is one sentence
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            request.show_info(arguments.info)
    typed = {"command": arguments.overrides}
    print(Secrets(composition.content, typed).scrubbed(printed.getvalue()), end="")
    return 0


def complete(arguments: CommandLine) -> int:
    command = re.fullmatch(r"(install|uninstall|query)=(bash|zsh)", " ".join(arguments.overrides))
    if command is None:
        raise UsageError(f'--shell-completion serves bash and zsh: eval "$({program()} -sc install=bash)".')
    if command[1] == "query":
        with contextlib.suppress(UsageError, ValueError):  # the line is still being written
            print(*_completions(os.environ.get("COMP_LINE", "")))
    else:
        print(_INSTALL if command[1] == "install" else _UNINSTALL)
    return 0


def _completions(line: str) -> list[str]:
    rest = re.sub(r"^\s*(\S*python[\d.]*\s+(-m\s+)?)?\S+", "", line)
    *before, word = shlex.split(rest) + ([""] if rest[-1:].isspace() or not rest else [])
    arguments = parse_arguments(before)
    if word.startswith("-") or arguments.verb not in ("run", "plan", "search"):
        return []
    words = read_words(arguments.overrides, arguments.config_dirs, arguments.config_name)
    start, word = word[: word.rfind(",") + 1], word.rpartition(",")[2]
    key = "".join(start.partition("=")[:2])  # `+sweep=a,` goes on as `+sweep=` does
    with source.errors_as_sentences(), contextlib.closing(words.requests()) as requests:
        request = next(requests)
        hydras = request.completions(key + word)
        named = [setting for setting in request.compose().stack if setting.key == "workload"]
    ours = [f"workload={name}" for name in catalogue.built_in_workloads() if "=" in key + word]
    for setting in named[-1:]:
        for name in catalogue.names_or_paths("workload", setting.value, setting.bases):
            parameters = catalogue.parameters_as_written(catalogue.find_workload(name, setting.bases))
            ours += [f"params.{each}=" for each in parameters if "." in word]
    found = {*hydras, *ours, *(() if before else VERBS)}
    shown = (each for each in found if each.startswith(key + word) and not each.lstrip("+~").startswith("hydra"))
    return sorted(start + each.removeprefix(key) for each in shown)
