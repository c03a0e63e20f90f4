"""Compile a function for a mesh and read its collectives, with no sweep around it."""

from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pipeline.hlo.collectives import read_collectives
from support.h100 import compile_for

REPOSITORY = Path(__file__).resolve().parents[2]


def mesh_of(devices, **sizes):
    return Mesh(np.array(devices).reshape(tuple(sizes.values())), tuple(sizes))


def shardings(mesh, specs):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def compile_on(mesh, fn, inputs, in_specs, out_specs=None, donate=()):
    """For virtual CPU devices or for `h100_devices`."""
    jitted = jax.jit(
        fn, in_shardings=shardings(mesh, in_specs), out_shardings=shardings(mesh, out_specs), donate_argnums=donate
    )
    structs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), inputs)
    if mesh.devices.flat[0].platform != "cpu":
        return compile_for(mesh, jitted, *structs)
    with jax.set_mesh(mesh):
        return jitted.lower(*structs).compile()


def collectives_of(compiled, mesh):
    return read_collectives(compiled.as_text(), mesh.shape, _is_test_or_workload)


def _is_test_or_workload(filename):
    path = Path(filename).resolve()
    return path.parent == REPOSITORY / "jobs" or (path.is_relative_to(REPOSITORY) and path.name.startswith("test_"))
