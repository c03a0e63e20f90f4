"""From a call of the library to a task for the engine."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from pipeline.engine.tasks import Description, Task
from pipeline.frontends import functions
from pipeline.frontends.baselines import as_written, on_another_mesh
from pipeline.frontends.library.placement import given_specs
from pipeline.frontends.library.subject import Subject, WithUpdates, concrete_meshes, pure, with_jit_options
from pipeline.frontends.workload import contract
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Baseline, Computation
from pipeline.program import meshes
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices, remesh
from pipeline.program.unshard import unshard
from pipeline.results.points import Point
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Executable
from pipeline.runtime.inputs import Inputs

_SAMPLES = 3  # enough for an order of magnitude; a sweep measures
_TIMEOUT_S = 600.0  # only the search for a wrong line is held to it
_ONLY_AS_WRITTEN = (
    "It holds a shard_map over a concrete mesh, so it has no one-device form to be compared with. Its copies agree, "
    "and the compiler kept to what is written. To check its collectives too, give reference=, a function of the "
    "whole arrays."
)


@dataclass(frozen=True)
class Options:
    in_specs: Any = None
    out_specs: Any = None
    donate: int | Collection[int] | None = None
    expected: str | Collection[str] | None = None
    reference: Callable[..., object] | None = None
    tolerance: Mapping[str, float] | None = None


def task_for(
    subject: Subject, inputs: Inputs, mesh: Mesh, own: Mesh | None, options: Options, context: Context
) -> Task:
    """`own` is the concrete mesh that the caller's code knows. A mistake in the call is raised here."""
    program = _program(subject, mesh, own, options)
    inputs = replace(inputs, size=_size(program))
    for leaf in program.inputs:
        meshes.require_even_split(leaf.path, leaf.type.shape, leaf.spec or PartitionSpec(), mesh, inputs.size)
    executable = Executable.of(program, inputs, mesh, functions.definition_of(subject.fn, subject.in_tree))
    alone = functools.cache(lambda: _on_one_device(subject, program, mesh))

    def baseline(device: jax.Device) -> Baseline:
        if (traced := alone() if maps_over_devices(program.jaxpr) else None) is None:
            return as_written(executable, device, doubt=_ONLY_AS_WRITTEN if maps_over_devices(program.jaxpr) else None)
        return on_another_mesh(traced, executable, device)

    def reference(fn: Callable[..., object], device: jax.Device) -> Executable:
        one = meshes.build_mesh(dict.fromkeys(mesh.shape, 1), [device])
        return functions.on_one_device(pure(fn), inputs, subject.in_tree, one)

    given = contract.function("reference", options.reference)
    tolerance = contract.tolerance_bounds(options.tolerance)
    computation = Computation(inputs, baseline, given and functools.partial(reference, given), tolerance, "tolerance=")
    candidate = Candidate(Problem(computation, context), executable, alone)
    description = Description(
        contract.finding_codes("EXPECTED", options.expected), functions.defined_at(subject.fn, context.is_user_file)
    )
    devices = list(mesh.devices.flat)
    point = point_for(subject, "explicit" if mesh.explicit_axes else "jit", len(devices), inputs.size, context)
    return Task(point, context, devices, lambda: description, lambda: candidate)


def point_for(subject: Subject, strategy: str, devices: int, size: int | None, context: Context) -> Point:
    return Point(
        workload=subject.name,
        strategy=strategy,
        devices=devices,
        processes=context.ranks.size,
        nodes=-(-devices // context.site.devices_per_host),
        size=size,
        samples=_SAMPLES,
        budget_s=0.0,
        timeout_s=_TIMEOUT_S,
    )


def _program(subject: Subject, mesh: Mesh, own: Mesh | None, options: Options) -> Program:
    """The call's keywords win over the arrays' own shardings, and those over the options of the function's `jit`."""
    stated, abstract = given_specs(subject, options.in_specs, mesh), mesh.abstract_mesh
    traced = _traced_on(subject, mesh, own, [spec or PartitionSpec() for spec in stated])
    program = with_jit_options(traced)
    inputs = [
        leaf if spec is None else replace(leaf, sharding=given.sharding)
        for leaf, given, spec in zip(program.inputs, traced.inputs, stated, strict=True)
    ]
    if options.donate is not None:
        donate = subject.positions(options.donate)
        inputs = [replace(x, donated=n in donate) for x, n in zip(inputs, program.argument_positions, strict=True)]
    outputs = list(program.outputs)
    if options.out_specs is not None:
        meshes.check_spec_names("out_specs", options.out_specs, mesh.axis_names)
        results = program.out_tree.unflatten(outputs)
        prefix = WithUpdates(options.out_specs, None) if isinstance(results, WithUpdates) else options.out_specs
        specs = meshes.given_by_leaf(prefix, results)
        outputs = [leaf.with_spec(abstract, spec) for leaf, spec in zip(outputs, specs, strict=True)]
    program = replace(program, inputs=tuple(inputs), outputs=tuple(outputs))
    stays = traced.mesh == abstract and all(named == mesh for named in concrete_meshes(traced))
    return program if stays else remesh(program, abstract)


def _traced_on(subject: Subject, mesh: Mesh, own: Mesh | None, specs: Sequence[PartitionSpec]) -> Program:
    """Under `mesh`, or else under the mesh that the function itself names."""
    try:
        return subject.trace(mesh, specs)
    except Exception as error:
        if own is None or own == mesh or set(own.shape) != set(mesh.shape):
            raise
        try:
            program = subject.trace(own, specs)
        except Exception:
            raise error from None
        if not concrete_meshes(program) and not maps_over_devices(program.jaxpr):
            raise
        return program


def _on_one_device(subject: Subject, sharded: Program, mesh: Mesh) -> Program | None:
    """None if the function does not exist there: what a `shard_map` does depends on its mesh."""
    if not maps_over_devices(sharded.jaxpr):
        return unshard(sharded)
    # A `shard_map` that takes its mesh from the context follows to one device, unless a `jit` around it objects.
    for fn in dict.fromkeys((subject.given, inspect.unwrap(subject.given, stop=lambda f: not hasattr(f, "lower")))):
        with contextlib.suppress(Exception):
            if not maps_over_devices((alone := subject.trace(_of_ones(mesh), fn=pure(fn))).jaxpr):
                return alone
    return None


def _of_ones(mesh: Mesh) -> Mesh:
    return meshes.build_mesh(dict.fromkeys(mesh.shape, 1), [mesh.devices.flat[0]], explicit=mesh.explicit_axes)


def _size(program: Program) -> int:
    """What the mesh's first axis shards, in the last input that it shards: the batch of a usual step."""
    for axis in program.mesh.axis_names:
        for leaf in reversed(program.inputs):
            for length, entry in zip(leaf.type.shape, leaf.spec or (), strict=False):
                if axis in meshes.axes_of(entry):
                    return int(length)
    return 1
