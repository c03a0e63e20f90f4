"""From a program to XLA's executable for a mesh of devices, present or absent."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from pipeline.failures import PointError
from pipeline.program.meshes import on_devices
from pipeline.program.offline import compiled_for_target, is_absent, tracing_for
from pipeline.program.program import Program
from pipeline.program.replay import evaluate
from pipeline.program.settings import settings_kept

# To tune a kernel, XLA allocates its operands in full while it compiles, which can exhaust a GPU.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}
_VENDOR_LIBRARY = re.compile(r"cu(solver|sparse|blas|dnn|fft)", re.I)


@contextlib.contextmanager
def in_mesh(mesh: Mesh) -> Iterator[None]:
    """Around every use of the user's code, whose changes to JAX's settings must reach no other."""
    with settings_kept(), tracing_for(mesh) if is_absent(mesh) else jax.set_mesh(mesh):
        yield


def compile_program(program: Program, mesh: Mesh, options: Mapping[str, object] | None = None) -> jax.stages.Compiled:
    """It takes the inputs as separate arguments, and returns the outputs as a list."""

    def workload(*inputs: jax.Array) -> list[jax.Array]:
        return evaluate(program.jaxpr, inputs)

    # A sharding on absent devices forgets its memory kind, so such a program gets its devices only as it compiles.
    is_late = is_absent(mesh) and any(leaf.on_host for leaf in (*program.inputs, *program.outputs))
    jitted = jax.jit(
        workload,
        out_shardings=[x.sharding if is_late else x.sharding and on_devices(x.sharding, mesh) for x in program.outputs],
        donate_argnums=[position for position, leaf in enumerate(program.inputs) if leaf.donated],
    )
    with in_mesh(mesh):
        traced = jitted.trace(*(leaf.struct(None if is_late else mesh) for leaf in program.inputs))
        return compile_traced(traced, mesh, {**program.compiler_options, **(options or {})})


def compile_traced(traced: jax.stages.Traced, mesh: Mesh, options: Mapping[str, Any]) -> jax.stages.Compiled:
    with _explained_if_absent(mesh):
        # On Explicit axes JAX would look the platform up among those that are present.
        lowered = traced.lower(lowering_platforms=("cuda",) if is_absent(mesh) else None)
    return compile_lowered(lowered, mesh, options)


def compile_lowered(lowered: jax.stages.Lowered, mesh: Mesh, options: Mapping[str, Any]) -> jax.stages.Compiled:
    with _explained_if_absent(mesh):
        if not is_absent(mesh):
            return lowered.compile(dict(options))
        return compiled_for_target(lowered, options, tuple(mesh.devices.flat))


@contextlib.contextmanager
def _explained_if_absent(mesh: Mesh) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, SystemError) as error:
        library = _VENDOR_LIBRARY.search("".join(traceback.format_exception(error)))
        if is_absent(mesh) and library:
            raise PointError(
                f"It needs NVIDIA's library {library[0].lower()}, and so cannot be compiled without a GPU; "
                "plan it with target=cpu, or run it."
            ) from None
        raise
