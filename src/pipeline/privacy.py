"""What a sweep's settings look like to others. Only sweep.json, which only its owner can read, keeps the secrets."""

import contextlib
import re
import shlex
from collections.abc import Mapping
from typing import Any, cast

from pipeline.results.records import SweepInfo

HIDDEN = "***"
_PASSWORD = re.compile(
    r"""(://[^\s/:@]*:)[^\s"<>]*(?=@)"""  # in a URI's login
    r"""|((?i:[?&;](?:password|pwd|token))=|\b[A-Z_]*(?:TOKEN|SECRET|PASSWORD|KEY)=\\?['"]?)[^\s&;'"\\<]+"""
)
_SETS_VARIABLES = re.compile(r"\A([+~]*cluster\.env\b[^=]*=).*", re.IGNORECASE | re.DOTALL)
_PUBLIC = "XLA_FLAGS"  # every record has it, since it shapes the measurement


def without_passwords(text: str, uri: str = "") -> str:
    """Knowing `uri` whole, we can find its password even if that holds a space."""
    own = re.match(r"[\w+]+://[^/:@]*(:.+@)", uri)
    return _PASSWORD.sub(rf"\1\2{HIDDEN}", text.replace(own[1], f":{HIDDEN}@") if own else text)


def public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A variable of `cluster.env` refers to the shell's, so that a sweep repeated from this gets no false value."""
    shown: dict[str, Any] = _masked(dict(config), _uri(config))
    if variables := _variables(config):
        shown["cluster"]["env"] |= {name: f"${{oc.env:{name}}}" for name in variables}
    return shown


def public_sweep(sweep: SweepInfo) -> SweepInfo:
    config = sweep["config"]
    shown = _masked(dict(sweep), _uri(config))
    return cast(SweepInfo, shown | {"config": public_config(config), "command": _command(sweep["command"], config)})


def _command(command: str, config: Mapping[str, Any]) -> str:
    words = [command]
    with contextlib.suppress(ValueError):
        words = shlex.split(command)
    shown = [word if f"env.{_PUBLIC}=" in word else _SETS_VARIABLES.sub(rf"\1{HIDDEN}", word) for word in words]
    for name, value in _variables(config).items():  # as in cluster={env:{NAME:value}}
        pair = re.compile(rf"""(\b{re.escape(name)}\s*:\s*['"]?){re.escape(str(value))}""")
        shown = [pair.sub(rf"\g<1>{HIDDEN}", word) for word in shown]
    shown = [without_passwords(word, _uri(config)) for word in shown]
    return command if shown == words else shlex.join(shown)


def _masked(value: Any, uri: str) -> Any:
    if isinstance(value, dict):
        return {name: _masked(each, uri) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each, uri) for each in value]
    return without_passwords(value, uri) if isinstance(value, str) else value


def _variables(config: Mapping[str, Any]) -> dict[str, object]:
    variables = config.get("cluster", {}).get("env") or {}
    return {name: value for name, value in variables.items() if name != _PUBLIC and value != ""}


def _uri(config: Mapping[str, Any]) -> str:
    return str(config.get("tracking", {}).get("uri") or "")
