"""Real H100 programs, compiled with no GPU."""

import jax
import yaml

from pipeline.hlo.targets import COMPILER_OPTIONS, target_devices
from pipeline.resources import CONF
from pipeline.sweep.target import parse_target
from support.needs import require_gpu_compiler


def builtin_target(name):
    return parse_target(yaml.safe_load((CONF / "target" / f"{name}.yaml").read_text()))


def h100_devices(count):
    require_gpu_compiler()
    return target_devices(builtin_target("h100"), count)


def compile_for(mesh, jitted, *shape_structs):
    """The structs, or the jit's in_shardings, say how the inputs lie on the mesh."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jitted.lower(*shape_structs).compile(COMPILER_OPTIONS)
