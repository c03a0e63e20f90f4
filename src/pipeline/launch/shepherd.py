"""What submitit runs for each rank: a small process that starts the rank's worker and watches it.

It learns exactly how a worker died, ends its own when another's has, and launches the rest of the batch again within
the same job, so that a crashing point costs no second wait in the queue and needs no submitting process.
"""

import contextlib
import errno
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil
import submitit

from pipeline import host_memory
from pipeline.launch import blame, scripts, warm
from pipeline.launch.batches import batches_of
from pipeline.launch.jobs import environment, latest_number
from pipeline.results.addresses import own_address
from pipeline.results.assignment import Assignment
from pipeline.results.files import keep_private
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import START, Exit, Launch, LaunchOutcome, log_path
from pipeline.results.points import Point
from pipeline.timing_lock import SCRATCH_VARIABLE
from pipeline.wording import format_bytes, listed

_POLL_S = 0.1  # while a worker runs, whose timed calls a busier loop would disturb
_QUICK_POLL_S = 0.02
_MEMORY_POLL_S = 1.0
_SILENCE_S = 20  # a shepherd that has not answered for this long is taken to be lost with its node
_LAST_WORDS_S = 1.0  # for a worker to write down its own side, before it is ended for another's fault
_MEMORY_RESERVE = 0.04  # of what was free at the start


