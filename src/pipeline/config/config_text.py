"""A config as `--cfg job` prints it: what would run, in the form of a sweep file."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import yaml

from pipeline.config import catalogue, keys, parameters
from pipeline.config.sections import Config
from pipeline.privacy import Secrets

_NO_BREAK = "\N{NO-BREAK SPACE}"  # in a file it is read as a space, unless it is escaped


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        """An axis on one line."""
        return super().represent_sequence(tag, sequence, not any(isinstance(item, dict) for item in sequence))

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """So that it is read back as text, and not as a number or a range."""
        quoted = parameters.typed(text) != text or "(" in text
        style = '"' if _NO_BREAK in text else "'" if quoted else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def literal(value: Any) -> Any:
    """Any `${` that is left after resolving was escaped, and must be so again."""
    if isinstance(value, dict):
        return {name: literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def literal_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Of a whole config, or of one of its grids."""
    escaped = {name: value if name in keys.VERBATIM else literal(value) for name, value in config.items()}
    return escaped | ({"grids": list(map(literal_config, config["grids"]))} if "grids" in config else {})


def as_sweep_file(content: Mapping[str, object], *, ascii_only: bool = False) -> str:
    text = yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=not ascii_only, width=float("inf"))
    return text.replace(_NO_BREAK, r"\_")


def config_text(config: Config, *, ascii_only: bool = False) -> str:
    content = dataclasses.asdict(config)
    content = Secrets(content).public_config(literal_config(content))
    grids = [_shortened(grid) for grid in content.pop("grids")]
    common = {key: value for key, value in grids[0].items() if all(grid[key] == value for grid in grids)}
    if len(grids) > 1:
        common["grids"] = [{key: value for key, value in grid.items() if key not in common} for grid in grids]
    if config.cluster.kind == "local":
        content["cluster"] = {key: content["cluster"][key] for key in keys.LOCAL_KEYS}
    content["target"] = {key: value for key, value in content["target"].items() if value is not None}
    return as_sweep_file(common | content, ascii_only=ascii_only)


def _shortened(grid: dict[str, Any]) -> dict[str, Any]:
    built_in = {str(path): name for name, path in catalogue.built_in_workloads().items()}
    grid["workload"] = [built_in.get(path, path) for path in grid["workload"]] or None
    single = [axis for axis in keys.AXES if isinstance(grid[axis], list) and len(grid[axis]) == 1]
    return grid | {axis: grid[axis][0] for axis in single}
