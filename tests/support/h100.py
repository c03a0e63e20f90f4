"""Real H100 programs, compiled with no GPU."""

from pipeline.program.offline import compiled_for_target, target_devices, tracing_for
from pipeline.targets import builtin_target
from support.needs import require_gpu_compiler


def h100_devices(count):
    require_gpu_compiler()
    return target_devices(builtin_target("h100"), count)


def compile_for(mesh, jitted, *shape_structs):
    """The structs, or the jit's in_shardings, say how the inputs lie on the mesh."""
    with tracing_for(mesh):
        lowered = jitted.lower(*shape_structs)
    return compiled_for_target(lowered)
