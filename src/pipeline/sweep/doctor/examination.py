"""The doctor's round: the scheduler, one job, and MLflow."""

import dataclasses
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from pipeline import resources
from pipeline.config import catalogue
from pipeline.config.compose import Composed
from pipeline.config.sections import NO_TRACKING, PER_DEVICE, Cluster, Timing
from pipeline.errors import UsageError
from pipeline.launch import hardware
from pipeline.launch.jobs import environment
from pipeline.launch.sbatch import named_cluster
from pipeline.launch.slurm_tools import require_slurm
from pipeline.launch.supervisor import Supervisor
from pipeline.privacy import without_passwords
from pipeline.results.folder import SweepFolder
from pipeline.sweep import driving
from pipeline.sweep.creation import create_sweep
from pipeline.sweep.doctor import job, scheduler
from pipeline.sweep.doctor.lines import Line
from pipeline.sweep.results import assemble, write_tables
from pipeline.tracking import TrackingError, log_sweep

_ELEMENTS = {"gpu": 1 << 26, "cpu": 1 << 18}  # of float32: on GPUs, enough to come near a link's full rate
_POINT_TIMEOUT_S = 120


class _WaitedTooLongError(Exception):
    pass


class Examination:
    def __init__(self, composed: Composed, say: Callable[[str], None]) -> None:
        self._composed, self._say = composed, say
        self.cluster: Cluster = composed.config.cluster  # with what was learnt or mended

    def lines(self) -> Iterator[Line]:
        try:
            node_count, per_node, seen = self._machines()
        except UsageError as error:
            node_count, per_node, seen = 0, 0, [Line("scheduler", "FAIL", str(error))]
        yield from seen
        if not node_count:
            yield Line("job", "not tried", "fix that first")
            return
        folder, _ = create_sweep("run", self._small_sweep(node_count, per_node))
        try:
            self._run(folder)
        except (UsageError, _WaitedTooLongError) as error:
            yield Line("job", "FAIL", str(error))
        else:
            yield from job.read_job(folder, assemble(folder)["points"])
        if node_count == 1 and self.cluster.kind == "slurm":
            yield Line("across nodes", "not tried", "a job here can have only one node")
        yield _tracking(folder)

    def _machines(self) -> tuple[int, int, list[Line]]:
        """The job's nodes and devices on each: two of either, where there are two."""
        if self.cluster.kind == "slurm":
            require_slurm()
            with environment(named_cluster()):
                self.cluster, node_count, lines = scheduler.examine(self.cluster)
            return min(2, node_count), min(2, self.cluster.gpus_per_node or 1), lines
        self.cluster, machines, problems = hardware.resolve(self._composed.config, planning=False)
        lines = [Line("driver", "FAIL", f"{problem} Or set cluster.platform=cpu.") for problem in problems]
        return 1, min(2, machines.local_gpus or 2), lines

    def _small_sweep(self, node_count: int, per_node: int) -> Composed:
        config = self._composed.config
        default = Path("outputs", f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}-doctor")
        out = (catalogue.expanded(config.out) if config.out else default).resolve()
        ways = [False] * (per_node > 1 or node_count == 1) + [True] * (node_count > 1)
        grid = dataclasses.replace(
            config.grids[0],
            workload=[str(resources.PACKAGE / "worker" / "probe.py")],
            strategy=["jit"],
            devices=[node_count * per_node],
            processes=[PER_DEVICE],
            size=[_ELEMENTS[self.cluster.platform]],
            xla_flags={},
            scaling="strong",
            exclude=[],
            timing=Timing(samples=10, budget_s=1),
            timeout_s=_POINT_TIMEOUT_S,
            params={"notes": [str(out / job.NOTES)], "across": [*ways]},
            mesh={"node": [node_count]},
            env={},
            labels={},
            script=None,
        )
        per_slurm_node = per_node if self.cluster.kind == "slurm" else None
        cluster = dataclasses.replace(self.cluster, max_retries=0, gpus_per_node=per_slurm_node)
        config = dataclasses.replace(config, grids=[grid], cluster=cluster, out=str(out))
        return dataclasses.replace(self._composed, config=config, name="doctor")

    def _run(self, folder: SweepFolder) -> None:
        supervisor = Supervisor(folder, lambda _: None)
        patience_s = self._composed.config.grids[0].timeout_s
        deadline, told = time.monotonic() + patience_s, False

        def watch() -> None:
            nonlocal told
            queued = supervisor.on_slurm and (supervisor.waiting or supervisor.unsubmitted)
            state = queued[0].state if queued else None
            if queued and time.monotonic() > deadline:
                raise _WaitedTooLongError(
                    f"It was still {state or 'refused by a full queue'} after timeout_s={patience_s:g}, and was "
                    "withdrawn. Raise timeout_s, or set cluster.partition or cluster.qos."
                )
            if state and state.name == "PENDING" and not told:
                told = True
                self._say(f"Waiting for the queue, for timeout_s={patience_s:g} at most.")

        try:
            driving.follow(folder, supervisor, self._say, watch, reopen=False)
        except UsageError as error:
            raise UsageError(
                f"{error} Set cluster.partition, cluster.account, cluster.qos or cluster.gpu_request."
            ) from None
        except BaseException:
            driving.cancel(folder, supervisor)
            raise


def _tracking(folder: SweepFolder) -> Line:
    results, tracking = assemble(folder), folder.manifest.config.tracking
    write_tables(results, folder.path)
    if tracking.uri is None or tracking.uri == NO_TRACKING:
        return Line("MLflow", "not tried", "tracking.uri is none")
    experiment = f"{tracking.experiment}-doctor"
    try:
        log_sweep(results, folder.path, tracking.uri, experiment, lambda: None)
    except TrackingError as error:
        return Line("MLflow", "FAIL", f"{error} Set tracking.uri.")
    return Line(
        "MLflow", "pass", f"{without_passwords(tracking.uri, tracking.uri)} took these runs, under {experiment}"
    )
