"""A workload at one size as the search sees it: traced once, and planned in any layout by the engine."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
from jax.tree_util import PyTreeDef

from pipeline.engine import stages
from pipeline.engine.measurement import Measurement, run_stages
from pipeline.engine.tasks import Description, Task
from pipeline.frontends import functions
from pipeline.frontends.baselines import as_written
from pipeline.frontends.statics import taking_hidden
from pipeline.layouts.anatomy import Anatomy, Traces
from pipeline.layouts.layout import Layout
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Computation
from pipeline.program.compilation import in_mesh
from pipeline.program.meshes import abstract_mesh, build_mesh
from pipeline.program.offline import is_absent, tracing_for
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

    fn: Callable[..., object]  # for a mesh of one device
    fn_on: Callable[[Sequence[jax.Device]], Callable[..., object]]  # for its own mesh on those
    mesh: Mapping[str, int]
    donate: tuple[int, ...]
    inputs: Inputs
    in_tree: PyTreeDef
    description: Description

    @property
    def shapes(self) -> tuple[object, ...]:
        return tuple(self.in_tree.unflatten(self.inputs.leaves))


class Trials:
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
        with self.for_target():
            self.anatomy, self.blank = self._dissect()

    @contextlib.contextmanager
    def for_target(self) -> Iterator[None]:
        mesh = build_mesh({"x": 1}, self.devices_for(1))
        with tracing_for(mesh) if is_absent(mesh) else contextlib.nullcontext():
            yield

    def plan(self, layout: Layout, count: int) -> Planned:
        """In any thread. What goes wrong is in the record."""
        devices, written = self.devices_for(count), self._written

        def candidate() -> Candidate:
            mesh, fn = build_mesh(layout.mesh, devices), taking_hidden(layout.variant(self._traces)["fn"])
            with in_mesh(mesh):
                specs = jax.tree.leaves(layout.in_specs(self._traces, written.shapes, mesh.abstract_mesh))
            leaves = functions.input_leaves(written.inputs, written.in_tree, mesh, specs, layout.donate)
            executable = Executable.of(functions.trace(fn, written.in_tree, leaves, mesh), written.inputs, mesh)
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
        written = self._written
        self._traces = Traces(written.fn)
        for sizes in ({}, dict.fromkeys(written.mesh, 1)):
            with contextlib.suppress(Exception):  # if it is no matter of the mesh, it comes up again below
                anatomy = self._traces.at(written.shapes, abstract_mesh(sizes), written.donate)
                if anatomy.graph.manual_mesh is None:
                    return anatomy, Layout({"x": -1}, donate=written.donate, own_mesh=sizes)
                break
        devices = self.devices_for(self.point.devices)
        self._traces = Traces(written.fn_on(devices))
        anatomy = self._traces.at(written.shapes, build_mesh(written.mesh, devices).abstract_mesh, written.donate)
        return anatomy, Layout(written.mesh, donate=written.donate, own_mesh=written.mesh)


def planned(task: Task) -> Planned:
    measurement = run_stages(Measurement(task), stages.to_rank(task))
    return Planned(measurement.record(), measurement.program_text)
