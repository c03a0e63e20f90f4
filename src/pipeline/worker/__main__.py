"""One rank of a launch: python -m pipeline.worker SWEEP LAUNCH JOB RANK LOCAL_RANK LIFELINE."""

import contextlib
import errno
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from pipeline.failures import PointError, describe_error
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import START, STORAGE_EXIT, Launch, log_path
from pipeline.worker.linked_group import RankLostError, assemble
from pipeline.worker.watch import Watch, leave

# So that a rank that waits for another can say which, before its own watchdog ends it.
_WATCHDOG_MARGIN_S = 10


def main(sweep: Path, launch: Launch, job: str, rank: int, local_rank: int) -> None:
    folder = SweepFolder(sweep)
    manifest, wanted = folder.manifest, set(launch.point_ids() or ())
    points = [point for point in manifest.points if point.id in wanted]
    cluster, watch = manifest.config.cluster, Watch(launch, rank)
    watch.limit(cluster.startup_timeout_s + _WATCHDOG_MARGIN_S)
    try:
        # Imported here, under the watchdog, so that a broken installation is reported like any failure to start.
        gc.disable()
        from pipeline.program.offline import kernels_shared
        from pipeline.worker import startup
        from pipeline.worker.batch import BatchRunner
        from pipeline.worker.running import Runner

        gc.freeze()  # JAX's own objects stay for good, and need not be searched for garbage
        gc.enable()

        if manifest.planning:
            site = startup.start_for_plan(manifest, points, job)
        else:
            address = startup.own_address(points[0].nodes, cluster.interface)
            watch.ranks = assemble(launch, rank, points[0].processes, address, cluster.startup_timeout_s)
            site = startup.start_for_run(manifest, points[0], watch.ranks, local_rank, address, job)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        traceback.print_exc()
        cause = PointError(f"{error}.") if isinstance(error, TimeoutError | ConnectionError) else error
        watch.abandon(describe_error(cause, START, rank, several=True), secondary=isinstance(error, RankLostError))

    def log_of(rank: int) -> str:
        return str(log_path(launch.path.parent, job, rank).relative_to(folder.path))

    try:
        with kernels_shared() if manifest.planning else contextlib.nullcontext():
            BatchRunner(folder, Runner(folder, site, watch, log_of, profiles=manifest.config.profile)).run(points)
        watch.ranks.barrier()
    except RankLostError as error:
        watch.abandon_waiting(error)


def _end_with_shepherd(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns when the other end closes, however the shepherd died
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    faulthandler.enable()
    threading.Thread(target=_end_with_shepherd, args=(int(sys.argv[6]),), daemon=True).start()
    try:
        main(Path(sys.argv[1]), Launch(Path(sys.argv[2])), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
    except Exception as error:
        try:
            traceback.print_exc()
        finally:  # the log may be on the disk that is full
            os._exit(STORAGE_EXIT if isinstance(error, OSError) else 1)
    leave(0)
