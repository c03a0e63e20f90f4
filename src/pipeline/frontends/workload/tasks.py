"""A workload's points, as the engine takes them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from pipeline.engine.tasks import Description, Task
from pipeline.failures import PointError
from pipeline.frontends import functions
from pipeline.frontends.statics import has_hidden, taking_hidden
from pipeline.frontends.workload.contract import Strategy, Workload
from pipeline.frontends.workload.making import Made, make
from pipeline.frontends.workload.pmapped import Pmapped
from pipeline.frontends.workload.strategies import FromHost, Jitted
from pipeline.numerics.problem import Candidate, Problem
from pipeline.numerics.reference import Baseline, Basis, Computation
from pipeline.numerics.reference_cache import ReferenceCache
from pipeline.program import meshes
from pipeline.program.program import Program
from pipeline.results.points import Point, WorkloadInfo
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Executable
from pipeline.wording import counted, format_bytes

# NumPy code often holds a wider or a second copy while it builds an array.
_HOST_COPIES = 2


class SizedWorkload:
    """A workload at one size. Its strategies share the inputs and the reference."""

    def __init__(
        self, workload: Workload, info: WorkloadInfo, size: int, context: Context, cache: ReferenceCache | None = None
    ) -> None:
        self.workload, self.size, self.context = workload, size, context
        self._info, self._cache = info, cache
        self._other_sizes: dict[int, SizedWorkload] = {}

    def task(self, point: Point, devices: Sequence[jax.Device]) -> Task:
        strategy = functools.cache(lambda: self.workload.strategy_on(point.strategy, point.asked_mesh, devices))

        return Task(
            point, self.context, devices, lambda: self.describe(strategy()), lambda: self.candidate(strategy(), devices)
        )

    def describe(self, strategy: Strategy) -> Description:
        source = functions.defined_at(strategy.fn, self.context.is_user_file)
        return Description(strategy.expected, source, strategy.throughput(self.size))

    @functools.cached_property
    def made(self) -> Made:
        whole, site = self._info.host_bytes_at(self.size), self.context.site
        if whole * _HOST_COPIES * site.processes_per_host > site.host_bytes:
            raise PointError(
                f"make_inputs would build about {format_bytes(whole)} whole, outside JAX, in each of "
                f"{counted(site.processes_per_host, 'process')}, and {format_bytes(site.host_bytes)} "
                "is free; make the inputs with jax.random, or return jax.ShapeDtypeStruct."
            )
        return make(self.workload, self.size)

    @functools.cached_property
    def problem(self) -> Problem:
        workload, made, ranks = self.workload, self.made, self.context.ranks
        if ranks.size > 1 and len(set(ranks.all_gather(made.inputs.fingerprint))) > 1:
            raise PointError("make_inputs gives the processes different data; seed its random numbers.")

        def alone(fn: Callable[..., object], donate: tuple[int, ...], device: jax.Device) -> Executable:
            mesh = meshes.build_mesh(workload.single.mesh, [device])
            return functions.on_one_device(self._taking_inputs(fn), made.inputs, made.in_tree, mesh, donate)

        computation = Computation(
            inputs=made.inputs,
            baseline=lambda device: Baseline(
                alone(workload.single.fn, workload.single.donate, device), Basis("another_mesh")
            ),
            reference=workload.reference and functools.partial(alone, workload.reference, ()),
            tolerance=workload.tolerance,
            tolerance_name="TOLERANCE",
            vary_inputs=workload.vary_inputs and self.context.vary_inputs,
        )
        return Problem(computation, self.context, self._cache)

    def candidate(self, strategy: Strategy, devices: Sequence[jax.Device]) -> Candidate:
        sized, made = self, self.made
        if strategy.make_inputs is not None and strategy.make_inputs is not self.workload.make_inputs:
            own_workload = replace(self.workload, make_inputs=strategy.make_inputs)
            own = make(own_workload, self.size, alone=True)
            if own.inputs.leaves == made.inputs.leaves:
                made = replace(made, in_tree=own.in_tree)  # the same values, whose static parts may hold another mesh
            else:  # the inputs' shapes depend on the mesh, and the reference must get the same
                sized = SizedWorkload(own_workload, self._info, self.size, self.context)
                made = sized.made
        problem = sized.problem
        return Candidate(
            problem,
            executable_for(replace(strategy, fn=sized._taking_inputs(strategy.fn)), made, devices),
            on_one_device=lambda: sized._on_one_device(strategy, made),
            resized=lambda size: self._resized(size).candidate(strategy, devices),
            is_baseline=self._is_baseline(strategy),
        )

    def _is_baseline(self, strategy: Strategy) -> bool:
        own = self.workload.strategies.get(strategy.name, strategy)  # `build` makes new functions for each mesh
        return own.fn is self.workload.single.fn and own.place is None

    def _on_one_device(self, strategy: Strategy, made: Made) -> Program:
        if strategy.knows_mesh:  # `build` made it for its mesh, and has made another for one device
            strategy, made = self.workload.strategies.get(strategy.name, strategy), self.made
        strategy = replace(strategy, fn=self._taking_inputs(strategy.fn), mesh=dict.fromkeys(strategy.mesh, 1))
        return Jitted(strategy, made, self.context.site.devices[:1]).program

    def _resized(self, size: int) -> "SizedWorkload":
        if size not in self._other_sizes:
            self._other_sizes[size] = SizedWorkload(self.workload, self._info, size, self.context)
        return self._other_sizes[size]

    def _taking_inputs(self, fn: Callable[..., object]) -> Callable[..., object]:
        return taking_hidden(fn) if has_hidden(self.made.shapes) else fn


def executable_for(strategy: Strategy, made: Made, devices: Sequence[jax.Device]) -> Executable:
    if strategy.name in ("pmap", "pmap_unplaced"):
        return Pmapped(strategy, made, devices)
    return (Jitted if strategy.jit and strategy.place is None else FromHost)(strategy, made, devices)
