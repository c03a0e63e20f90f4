"""What a traced program is compared with, where there is no function to trace for one device."""

import jax

from pipeline.numerics.reference import Baseline
from pipeline.program import meshes
from pipeline.program.remesh import maps_over_devices
from pipeline.program.unshard import unshard, unsharded_inputs
from pipeline.runtime.executable import Executable


def as_written(sharded: Executable, device: jax.Device, doubt: str | None = None) -> Baseline:
    """The same trace on one device."""
    program = sharded.program
    mesh = meshes.build_mesh(dict.fromkeys(program.mesh.axis_names, 1), [device])
    alone = Executable(lambda: unshard(program), unsharded_inputs(program), sharded.inputs, mesh)
    return Baseline(alone, "as_written", doubt, plays_devices=maps_over_devices(program.jaxpr))
