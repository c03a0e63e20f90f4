"""A script's step on a target's devices, as a plan and a search take it."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from pipeline.engine.tasks import Description, Task
from pipeline.frontends.script.choosing import Taken
from pipeline.frontends.script.programs import mesh_on, program_of
from pipeline.numerics.baselines import as_written
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Computation
from pipeline.private_jax.stand_ins import is_stand_in
from pipeline.program.bodies import constants_in
from pipeline.program.compilation import in_mesh
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices
from pipeline.program.retarget import retarget
from pipeline.program.unshard import unshard
from pipeline.results.points import Point
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Definition, Executable
from pipeline.runtime.inputs import Inputs


class PlannedStep:
    def __init__(
        self, point: Point, context: Context, devices: Sequence[jax.Device], taken: Taken, description: Description
    ) -> None:
        self._point, self._devices, self._taken = point, devices, taken
        self.context, self.description = context, description

    @property
    def task(self) -> Task:
        return Task(self._point, self.context, self._devices, lambda: self.description, self._candidate)

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The script's own, whose order of devices decides which of its axes cross nodes."""
        own = self._own_mesh
        devices = np.array([self._devices[device.id] for device in own.devices.flat])
        return Mesh(devices.reshape(own.devices.shape), own.axis_names, own.axis_types)

    @functools.cached_property
    def program(self) -> Program:
        traced = program_of(self._taken.call, self._taken.shardings, self._own_mesh)
        closed_over = {id(array): array for array in constants_in(traced.jaxpr) if is_stand_in(array)}
        with in_mesh(self.mesh):
            return retarget(traced, self.mesh, list(closed_over.values()))

    @functools.cached_property
    def inputs(self) -> Inputs:
        leaves = self.program.inputs
        filled = frozenset(range(len(leaves)))
        return Inputs([leaf.path for leaf in leaves], [leaf.type for leaf in leaves], self._point.size, filled=filled)

    def traced_under(self, mesh: AbstractMesh) -> Program:
        """For a search. What a `shard_map` does depends on its mesh, and the script has traced it for one only."""
        if mesh.shape == self.program.mesh.shape:
            return self.program
        if maps_over_devices(self.program.jaxpr):
            raise ValueError(f"its shard_map is written for the mesh {dict(self.program.mesh.shape)}")
        return unshard(self.program)

    @property
    def _own_mesh(self) -> Mesh:
        return mesh_on(self._taken.mesh, jax.devices()[: len(self._devices)])

    def _candidate(self) -> Candidate:
        program = self.program
        executable = Executable.of(program, self.inputs, self.mesh, Definition(self._taken.call.function.name))
        problem = Problem(Computation(self.inputs, functools.partial(as_written, executable)), self.context)
        return Candidate(problem, executable, lambda: None if maps_over_devices(program.jaxpr) else unshard(program))
