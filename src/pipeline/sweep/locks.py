"""Which process may submit a sweep's jobs, and which may write its views.

These are leases with a heartbeat: a shared file system may have no locks, or locks that hold on one node only.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import SoftFileLease, Timeout

from pipeline.results.folder import SweepFolder

# A holder on another machine counts as dead after this long without a heartbeat. One on this machine does at once.
LEASE_S = 30.0


def supervision_lease(folder: SweepFolder) -> SoftFileLease:
    """Keep the object while you wait: it remembers for how long the holder has been silent."""
    return SoftFileLease(folder.path / ".supervise.lease", lease_duration=LEASE_S)


def views_lease(folder: SweepFolder) -> SoftFileLease:
    return SoftFileLease(folder.path / ".views.lease", lease_duration=LEASE_S)


@contextlib.contextmanager
def if_free(lease: SoftFileLease, timeout_s: float = 0) -> Iterator[bool]:
    with contextlib.suppress(Timeout):
        lease.acquire(timeout=timeout_s)
    try:
        yield lease.is_locked
    finally:
        lease.release()


def is_driven(folder: SweepFolder) -> bool:
    lease = supervision_lease(folder)
    with if_free(lease, timeout_s=0.5) as free:  # `status` holds it for a moment too
        with contextlib.suppress(FileNotFoundError):
            return not free and time.time() - Path(lease.lock_file).stat().st_mtime < 2 * LEASE_S
        return False
