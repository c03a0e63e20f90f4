"""The search for one cell of a workload: python -m pipeline.worker.search SWEEP ORDER, which is an open file."""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

import jax
from jax.sharding import AbstractMesh

from pipeline.frontends.workload.building import read_workload
from pipeline.frontends.workload.source import FrozenSource
from pipeline.frontends.workload.tasks import SizedWorkload
from pipeline.layouts.anatomy import traced
from pipeline.layouts.planner import Written
from pipeline.program.program import Program
from pipeline.results.folder import SweepFolder
from pipeline.results.searches import SearchOrder
from pipeline.runtime.context import Context
from pipeline.runtime.process_group import ProcessGroup
from pipeline.worker.cell_search import CellSearch
from pipeline.worker.planning import TargetDevices

_MOST_GROWTH, _MOST_VIRTUAL_DEVICES = 16, 2048  # CPU devices cannot be added once a larger count turns out to be needed


def main(folder: SweepFolder, order: SearchOrder) -> None:
    config, point, info = folder.manifest.config, order.point, order.workload
    devices = TargetDevices(folder.manifest.plan_settings)
    search = CellSearch(order, folder.writer, devices)

    @functools.cache
    def sized() -> SizedWorkload:
        may_grow = config.device_memory or config.target.limit_bytes
        most = min(point.devices * _MOST_GROWTH, _MOST_VIRTUAL_DEVICES) if may_grow else point.devices
        site = devices.start(most, "search")
        jax.config.update("jax_enable_x64", info.x64)
        source = FrozenSource(Path(info.path), folder.source / point.workload)
        workload = read_workload(source.load(), point.arguments, site.devices[0])
        assert point.size is not None
        return SizedWorkload(workload, info, point.size, Context(site, ProcessGroup(), source.is_user_file))

    def written() -> tuple[Context, Written]:
        workload, made, asked = sized().workload, sized().made, point.asked_mesh
        own = workload.strategies["jit"]

        def trace(mesh: AbstractMesh) -> Program:
            strategy = workload.strategy_on("jit", asked, search.devices(mesh.size)) if mesh.size > 1 else own
            return traced(strategy.fn, made.in_tree.unflatten(made.inputs.leaves), own.donate, mesh)

        return sized().context, Written(trace, own.mesh | asked, made.inputs, sized().describe(own))

    with contextlib.suppress(KeyboardInterrupt):
        search.run(written, lambda own: sized().task(own, search.devices(own.devices)))


if __name__ == "__main__":
    faulthandler.enable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 0
    try:
        with os.fdopen(int(sys.argv[2]), "rb") as file:
            main(SweepFolder(Path(sys.argv[1])), pickle.load(file))
    except Exception:
        traceback.print_exc()
        status = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # without waiting for compiles that are no longer wanted
