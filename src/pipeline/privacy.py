"""What a sweep's settings look like to others. Only sweep.json, which only its owner can read, keeps the secrets.

A secret is found by the name that it is given under. Its value is then also removed from any text that quotes it.
"""

import contextlib
import copy
import dataclasses
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from pipeline.results.axes import PLAIN_AXES, Axes, Value, spelt
from pipeline.results.records import Record, SweepInfo

HIDDEN = "***"
Labelled = TypeVar("Labelled", bound=Axes)

# These match a name's words, in lower case and joined by _.
_ISSUER = "api|access|auth|bearer|client|gh|github|gitlab|hf|hub|huggingface|license|openai|private|refresh|wandb"
_SECRET_NAME = re.compile(
    rf"(^|_)(({_ISSUER})_?(key|token)s?|secrets?|credentials?|authorization|passphrase)(_|$)"
    r"|passw(or)?d|(^|_)(pwd|auth|cookie|jwt|login|pat|webhook(_url)?|(db|mysql|redis|smtp)_pass)$|^token$"
)
_DOUBTFUL_NAME = re.compile(r"(key|token)(_\d+)?$")
_ORDINARY_NAME = re.compile(
    r"_(file|path|dir|sock|name|type|len|length|size|dim|count)$"
    r"|(^|_)(p?rng|random|seed|sort|bos|eos|pad|unk|mask|sep|cls|start|stop|per)_?(key|token)$"
)

_LABEL = re.compile(r"\*\*\*\d*")
_REFERENCE = re.compile(r"\$(\{[^}]*\}|[A-Z_][A-Z0-9_]*|\(.*)", re.S)
_SWITCH = re.compile(r"|true|false|null|none|yes|no|on|off|auto|-?\d{1,3}|-?\d+\.\d+", re.I)
_PLAIN_VALUE = re.compile(r"[a-z_/<>|\[\].-]{,15}|\d{,10}", re.I)  # --text_key input_ids, --key 1234

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([+~]*[\w.-]+=)(.*)", re.S)
_NAME_IN_TEXT = re.compile(r"""(?<![\w.-])(?:([\w.-]+)['"]?(?:=|: *(?!//))|(--[\w.-]+) +(?!-))""")
_VALUE_IN_TEXT = re.compile(r"""'([^']*)'|"([^"]*)"|(?:Bearer |Basic )?(\$\{[^}]*\}|[^\s&;,'"}]+)""")
_KNOWN_FORM = re.compile(
    r"""(?P<start>://[^\s/:@]*:|(?i:[?&;](?:password|pwd|token))=)(?P<secret>(?<=:)[^\s"<>]*(?=@)|(?<==)[^\s&;'"\\<]+)"""
    r"|\b(?:hf_|gh[pos]_|github_pat_|glpat-|sk-|xox[bp]-)(?=[\w-]*[A-Z])[\w-]{30,}"
)
_LOGIN = re.compile(r"([\w+]+://[^/:@]*:)(.+)(@.*)", re.S)  # of a whole URI, whose password may hold a space
_SETS_VARIABLES = re.compile(r"\A([+~]*cluster\.env\b[^=]*=).*", re.I | re.S)
_PUBLIC = "XLA_FLAGS"  # every record has it, since it shapes the measurement
_SHORTEST_QUOTED = 4  # a shorter value would be found in any text
_SHORTEST_INHERITED = 8
_SHORTEST_START = 6
_SHORTEST_INSIDE_A_WORD = 12


def is_secret(name: str, value: object) -> bool:
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
    text = str(value)
    if name == "PWD" or _ORDINARY_NAME.search(words) or _SWITCH.fullmatch(text) or _REFERENCE.fullmatch(text):
        return False
    if _SECRET_NAME.search(words):
        return True
    return bool(_DOUBTFUL_NAME.search(words)) and (
        name.rpartition(".")[2].isupper() or not _PLAIN_VALUE.fullmatch(text)
    )


def without_passwords(text: str, uri: str = "") -> str:
    """Knowing `uri` whole, we can find its password even if that holds a space."""
    own = _LOGIN.fullmatch(uri)
    return _without_known_forms(text.replace(f":{own[2]}@", f":{HIDDEN}@") if own else text, _hidden)


