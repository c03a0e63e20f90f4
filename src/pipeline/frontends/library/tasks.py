"""From a call of the library to a task for the engine."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from pipeline import private_jax
from pipeline.engine.tasks import Description, Task
from pipeline.failures import first_line
from pipeline.frontends import functions
from pipeline.frontends.library.placement import given_specs
from pipeline.frontends.library.subject import Subject, WithUpdates, concrete_meshes, pmap_specs, pure, with_jit_options
from pipeline.frontends.workload import contract
from pipeline.numerics import copies
from pipeline.numerics.baselines import as_written, on_another_mesh
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Baseline, Computation
from pipeline.program import meshes
from pipeline.program.bodies import equations
from pipeline.program.dtypes import float_bits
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
    "Its copies agree, and the compiler kept to what is written. But the collectives in its shard_map can be checked "
    "only against the function on one device, where it {}. To check them, give reference=, a function of the whole "
    "arrays."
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

    def alone() -> Program | None:
        return None if isinstance(found := _on_one_device(subject, program, mesh), str) else found

    def baseline(device: jax.Device) -> Baseline:
        if not _depends_on_mesh(program):
            return as_written(executable, device)
        if isinstance(found := _on_one_device(subject, program, mesh), str):
            return as_written(executable, device, doubt=_ONLY_AS_WRITTEN.format(found))
        return on_another_mesh(found, executable, device)

    def reference(fn: Callable[..., object], device: jax.Device) -> Executable:
        one = meshes.build_mesh(dict.fromkeys(mesh.shape, 1), [device])
        return functions.on_one_device(pure(fn), inputs, subject.in_tree, one)

    given = contract.function("reference", options.reference)
    tolerance = contract.tolerance_bounds(options.tolerance)
    computation = Computation(
        inputs=inputs,
        baseline=baseline,
        reference=given and functools.partial(reference, given),
        tolerance=tolerance,
        tolerance_name="tolerance=",
        equal_parameters=copies.equal_parameters(program, _equal_on_all_devices(program, inputs)),
        vary_inputs=context.vary_inputs,
    )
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
    taken = pmap_specs(program)
    program = replace(
        program, inputs=tuple(x.with_spec(abstract, taken.get(n, x.spec)) for n, x in enumerate(program.inputs))
    )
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


def _depends_on_mesh(program: Program) -> bool:
    """A `pmap` means `vmap` over its axis, on any devices."""
    maps = (eqn for eqn in equations(program.jaxpr) if eqn.primitive.name == "shard_map")
    return maps_over_devices(program.jaxpr) and not all(private_jax.is_pmap(eqn.params["jaxpr"]) for eqn in maps)


def _equal_on_all_devices(program: Program, inputs: Inputs) -> list[int]:
    stacked = (
        n for n, spec in pmap_specs(program).items() if n in inputs.host and tuple(spec)[:1] not in ((), (None,))
    )
    arrays = ((n, np.asarray(inputs.host[n])) for n in stacked if float_bits(inputs.leaves[n].dtype))
    return [n for n, array in arrays if (array == array[:1]).all()]


def _on_one_device(subject: Subject, sharded: Program, mesh: Mesh) -> Program | str:
    """Or what it does there instead: what a `shard_map` computes depends on its mesh."""
    if not _depends_on_mesh(sharded):
        return unshard(sharded)
    obstacle = "still has a shard_map over several devices"
    # A `jit` around it may object to one device.
    for fn in dict.fromkeys((subject.given, inspect.unwrap(subject.given, stop=lambda f: not hasattr(f, "lower")))):
        try:
            with private_jax.concrete_meshes_ignored():
                alone = subject.trace(
                    _of_ones(mesh), [leaf.spec or PartitionSpec() for leaf in sharded.inputs], pure(fn)
                )
        except Exception as error:
            obstacle = f"raises ({first_line(error).rstrip('.')})"
            continue
        if concrete_meshes(sharded) and [x.type for x in alone.outputs] != [x.type for x in sharded.outputs]:
            obstacle = "returns other shapes"
        elif not maps_over_devices(alone.jaxpr):
            return alone
    return obstacle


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