def tend(sweep: str, job_folder: str, restore: Mapping[str, str | None]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and scancel would have to wait for SIGKILL
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    with environment(restore):
        if not _Shepherd(SweepFolder(Path(sweep)), Path(job_folder)).run():
            sys.exit(1)


class _Shepherd:
    def __init__(self, folder: SweepFolder, job_folder: Path) -> None:
        self._folder, self._job_folder = folder, job_folder
        self._cluster = folder.manifest.config.cluster
        self._batch = next(batch for batch in batches_of(folder.manifest) if batch.name == job_folder.parent.name)
        self._job = submitit.JobEnvironment()
        self._rank = self._job.global_rank
        keep_private(log_path(job_folder, self._job.job_id, self._rank))
        self._restart = int(os.environ.get("SLURM_RESTART_COUNT", 0)) if self._job.name() == "slurm" else 0

    def run(self) -> bool:
        """False if the job gives up with points left."""
        for number in itertools.count():
            launch = Launch.numbered(self._job_folder, self._restart, number)
            if self._rank == 0:
                launch.begin(self._next_points())
            elif not self._follow(launch, Launch.numbered(self._job_folder, self._restart, number - 1)):
                return False
            if not launch.point_ids():
                break
            try:
                launch.write_exit(self._rank, self._watch_worker(launch))
                outcome = self._settle(launch) if self._rank == 0 else None
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                    raise
                outcome = blame.storage_outcome(self._folder, launch, self._job.job_id, self._rank)
            if outcome:
                launch.write_outcome(outcome)
                return False
        return True

    def _points_left(self) -> list[str]:
        superseded = latest_number(self._job_folder.parent) != int(self._job_folder.name)
        if superseded or self._restart > self._cluster.max_retries:
            print("Not starting: a newer job has this batch, or this one was requeued too often.")
            return []
        done = self._folder.recorded_ids()
        return [point.id for point in self._batch.points if point.id not in done]

    def _next_points(self) -> list[str]:
        """A script runs once in a process, so each of its points has a launch of its own."""
        left = self._points_left()
        of_workloads = [each for each in left if not self._script_point([each])]
        return of_workloads or left[:1]

    def _script_point(self, point_ids: list[str] | None) -> Point | None:
        point = self._batch.point_with(point_ids[0]) if point_ids else None
        return point if point and point.script else None

    def _follow(self, launch: Launch, previous: Launch) -> bool:
        """Wait for rank 0 to begin the launch."""
        first = not previous.path.exists()
        patience = self._cluster.startup_timeout_s if first else 3 * _SILENCE_S
        _wait(lambda: launch.point_ids() is not None or previous.outcome() is not None, patience)
        if launch.point_ids() is None and first:
            failure = blame.failure(self._folder, START, 0, log_path(self._job_folder, self._job.job_id, 0))
            reason = f"Rank 0 did not start within {patience:g} s."
            launch.write_outcome(LaunchOutcome(kind="cannot_start", reason=reason, failure=failure))
        return launch.point_ids() is not None

    def _start_worker(self, launch: Launch, lifeline: int) -> subprocess.Popen[bytes] | warm.Fork:
        if point := self._script_point(launch.point_ids()):
            settings = self._folder.manifest.rank_settings(self._job.job_id, self._rank, self._job.local_rank)
            address = own_address(self._batch.nodes, self._cluster.interface)
            plan = self._folder.manifest.plan_settings if self._folder.manifest.planning else None
            assignment = Assignment(point, settings, address, launch, self._folder.writer, plan)
            return scripts.start(assignment, self._worker_environment(), lifeline)
        words = [self._folder.path, launch.path, self._job.job_id, self._rank, self._job.local_rank, lifeline]
        arguments, env = ["pipeline.worker", *map(str, words)], self._worker_environment()
        # Forks share the seed of their hashes, which would hide a workload whose ranks disagree by it.
        scratch = os.environ.get(SCRATCH_VARIABLE) if self._batch.processes == 1 else None
        cwd, files = self._folder.manifest.cwd, {1: 1, 2: 2, lifeline: lifeline}
        return warm.forked(scratch, arguments, env, files, self._cluster.startup_timeout_s) or subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=cwd if Path(cwd).is_dir() else None,
            env=env,
            stdin=subprocess.DEVNULL,
            pass_fds=[lifeline],
            process_group=0,  # so that what a workload starts ends with it
        )

    def _watch_worker(self, launch: Launch) -> Exit:
        lifeline, held = os.pipe()
        worker = self._start_worker(launch, lifeline)
        with contextlib.suppress(OSError):  # if memory runs out, the kernel shall kill the worker and leave us to tell
            Path(f"/proc/{worker.pid}/oom_score_adj").write_text("1000")
        reserve = _MEMORY_RESERVE * host_memory.available_bytes()
        reaper = threading.Thread(target=worker.wait, daemon=True)  # wait(timeout) would poll
        reaper.start()
        reason, checked_at, checked_rss = None, 0.0, 0
        while not _has_ended(reaper, _POLL_S):
            if launch.has_exit() and not _has_ended(reaper, _LAST_WORDS_S):
                break
            # Learning what is free takes milliseconds from the timed calls, so it waits for the worker to grow.
            rss = _resident_bytes(worker.pid)
            if rss - checked_rss > reserve / 8 or time.monotonic() - checked_at > _MEMORY_POLL_S:
                checked_at, checked_rss = time.monotonic(), rss
                if reason := _hoarding(rss, reserve):
                    break
        ended = Exit(time=time.time(), code=worker.returncode, reason=reason)
        with contextlib.suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)
        if self._script_point(launch.point_ids()):
            scripts.end_children(launch, self._rank)
        if ended["code"] == -signal.SIGTERM:
            time.sleep(2)  # if the whole job is being ended, our own signal is on its way, and no point is to blame
        reaper.join()
        os.close(lifeline)
        os.close(held)
        return ended

    def _worker_environment(self) -> dict[str, str]:
        manifest = self._folder.manifest
        on_gpu = manifest.platform == "gpu" and not manifest.planning
        point = self._batch.points[0]
        variables = manifest.variables(point)
        flags = [
            variables.get("XLA_FLAGS", os.environ.get("XLA_FLAGS", "")),
            manifest.sweep["xla_flags"][point.xla_flags] if point.xla_flags else "",
        ]
        # NCCL would listen on an interface of its own choosing.
        interface = "lo" if self._batch.nodes == 1 else self._cluster.interface
        return {
            **({"NCCL_SOCKET_IFNAME": f"={interface}"} if on_gpu and interface else {}),
            **os.environ,
            **variables,
            # Named, so that JAX fails where it would fall back to the CPU. Callbacks need the CPU beside the GPU.
            **warm.jax_variables("cuda,cpu" if on_gpu else "cpu"),
            "XLA_FLAGS": " ".join(filter(None, flags)),
        }

    def _settle(self, launch: Launch) -> LaunchOutcome | None:
        """On rank 0: fail the point that ended the launch, or say why the job cannot go on."""
        ranks = range(self._batch.processes)
        started = launch.activity() is not None
        _wait(lambda: len(launch.exits()) == len(ranks), _SILENCE_S if started else 2)
        exits = launch.exits()
        missing = [rank for rank in ranks if rank not in exits]
        if missing and started:
            failure = blame.failure(
                self._folder, "", missing[0], log_path(self._job_folder, self._job.job_id, missing[0])
            )
            return LaunchOutcome(kind="lost", reason=f"rank {listed(missing[:8])} fell silent", failure=failure)
        if all(ended["code"] == 0 for ended in exits.values()) and set(self._points_left()).isdisjoint(
            launch.point_ids() or ()
        ):
            return None
        return blame.settle(self._folder, launch, self._job.job_id)


def _has_ended(reaper: threading.Thread, timeout_s: float) -> bool:
    reaper.join(timeout_s)
    return not reaper.is_alive()


def _resident_bytes(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def _hoarding(used: int, reserve: float) -> str | None:
    """Why the worker must end now, before the kernel picks a victim of its own or the machine starts to swap."""
    free = host_memory.available_bytes()
    if free < reserve < used:
        return f"ran out of memory, holding {format_bytes(used)} with {format_bytes(free)} left,"
    return None


def _wait(condition: Callable[[], bool], timeout_s: float) -> None:
    start = time.monotonic()
    while not condition() and (waited := time.monotonic() - start) < timeout_s:
        time.sleep(_QUICK_POLL_S if waited < 1 else _POLL_S)
