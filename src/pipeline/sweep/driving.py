"""Seeing a sweep's jobs through: following them, submitting and leaving them, or ending them."""

import contextlib
import errno
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from filelock import SoftFileLease

from pipeline.config.sections import Cluster
from pipeline.errors import UsageError
from pipeline.launch.supervisor import Progress, Supervisor
from pipeline.results.files import keep_private
from pipeline.results.folder import SweepFolder
from pipeline.sweep.locks import if_free, is_driven, supervision_lease
from pipeline.sweep.publishing import TrackingChoice
from pipeline.sweep.seeking import add_next_points

DETACHED_LOG = "detached.log"
URI_VARIABLE = "SHARDSWEEP_DRIVER_URI"  # on the command line, others could read its password
_LOCAL_POLL_S, _SLURM_POLL_S = 0.05, 0.5
_CANCEL_PATIENCE_S = 60
_STALE_PATIENCE_S = 300  # while a file server restarts
_DRIVER_PATIENCE_S = 20  # a process that drives the sweep may be suspended, and keep its lock


def follow(
    folder: SweepFolder, supervisor: Supervisor, say: Callable[[str], None], show: Callable[[], None], *, reopen: bool
) -> None:
    """Until nothing is left to wait for. Local jobs end with this call, however it ends."""
    lease = supervision_lease(folder)
    while True:
        with _when_free(lease, supervisor, say, show):
            try:
                _drive(folder, supervisor, lease, show, reopen=reopen)
            except BaseException:
                if not supervisor.on_slurm:
                    _stop(supervisor, settle=True)
                raise
            if lease.compromise is None:  # else it was taken over while this process was suspended
                return


def _drive(
    folder: SweepFolder, supervisor: Supervisor, lease: SoftFileLease, show: Callable[[], None], *, reopen: bool
) -> None:
    supervisor.take_new_points()
    supervisor.reload()
    if reopen:
        supervisor.reopen()
    worked_at = time.monotonic()
    while lease.compromise is None:
        try:
            supervisor.step(submit=True)
            worked_at = time.monotonic()
        except OSError as error:
            if error.errno != errno.ESTALE or time.monotonic() - worked_at > _STALE_PATIENCE_S:
                raise
            _pause(supervisor)
            continue
        show()
        if not supervisor.busy:
            if folder.cancelled.exists() or not add_next_points(folder):
                return
            supervisor.take_new_points()
        _pause(supervisor)


def change_cluster(folder: SweepFolder, cluster: Cluster, say: Callable[[str], None]) -> None:
    """Jobs that still wait with the old request are withdrawn. Running ones go on."""
    if is_driven(folder):
        raise UsageError("another process is driving this sweep, and would keep the old settings; end it first.")
    with supervision_lease(folder):
        supervisor = Supervisor(folder, say)
        supervisor.look()
        if supervisor.on_slurm:
            _stop(supervisor, settle=True, only_waiting=True)
        folder.replace_cluster(cluster)


def submit_once(folder: SweepFolder, supervisor: Supervisor, *, reopen: bool) -> None:
    with supervision_lease(folder):
        supervisor.reload()
        if reopen:
            supervisor.reopen()
        # A request that can never start shows within a few polls, and its job is then cancelled.
        end = time.monotonic() + folder.manifest.config.cluster.poll_s + 2
        while time.monotonic() < end:
            supervisor.step(submit=True)
            _pause(supervisor)
        supervisor.step(submit=True)


def leave_a_driver(folder: SweepFolder, tracking: TrackingChoice) -> int:
    """Local batches run one after another, so a process has to stay and start them. Returns its id."""
    choices = [f"tracking.experiment={tracking.experiment}"] if tracking.experiment else []
    with (folder.path / DETACHED_LOG).open("a") as log:
        keep_private(folder.path / DETACHED_LOG)
        driver = subprocess.Popen(
            [sys.executable, "-m", "pipeline", "resume", str(folder.path), *choices],
            env=os.environ | ({URI_VARIABLE: tracking.uri} if tracking.uri else {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while driver.poll() is None and not is_driven(folder):  # or a `cancel` typed at once could come before it
        time.sleep(0.1)
    return driver.pid


def cancel(folder: SweepFolder, supervisor: Supervisor) -> list[Progress]:
    """Returns the jobs that were live. Those that will not go stay in `supervisor.live`."""
    with contextlib.suppress(OSError):  # a full disk must not keep jobs alive
        folder.cancelled.touch()  # a process that drives the sweep sees this, and submits no more
    supervisor.take_new_points()
    supervisor.look()
    were_live = supervisor.live
    supervisor.cancel()
    with if_free(supervision_lease(folder), timeout_s=_DRIVER_PATIENCE_S) as free:
        supervisor.take_new_points()
        supervisor.reload()  # the driving process may have submitted one more meanwhile
        _stop(supervisor, settle=free)
    return were_live


def catch_up(folder: SweepFolder, supervisor: Supervisor) -> None:
    """Deal with the jobs that ended while nobody watched, unless another process is doing that."""
    if supervisor.look() or supervisor.live:
        with if_free(supervision_lease(folder)) as free:
            if free:
                supervisor.reload()
                supervisor.step(submit=False)


def _stop(supervisor: Supervisor, *, settle: bool, only_waiting: bool = False) -> None:
    deadline = time.monotonic() + _CANCEL_PATIENCE_S
    while True:
        supervisor.look()
        supervisor.cancel(only_waiting=only_waiting)
        left = supervisor.waiting if only_waiting else supervisor.live
        if not any(p.state and p.state.name != "UNKNOWN" for p in left) or time.monotonic() > deadline:
            break
        _pause(supervisor)
    if settle:
        with contextlib.suppress(OSError):  # a full disk may be why we stop
            supervisor.step(submit=False)


@contextlib.contextmanager
def _when_free(
    lease: SoftFileLease, supervisor: Supervisor, say: Callable[[str], None], show: Callable[[], None]
) -> Iterator[None]:
    """Takes the lock, and watches for as long as another process has it."""
    for attempt in itertools.count():
        with if_free(lease, timeout_s=1) as free:
            if free:
                yield
                return
        if attempt == 0:
            say("Another process is driving this sweep; following it.")
        supervisor.reload()
        supervisor.look()
        show()


def _pause(supervisor: Supervisor) -> None:
    time.sleep(_SLURM_POLL_S if supervisor.on_slurm else _LOCAL_POLL_S)
