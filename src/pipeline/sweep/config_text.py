"""A config as `--cfg job` prints it: what would run, in the form of a sweep file."""

import dataclasses
from typing import Any

import yaml

from pipeline.sweep import catalogue, keys
from pipeline.sweep.config import Config

_LOCAL_KEYS = ("kind", "platform", "env", "max_retries", "startup_timeout_s")


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        """An axis on one line."""
        return super().represent_sequence(tag, sequence, not any(isinstance(item, dict) for item in sequence))


def config_text(config: Config, *, ascii_only: bool = False) -> str:
    content = dataclasses.asdict(config)
    grids = [_shortened(grid) for grid in content.pop("grids")]
    common = {key: value for key, value in grids[0].items() if all(grid[key] == value for grid in grids)}
    if len(grids) > 1:
        common["grids"] = [{key: value for key, value in grid.items() if key not in common} for grid in grids]
    if config.cluster.kind == "local":
        content["cluster"] = {key: content["cluster"][key] for key in _LOCAL_KEYS}
    content["target"] = {key: value for key, value in content["target"].items() if value is not None}
    text = yaml.dump(
        common | content, Dumper=_Dumper, sort_keys=False, allow_unicode=not ascii_only, width=float("inf")
    )
    return text.replace("${", "\\${")  # what is left after resolving was escaped


def _shortened(grid: dict[str, Any]) -> dict[str, Any]:
    built_in = {str(path): name for name, path in catalogue.built_in_workloads().items()}
    grid["workload"] = [built_in.get(path, path) for path in grid["workload"]] or None
    single = [axis for axis in keys.AXES if isinstance(grid[axis], list) and len(grid[axis]) == 1]
    return grid | {axis: grid[axis][0] for axis in single}
