"""One rank of a launch of workload files: python -m pipeline.worker SWEEP LAUNCH JOB RANK LOCAL_RANK LIFELINE."""

import contextlib
import gc
import sys
from pathlib import Path

from pipeline.results.addresses import own_address
from pipeline.results.folder import SweepFolder
from pipeline.results.launches import Launch, log_path
from pipeline.worker import rank
from pipeline.worker.linked_group import assemble
from pipeline.worker.watch import Watch


def main(sweep: Path, launch: Launch, job: str, number: int, local_rank: int) -> None:
    folder = SweepFolder(sweep)
    manifest, wanted = folder.manifest, set(launch.point_ids() or ())
    points = [point for point in manifest.points if point.id in wanted]
    settings, watch = manifest.rank_settings(job, number, local_rank), Watch(launch, number)
    with rank.starting(watch, settings):
        # Imported here, under the watchdog, so that a broken installation is reported like any failure to start.
        gc.disable()
        from pipeline.program.offline import kernels_shared
        from pipeline.worker import planning, startup
        from pipeline.worker.batch import BatchRunner
        from pipeline.worker.running import Runner

        gc.freeze()  # JAX's own objects stay for good, and need not be searched for garbage
        gc.enable()

        if manifest.planning:
            site = planning.TargetDevices(manifest.plan_settings).start(max(point.devices for point in points), job)
        else:
            address = own_address(points[0].nodes, manifest.config.cluster.interface)
            watch.ranks = assemble(launch, number, points[0].processes, address, settings.startup_timeout_s)
            startup.join(settings, points[0], watch.ranks, address)
            site = startup.site_for_run(settings, points[0], watch.ranks)

    def log_of(number: int) -> str:
        return str(log_path(launch.path.parent, job, number).relative_to(folder.path))

    with rank.running(watch), kernels_shared() if manifest.planning else contextlib.nullcontext():
        BatchRunner(folder, Runner(folder.writer, site, watch, log_of, profiles=settings.profiles)).run(points)


if __name__ == "__main__":
    words = sys.argv[1:]
    rank.live(
        int(words[5]), lambda: main(Path(words[0]), Launch(Path(words[1])), words[2], int(words[3]), int(words[4]))
    )
