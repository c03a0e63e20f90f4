"""Whether the packages that compile for a GPU are installed."""

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.targets.description import Target

_DEFAULT_TOOLKIT = "/usr/local/cuda"


def require_compiler(target: Target) -> None:
    """Raise unless the packages that compile for the target are installed."""
    if target.platform == "gpu" and not (installed_cuda_version() and _has_assembler()):
        raise UsageError(
            f"target={target.name} needs the GPU compiler, which the 'plan' extra installs: "
            'run pip install ".[plan]" in a clone of Shardsweep.'
        )
    if target.platform == "gpu":
        _require_one_version(f"jax-cuda{installed_cuda_version()}-plugin")


def command_to_install() -> str | None:
    """What gives this Python the compiler for the JAX that it has, and changes nothing else. None if it has that."""
    installed = installed_cuda_version()
    cuda, packages = installed or 13, []
    if not installed or _other_versions(f"jax-cuda{cuda}-plugin"):
        packages += [f"jax-cuda{cuda}-{part}=={metadata.version('jaxlib')}" for part in ("plugin", "pjrt")]
    if not _has_assembler():
        packages.append("nvidia-cuda-nvcc" if cuda == 13 else "nvidia-cuda-nvcc-cu12")
    with_pip, with_uv = [sys.executable, "-m", "pip", "install"], ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*(with_pip if importlib.util.find_spec("pip") else with_uv), *packages]) if packages else None


def _require_one_version(plugin: str) -> None:
    if versions := _other_versions(plugin):
        ours, theirs = versions
        raise UsageError(
            f"the GPU compiler, {plugin} {theirs}, does not work with jaxlib {ours}: "
            f"run pip install {plugin}=={ours}, or pip install jax=={theirs}."
        )


def _other_versions(plugin: str) -> tuple[str, str] | None:
    """jaxlib's and the plugin's. Nothing makes pip keep them equal, and JAX ignores a plugin of another version."""
    with contextlib.suppress(metadata.PackageNotFoundError):  # built from source
        versions = metadata.version("jaxlib"), metadata.version(plugin)
        if len({re.sub(r"\.?[^\d.].*", "", version) for version in versions}) > 1:  # but for .dev or +local
            return versions
    return None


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
