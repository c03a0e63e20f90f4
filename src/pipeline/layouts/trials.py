"""A workload at one size as the search sees it: traced once, and planned in any layout by the engine."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax

from pipeline.engine.measurement import Measurement
from pipeline.failures import describe_error
from pipeline.layouts.anatomy import Anatomy, Traces, abstract_mesh
from pipeline.layouts.layout import Layout
from pipeline.numerics.problem import Problem
from pipeline.program.meshes import build_mesh
from pipeline.program.offline import is_absent, tracing_for
from pipeline.results.points import Point
from pipeline.results.records import Record

_UNSPLIT_STAGE = "compiling for one device"  # it would double the cost, and says nothing of a layout


@dataclass(frozen=True)
class Planned:
    record: Record
    program_text: str | None


class Trials:
    def __init__(self, problem: Problem, point: Point, devices_for: Callable[[int], Sequence[jax.Device]]) -> None:
        """`point` is that of the workload's `jit`. `devices_for` raises ValueError for more than there can be."""
        self.problem, self.point, self.devices_for = problem, point, devices_for
        self._x64 = bool(jax.config.values["jax_enable_x64"])
        self._strategy = problem.workload.strategies["jit"]
        with self.for_target():
            self.anatomy, self.blank = self._dissect()

    @contextlib.contextmanager
    def for_target(self) -> Iterator[None]:
        mesh = build_mesh({"x": 1}, self.devices_for(1))
        with tracing_for(mesh) if is_absent(mesh) else contextlib.nullcontext():
            yield

    def plan(self, layout: Layout, devices: int) -> Planned:
        """In any thread."""
        keys = layout.variant(self._traces)
        strategy = replace(self._strategy, **keys, name="found", own_mesh=True, explicit=())
        workload = self.problem.workload
        workload = replace(workload, strategies=workload.strategies | {"found": strategy}, rebuild=None)
        problem = self.problem.with_workload(workload)
        point = replace(self.point, strategy="found", devices=devices, asked_mesh={})
        with jax.enable_x64(self._x64):  # a caller's `with` holds only in its own thread
            return plan(problem, point, self.devices_for(devices))

    def _dissect(self) -> tuple[Anatomy, Layout]:
        """Under as little of the function's own mesh as it will take. Only a shard_map keeps that mesh."""
        inputs, workload, own = self.problem.inputs, self.problem.workload, self._strategy
        arguments = inputs.tree(inputs.leaves)
        self._traces = Traces(own.fn)
        for sizes in ({}, dict.fromkeys(own.mesh, 1)):
            with contextlib.suppress(Exception):  # if it is no matter of the mesh, it comes up again below
                anatomy = self._traces.at(arguments, abstract_mesh(sizes), own.donate)
                if anatomy.graph.manual_mesh is None:
                    return anatomy, Layout({"x": -1}, donate=own.donate, own_mesh=sizes)
                break
        devices = self.devices_for(self.point.devices)
        own = workload.strategy_on("jit", self.point.asked_mesh, devices)
        self._traces = Traces(own.fn)
        anatomy = self._traces.at(arguments, build_mesh(own.mesh, devices).abstract_mesh, own.donate)
        return anatomy, Layout(own.mesh, donate=own.donate, own_mesh=own.mesh)


def plan(problem: Problem, point: Point, devices: Sequence[jax.Device]) -> Planned:
    """What goes wrong is in the record."""
    record = point.record("pending", "cpu" if devices[0].platform == "cpu" else "gpu")
    record["environment"] = problem.site.environment
    measurement = Measurement(point, record, problem, devices)
    measurement.advises = False  # the layouts found are the remedy
    for stage, step in measurement.steps_to_plan():
        try:
            if stage != _UNSPLIT_STAGE:
                step()
        except Exception as error:
            failure = describe_error(error, stage, 0)
            record["status"], record["reason"] = failure.status, failure.reason
            if failure.status == "failed":
                record["failure"] = {"stage": stage, "rank": 0, "log": None, "traceback": failure.traceback}
            break
    return Planned(record, measurement.program_text)
