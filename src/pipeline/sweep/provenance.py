"""Versions, hardware and commit: what it takes to repeat a measurement."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import psutil

_PACKAGES = ("shardsweep", "jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "numpy")
SUBMITTER_PACKAGES = ("hydra-core", "submitit", "mlflow")
_SECRET = re.compile(r"""(://[^\s/:@]*:)[^\s/]*(?=@)|([?&;](?:password|pwd|token)=)[^\s&;'"\\]+""", re.IGNORECASE)


def versions(*further: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in (*_PACKAGES, *further):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def cpu_model() -> str:
    try:
        model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.M)
    except OSError:
        model = None
    return model[1] if model else platform.processor() or platform.machine()


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> dict[str, object]:
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_model(),
        "cpu_count": cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def commit(*folders: Path) -> str | None:
    """The commit of the first folder that is in a repository, with -dirty if tracked files have changed."""
    for folder in folders:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            return subprocess.run(
                command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
            ).stdout.strip()
        except (OSError, subprocess.SubprocessError):
            continue
    return None


def without_passwords(text: str) -> str:
    return _SECRET.sub(r"\1\2***", text)
