"""A workload at one size as the search sees it: traced once, and planned in any layout by the engine."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
from jax.sharding import AbstractMesh

from pipeline.engine import stages
from pipeline.engine.measurement import Measurement, run_stages
from pipeline.engine.tasks import Description, Task
from pipeline.layouts.anatomy import Anatomy
from pipeline.layouts.layout import Layout
from pipeline.numerics.baselines import as_written
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Computation
from pipeline.program.compilation import in_mesh
from pipeline.program.meshes import abstract_mesh, build_mesh
from pipeline.program.offline import is_absent, tracing_for
from pipeline.program.program import Program
from pipeline.results.points import Point
from pipeline.results.records import Record
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Executable
from pipeline.runtime.inputs import Inputs


@dataclass(frozen=True)
class Planned:
    record: Record
    program_text: str | None


@dataclass(frozen=True)
class Written:
    """The function to lay out, as its frontend has it."""

    trace: Callable[[AbstractMesh], Program]  # under its own mesh with those lengths, or under none
    mesh: Mapping[str, int]
    inputs: Inputs
    description: Description


class Planner:
    def __init__(
        self,
        point: Point,
        context: Context,
        written: Written,
        devices_for: Callable[[int], Sequence[jax.Device]],
    ) -> None:
        """`devices_for` raises ValueError for more than there can be."""
        self.point, self.context, self.devices_for, self._written = point, context, devices_for, written
        self._x64 = bool(jax.config.values["jax_enable_x64"])
        self._anatomy_under = functools.cache(lambda mesh: Anatomy(written.trace(mesh)))
        with self.for_target():
            self.anatomy, self.blank = self._dissect()

    @contextlib.contextmanager
    def for_target(self) -> Iterator[None]:
        mesh = build_mesh({"x": 1}, self.devices_for(1))
        with tracing_for(mesh) if is_absent(mesh) else contextlib.nullcontext():
            yield

    @property
    def own_axes(self) -> list[str]:
        return [] if list(self._written.mesh) == ["x"] else list(self._written.mesh)  # that is the default

    def anatomy_of(self, layout: Layout, mesh: AbstractMesh) -> Anatomy:
        """Only a function with a shard_map, or in its own layout, is traced again, and only for another mesh."""
        return self._anatomy_under(layout.traced_under(mesh))

    def plan(self, layout: Layout, count: int, program: Callable[[], Program] | None = None) -> Planned:
        """In any thread. What goes wrong is in the record. `program` is another form of the layout."""
        devices, written = self.devices_for(count), self._written

        def candidate() -> Candidate:
            mesh = build_mesh(layout.mesh, devices)
            with in_mesh(mesh):
                anatomy = self.anatomy_of(layout, mesh.abstract_mesh)
                laid_out = program() if program else layout.constrain(anatomy, mesh.abstract_mesh)
                executable = Executable.of(laid_out, written.inputs, mesh)
            return Candidate(
                Problem(Computation(written.inputs, functools.partial(as_written, executable)), self.context),
                executable,
            )

        point = replace(self.point, strategy="found", devices=count, asked_mesh={})
        task = Task(point, self.context, devices, lambda: written.description, candidate)
        with jax.enable_x64(self._x64):  # a caller's `with` holds only in its own thread
            return planned(task)

    def _dissect(self) -> tuple[Anatomy, Layout]:
        """Under as little of the function's own mesh as it will take. Only a shard_map keeps that mesh."""
        own = self._written.mesh
        for sizes in ({}, dict.fromkeys(own, 1)):
            with contextlib.suppress(Exception):  # if it is no matter of the mesh, it comes up again below
                anatomy = self._anatomy_under(abstract_mesh(sizes))
                if anatomy.graph.manual_mesh is None:
                    return anatomy, Layout({"x": -1}, donate=donated_arguments(anatomy.program), own_mesh=sizes)
                break
        anatomy = self._anatomy_under(build_mesh(own, self.devices_for(self.point.devices)).abstract_mesh)
        return anatomy, Layout(own, donate=donated_arguments(anatomy.program), own_mesh=own)


def donated_arguments(program: Program) -> tuple[int, ...]:
    pairs = zip(program.argument_positions, program.inputs, strict=True)
    return tuple(sorted({position for position, leaf in pairs if leaf.donated}))


def planned(task: Task) -> Planned:
    measurement = run_stages(Measurement(task), stages.to_rank(task))
    return Planned(measurement.record(), measurement.program_text)
