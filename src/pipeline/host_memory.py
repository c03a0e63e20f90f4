"""How much of this machine's memory a process may still take."""

import ctypes
import sys
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """What is free or can be freed, within the limit of a container or of a SLURM job's control group."""
    return max(0, min([_free_bytes(), *_control_group_headroom()]))


def release_freed() -> None:
    """glibc keeps what each thread has freed for that thread, so that programs which run in turn add up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _free_bytes() -> int:
    if sys.platform == "linux":  # so that the engine runs on a GPU machine that has only JAX
        return 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    import psutil

    return psutil.virtual_memory().available


def _control_group_headroom() -> list[int]:
    try:
        memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    headroom = []
    for _, controllers, group in memberships:
        if controllers not in ("", "memory"):
            continue
        limit_file, used_key = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        own = _CGROUPS / controllers / group.lstrip("/")
        for folder in (own, *own.parents):
            try:
                limit = int((folder / limit_file).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                headroom.append(limit - int(statistics[used_key]))
            except (OSError, ValueError, KeyError):  # no such group here, or its limit is "max"
                continue
    return headroom