class Secrets:
    """The secret values in some settings, and those of this process's variables."""

    def __init__(self, *settings: object, known: Iterable[str] = (), inherited: bool = True) -> None:
        values = {*known, *(value for each in settings for value in _found_in(each))}
        if inherited:
            values |= {value for value in _found_in(dict(os.environ)) if len(value) >= _SHORTEST_INHERITED}
        self._values = {value for value in values if value and not _LABEL.fullmatch(value)}
        spellings = {each for value in self._values if len(value) >= _SHORTEST_QUOTED for each in _spellings(value)}
        patterns = [
            re.escape(each) if len(each) >= _SHORTEST_INSIDE_A_WORD else _as_a_word(each)
            for each in sorted(spellings, key=len, reverse=True)
        ]
        self._quoted = re.compile("|".join(patterns) or "(?!)")
        self._starts = {each[:length] for each in spellings for length in range(_SHORTEST_START, len(each))}

    def among(self, settings: object) -> list[str]:
        """Those that stand in the settings, under whatever name."""
        text = json.dumps(settings)
        return sorted(value for value in self._values if json.dumps(value)[1:-1] in text)

    def scrubbed(self, text: str) -> str:
        """For a program's words, in which a name such as `key` says nothing."""
        *cut_short, rest = self._quoted.sub(HIDDEN, text).split("...")
        return without_passwords("...".join([*map(self._without_start, cut_short), rest]))

    def _without_start(self, text: str) -> str:
        """A long message is cut where it is caught, which may be in the middle of a secret."""
        start = max(filter(text.endswith, self._starts), key=len, default="")
        return text.removesuffix(start) + HIDDEN if start else text

    def scrubbed_record(self, record: Record) -> Record:
        record = record.copy()
        record["reason"] = record["reason"] and self.scrubbed(record["reason"])
        if (failure := record["failure"]) and failure["traceback"]:
            record["failure"] = failure | {"traceback": self.scrubbed(failure["traceback"])}
        if (check := record["check"]) and check["note"]:
            record["check"] = check | {"note": self.scrubbed(check["note"])}
        if (location := record["location"]) and location["untold"]:
            record["location"] = location | {"untold": self.scrubbed(location["untold"])}
        return record

    def public(self, value: Any, name: str = "") -> Any:
        """Settings, with their structure."""
        return self._unquoted(_masked(value, name, _hidden))

    def _unquoted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: each if name in PLAIN_AXES else self._unquoted(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._unquoted(each) for each in value]
        if str(value) in self._values:
            return HIDDEN
        return self._quoted.sub(HIDDEN, value) if isinstance(value, str) else value

    def public_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """A secret variable refers to the shell's, so that a sweep repeated from this gets no false value."""
        shown: dict[str, Any] = self.public(dict(config))
        for part in (shown.get("cluster", {}), *shown.get("grids", ())):
            for name, value in part.get("env", {}).items():
                if value in (HIDDEN, [HIDDEN]):
                    part["env"][name] = _from_the_shell(name)
        return shown

    def labelled(self, points: Sequence[Labelled]) -> list[Labelled]:
        """An axis's secret values become ***, ***2 and so on, in their order, which tells nothing about them."""
        seen: dict[tuple[str, str], dict[str, int]] = {}
        labels: dict[tuple[str, str], Value] = {}

        def label(axis: str, value: Value) -> Any:
            text = json.dumps(value)
            if (axis, text) not in labels:
                shown = self.public(value, axis)
                numbers = seen.setdefault((axis, spelt(shown)), {})
                number = numbers.setdefault(text, len(numbers) + 1) if shown != value else 1
                suffix = str(number) if number > 1 else ""
                labels[axis, text] = json.loads(json.dumps(shown).replace(HIDDEN, HIDDEN + suffix))
            return labels[axis, text]

        return [
            dataclasses.replace(
                point,
                params={name: label(f"params.{name}", value) for name, value in point.params.items()},
                env={name: label(f"env.{name}", value) for name, value in point.env.items()},
            )
            for point in points
        ]


def holds_a_label(value: object, name: str) -> bool:
    """Whether a setting has *** where a secret was, as in a folder's config.yaml."""
    return any(_LABEL.fullmatch(str(each)) for each in (value, *_found_in(value, name)))


def public_config(config: Mapping[str, Any], secrets: Secrets | None = None) -> dict[str, Any]:
    """For what is shared, where no variable of `cluster.env` is shown, whatever its name."""
    shown = (secrets or Secrets(config)).public_config(config)
    if variables := _variables(config):
        shown["cluster"]["env"] |= {name: _from_the_shell(name) for name in variables}
    return shown


