"""The hardware that `plan` compiles for, as the files in conf/target describe it."""

import dataclasses
import importlib.util
import math
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pipeline.errors import UsageError
from pipeline.wording import listed, suggestion


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    platform: Literal["cpu", "gpu"]
    gpus_per_node: int | None = None
    device_memory_size: int | None = None
    memory_fraction: float = 0.75
    # The rest is for the GPU compiler, under its own names.
    compute_capability: str | None = None
    core_count: int | None = None
    fpus_per_core: int | None = None
    clock_rate_ghz: float | None = None
    memory_bandwidth: int | None = None
    l2_cache_size: int | None = None
    shared_memory_per_core: int | None = None
    shared_memory_per_block_optin: int | None = None

    @property
    def limit_bytes(self) -> int | None:
        """What JAX may use of one device."""
        return None if self.device_memory_size is None else int(self.device_memory_size * self.memory_fraction)


_KEYS = [field.name for field in dataclasses.fields(Target)]
_COUNTS_OF_64_BITS = {"device_memory_size", "memory_bandwidth", "l2_cache_size"}
_DEFAULT_TOOLKIT = "/usr/local/cuda"


def parse_target(mapping: Mapping[str, Any]) -> Target:
    """Check a target's keys and values. `dataclasses.asdict` of the result parses back to it."""
    if not isinstance(mapping, Mapping):
        raise UsageError(f"target must be a file of conf/target, such as target=h100, not {mapping!r}.")
    for key in mapping:
        if key not in _KEYS:
            raise UsageError(f"unknown key 'target.{key}'; {suggestion(str(key), _KEYS)}")
    given = {key: _checked(key, value) for key, value in mapping.items() if value is not None}
    required = [key for key in _KEYS if key != "memory_fraction"] if given.get("platform") == "gpu" else _KEYS[:2]
    if missing := [key for key in required if key not in given]:
        raise UsageError(f"the target lacks {listed(missing)}; copy a file of conf/target to see every key.")
    return Target(**given)


def _checked(key: str, value: object) -> Any:
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if key == "name":
        wanted = "letters, digits, spaces and . _ -, such as h100"
        if isinstance(value, str | int) and re.fullmatch(r"\w[\w .-]*", str(value)):  # YAML reads 4090 as a number
            return str(value)
    elif key == "platform":
        wanted = "cpu or gpu"
        if value in ("cpu", "gpu"):
            return value
    elif key == "compute_capability":
        wanted = "a version such as 9.0"
        if re.fullmatch(r"[1-9][0-9]?(\.[0-9])?", str(value)):
            return f"{float(str(value)):.1f}"
    elif key == "memory_fraction":
        wanted = "above 0 and at most 1"
        if 0 < number <= 1:
            return float(number)
    elif key == "clock_rate_ghz":
        wanted = "a positive number"
        if 0 < number < math.inf:
            return float(number)
    else:
        bits = 63 if key in _COUNTS_OF_64_BITS else 31
        wanted = f"a positive whole number below 2^{bits}"
        if 0 < number < 2**bits and number == int(number):  # YAML reads 80e9 as a float
            return int(number)
    raise UsageError(f"target.{key} must be {wanted}, not {value!r}.")


def require_compiler(target: Target) -> None:
    """Raise unless the packages that compile for the target are installed."""
    if target.platform == "gpu" and not (installed_cuda_version() and _has_assembler()):
        raise UsageError(
            f"target={target.name} needs the GPU compiler, which the 'plan' extra installs: "
            'run pip install ".[plan]" in a clone of Shardsweep.'
        )


def installed_cuda_version() -> int | None:
    """The major CUDA version for which JAX has both halves of its plugin."""
    for version in (13, 12):
        if _package_folders(f"jax_cuda{version}_plugin") and _package_folders(f"jax_plugins.xla_cuda{version}"):
            return version
    return None


def _has_assembler() -> bool:
    """Whether ptxas is where XLA looks: in NVIDIA's wheels for CUDA 13 or 12, or in a toolkit."""
    roots = [*_package_folders("nvidia.cu13"), *_package_folders("nvidia.cuda_nvcc")]
    roots += filter(None, [os.environ.get("CUDA_ROOT"), os.environ.get("CUDA_HOME"), _DEFAULT_TOOLKIT])
    return any(Path(root, "bin", "ptxas").exists() for root in roots) or shutil.which("ptxas") is not None


def _package_folders(name: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:  # its parent package is missing
        return []
    return list(spec.submodule_search_locations or []) if spec else []
