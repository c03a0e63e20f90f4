"""What a traced program is compared with."""

from dataclasses import replace

import jax

from pipeline.numerics.reference import Baseline, Basis
from pipeline.program import meshes
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices
from pipeline.program.unshard import unshard, unsharded_inputs
from pipeline.runtime.executable import Executable


def as_written(sharded: Executable, device: jax.Device, **remarks: str | None) -> Baseline:
    """The same trace on one device."""
    alone = _on_device(sharded.program, sharded, device)
    return Baseline(alone, Basis("as_written", **remarks), plays_devices=maps_over_devices(sharded.program.jaxpr))


def on_another_mesh(
    program: Program | None, sharded: Executable, device: jax.Device, **remarks: str | None
) -> Baseline:
    """`program` is the same code, traced for a mesh of one device."""
    assert program is not None
    same_inputs = replace(program, mesh=sharded.program.mesh, inputs=sharded.program.inputs)
    return Baseline(_on_device(same_inputs, sharded, device), Basis("another_mesh", **remarks))


def _on_device(program: Program, sharded: Executable, device: jax.Device) -> Executable:
    mesh = meshes.build_mesh(dict.fromkeys(program.mesh.axis_names, 1), [device])
    return Executable(lambda: unshard(program), unsharded_inputs(program), sharded.inputs, mesh)