def public_sweep(sweep: SweepInfo, secrets: Secrets | None = None) -> SweepInfo:
    config = sweep["config"]
    secrets = secrets or Secrets(config)
    shown = copy.deepcopy(sweep)
    shown["command"], shown["config"] = _command(sweep["command"], config, secrets), public_config(config, secrets)
    return shown


def _command(command: str, config: Mapping[str, Any], secrets: Secrets) -> str:
    words = [command]
    with contextlib.suppress(ValueError):
        words = shlex.split(command)
    shown = [word if f"env.{_PUBLIC}=" in word else _SETS_VARIABLES.sub(rf"\1{HIDDEN}", word) for word in words]
    for name, value in _variables(config).items():  # as in cluster={env:{NAME:value}}
        pair = re.compile(rf"""(\b{re.escape(name)}\s*:\s*['"]?){re.escape(str(value))}""")
        shown = [pair.sub(rf"\g<1>{HIDDEN}", word) for word in shown]
    shown = secrets.public(shown, "command")
    return command if shown == words else shlex.join(shown)


def _variables(config: Mapping[str, Any]) -> dict[str, object]:
    variables = config.get("cluster", {}).get("env") or {}
    return {name: value for name, value in variables.items() if name != _PUBLIC and value != ""}


def _from_the_shell(name: str) -> str:
    return f"${{oc.env:{name}}}"


def _hidden(secret: str) -> str:
    return secret if _LABEL.fullmatch(secret) else HIDDEN


def _as_a_word(text: str) -> str:
    """A password such as `train` must leave train.py and /data/train/a readable."""
    if _PLAIN_VALUE.fullmatch(text):
        return rf"(?<![\w/.]){re.escape(text)}(?![\w/]|\.\w)"
    return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"


def _spellings(secret: str) -> set[str]:
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(os.fsencode(secret), safe=""), unquote(secret)}


def _found_in(settings: object, name: str = "") -> list[str]:
    found: list[str] = []

    def note(secret: str) -> str:
        found.append(secret)
        return HIDDEN

    _masked(settings, name, note)
    return found


def _masked(value: Any, name: str, hide: Callable[[str], str]) -> Any:
    """With what `hide` gives for each secret."""
    if name == "work":  # whose unit may be a token
        return value
    if isinstance(value, Mapping):
        is_vault = is_secret(name, "text")
        return {key: _masked(each, name if is_vault else str(key), hide) for key, each in value.items()}
    if isinstance(value, list | tuple):
        if name in ("script", "command"):
            return [_masked_word(word, before, hide) for before, word in zip(["", *value], value, strict=False)]
        return [_masked(each, name, hide) for each in value]
    if is_secret(name, value):
        return hide(str(value))
    if not isinstance(value, str):
        return value
    if name.endswith("uri") and (login := _LOGIN.fullmatch(value)):
        value = login[1] + hide(login[2]) + login[3]
    return _masked_text(value, hide)


def _masked_word(word: Any, before: object, hide: Callable[[str], str]) -> Any:
    if _FLAG.fullmatch(str(before)) and not str(word).startswith("--") and is_secret(str(before), word):
        return hide(str(word))
    if assignment := _ASSIGNMENT.fullmatch(str(word)):
        return assignment[1] + _masked(assignment[2], assignment[1][:-1], hide)
    return _masked(word, "", hide)


def _masked_text(text: str, hide: Callable[[str], str]) -> str:
    """Such as a line for a shell, a URI or JSON."""
    text, parts, done = _without_known_forms(text, hide), [], 0
    for named in _NAME_IN_TEXT.finditer(text):
        value = _VALUE_IN_TEXT.match(text, named.end())
        if named.start() >= done and value and (group := value.lastindex):
            is_login = text[: named.start()].endswith("://")
            if not is_login and is_secret(named[1] or named[2], value[group]):
                parts += [text[done : value.start(group)], hide(value[group])]
                done = value.end(group)
    return "".join([*parts, text[done:]])


def _without_known_forms(text: str, hide: Callable[[str], str]) -> str:
    def replacement(found: re.Match[str]) -> str:
        secret = found["secret"] if found["start"] else found[0]
        return found[0] if not secret or _REFERENCE.fullmatch(secret) else (found["start"] or "") + hide(secret)

    return _KNOWN_FORM.sub(replacement, text)
