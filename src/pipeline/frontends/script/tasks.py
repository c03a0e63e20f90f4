"""A script's step, as the engine takes it."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax

from pipeline.engine.tasks import Description, Task
from pipeline.frontends.script.choosing import Seen, Taken, source_of
from pipeline.frontends.script.programs import mesh_on, program_of
from pipeline.frontends.script.second_run import NoSecondRunError, OnOneDevice, SecondRun
from pipeline.frontends.script.snapshots import as_inputs
from pipeline.numerics import copies
from pipeline.numerics.baselines import as_written, on_another_mesh
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Baseline, Computation
from pipeline.program.callbacks import depends_on_io
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices
from pipeline.program.unshard import unshard
from pipeline.results.points import Point, Script
from pipeline.results.records import OtherProgram, StepInfo, Throughput
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Definition, Executable
from pipeline.runtime.process_group import ProcessGroup

_ONLY_AS_WRITTEN = (
    "Its copies agree, and the compiler kept to what is written. But the collectives in its shard_map can be checked "
    "only against the script run for one device, and "
)
_NEEDS_IO = (
    "Its result depends on an io_callback, which is not called again for fear of its side effects. "
    "With zeros in place of what that returns, it agrees with one device."
)
_EAGER = "The script calls this shard_map outside `jit`, which is far slower than the compiled program that was timed."


def described(script: Script, taken: Taken, others: Sequence[Seen], note: str | None) -> Description:
    function = taken.call.function
    listed = [OtherProgram(name=s.function.name, source=source_of(s.function), calls=s.calls) for s in others]
    step = StepInfo(name=function.name, source=source_of(function), call=taken.number, others=listed, note=note)
    work = next((Throughput(unit=unit, per_call=amount, per_s=None) for unit, amount in script.work.items()), None)
    return Description((), step["source"], work, step)


def task_for(point: Point, context: Context, taken: Taken, description: Description, second_run: SecondRun) -> Task:
    return Task(
        point,
        context,
        context.site.devices,
        lambda: description,
        lambda: _candidate(context, taken, second_run, point.size),
    )


def _candidate(context: Context, taken: Taken, second_run: SecondRun, size: int | None) -> Candidate:
    site = context.site
    mesh = mesh_on(taken.mesh, site.devices)
    program = program_of(taken.call, taken.shardings, mesh)
    fits_one = sum(leaf.bytes for leaf in program.inputs) <= site.room_bytes(busy_devices=1)
    inputs = replace(as_inputs(program.inputs, taken.snapshots, context.ranks, gather=fits_one), size=size)
    taken.snapshots.clear()
    executable = Executable.of(program, inputs, mesh, Definition(taken.call.function.name))
    repeated = (n for n in taken.repeated if mesh.size > 1 and not program.inputs[n].donated)
    executable.unplaced = {n: taken.call.arguments[n] for n in repeated}
    # A pmap means vmap over its axis, and without a shard_map the mesh has no part in what is computed.
    needs_second_run = maps_over_devices(program.jaxpr) and not taken.call.is_pmap

    @functools.cache
    def second() -> OnOneDevice | str:
        try:
            return second_run.trace(program, context) if fits_one else "its inputs do not fit there"
        except NoSecondRunError as error:
            return f"that run gave no reference: {error}"

    def baseline(device: jax.Device) -> Baseline:
        note = _EAGER if taken.call.is_eager else None
        if depends_on_io(program):
            return as_written(executable, device, doubt=_NEEDS_IO, note=note)
        if not needs_second_run:
            return as_written(executable, device, note=note)
        if isinstance(found := second(), str):
            return as_written(executable, device, doubt=f"{_ONLY_AS_WRITTEN}{found}.", note=note)
        return replace(on_another_mesh(found.program, executable, device, note=note), suspicion=found.suspicion)

    def on_one_device() -> Program | None:
        if not needs_second_run:
            return unshard(program)
        return None if isinstance(found := second(), str) else found.program

    equal = _equal_parameters(program, taken, context.ranks) if taken.call.is_pmap else {}
    computation = Computation(inputs, baseline, equal_parameters=equal, vary_inputs=context.vary_inputs)
    return Candidate(Problem(computation, context), executable, on_one_device)


def _equal_parameters(program: Program, taken: Taken, ranks: ProcessGroup) -> dict[int, str]:
    """By their successors among the outputs: those that were the same on every device, at any call."""
    by_call = zip(*ranks.all_gather(taken.uniform), strict=True)
    equal = {n for first, *rest in by_call for n, digest in first.items() if all(x.get(n) == digest for x in rest)}
    return copies.equal_parameters(program, equal)
