"""A workload at one size, with what its strategies share: the inputs and the reference."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from pipeline.failures import PointError
from pipeline.frontends.statics import has_hidden, taking_hidden
from pipeline.frontends.workload.contract import Strategy, Workload
from pipeline.numerics import reference_cache
from pipeline.numerics.reference import Reference
from pipeline.results.points import WorkloadInfo
from pipeline.runtime.environment import DeviceEnvironment
from pipeline.runtime.input_cache import InputCache
from pipeline.runtime.inputs import Inputs
from pipeline.runtime.process_group import ProcessGroup
from pipeline.wording import counted, format_bytes

# NumPy code often holds a wider or a second copy while it builds an array.
_HOST_COPIES = 2


class Problem:
    shelf: reference_cache.ReferenceCache | None = None  # on rank 0, if other jobs have this problem too

    def __init__(
        self,
        workload: Workload,
        info: WorkloadInfo,
        size: int,
        site: DeviceEnvironment,
        ranks: ProcessGroup,
        input_cache: InputCache,
    ) -> None:
        self.workload, self.size, self.site, self.ranks, self.input_cache = workload, size, site, ranks, input_cache
        self._info = info
        self._smaller: dict[int, Problem] = {}
        self._last_own: tuple[object, Inputs] | None = None

    @cached_property
    def inputs(self) -> Inputs:
        whole = self._info.host_bytes_at(self.size)
        if whole * _HOST_COPIES * self.site.processes_per_host > self.site.host_bytes:
            raise PointError(
                f"make_inputs would build about {format_bytes(whole)} whole, outside JAX, in each of "
                f"{counted(self.site.processes_per_host, 'process')}, and {format_bytes(self.site.host_bytes)} "
                "is free; make the inputs with jax.random, or return jax.ShapeDtypeStruct."
            )
        return Inputs(self.workload, self.size)

    def inputs_for(self, strategy: Strategy) -> Inputs:
        """The same values, in the structure that this strategy's function takes."""
        own = self._own_inputs(strategy)
        return self.inputs.in_structure_of(own) if own.leaves == self.inputs.leaves else own

    def fitted_to(self, strategy: Strategy) -> tuple["Problem", Strategy]:
        """Nearly always this problem and that strategy."""
        problem = self
        if strategy.make_inputs is not None and self._own_inputs(strategy).leaves != self.inputs.leaves:
            # The inputs' shapes depend on the mesh, and the reference must get the same.
            problem = self._with(replace(self.workload, make_inputs=strategy.make_inputs), self.size)
        if not has_hidden(problem.inputs.tree(problem.inputs.leaves)):
            return problem, strategy
        return problem._taking_hidden, replace(strategy, fn=taking_hidden(strategy.fn))

    @cached_property
    def _taking_hidden(self) -> "Problem":
        single, reference = self.workload.single, self.workload.reference
        strategies = self.workload.strategies | {"single": replace(single, fn=taking_hidden(single.fn))}
        workload = replace(self.workload, strategies=strategies, reference=reference and taking_hidden(reference))
        return self.with_workload(workload)

    def with_workload(self, workload: Workload) -> "Problem":
        """For one with the same inputs."""
        problem = self._with(workload, self.size)
        problem.inputs = self.inputs
        return problem

    def _own_inputs(self, strategy: Strategy) -> Inputs:
        make_inputs = strategy.make_inputs
        if make_inputs is None or make_inputs is self.workload.make_inputs:
            return self.inputs
        if self._last_own is None or self._last_own[0] is not make_inputs:
            self._last_own = make_inputs, Inputs(replace(self.workload, make_inputs=make_inputs), self.size, alone=True)
        return self._last_own[1]

    def _with(self, workload: Workload, size: int) -> "Problem":
        return Problem(workload, self._info, size, self.site, self.ranks, self.input_cache)

    def require_equal_inputs(self) -> None:
        if self.ranks.size > 1 and len(set(self.ranks.all_gather(self.inputs.fingerprint))) > 1:
            raise PointError("make_inputs gives the processes different data; seed its random numbers.")

    @cached_property
    def reference(self) -> Reference:
        """For rank 0 alone."""
        input_cache = (
            self.input_cache if len(self.site.devices) == 1 else self._reference_input_cache
        )  # one device has one layout
        return Reference(self.workload, self.inputs, self.site.devices[0], input_cache)

    @cached_property
    def kept_answer(self) -> reference_cache.CachedOutputs | None:
        return reference_cache.recall(self.reference, self.shelf) if self.shelf else None

    @cached_property
    def has_kept_answer(self) -> bool:
        """The same on every rank."""
        return self.ranks.broadcast(self.kept_answer is not None)

    def keep_answer(self) -> None:
        if self.shelf and self.shelf.content is None:
            reference_cache.keep(self.reference, self.shelf)
        self.shelf = None

    @cached_property
    def _reference_input_cache(self) -> InputCache:
        return InputCache(self.site.room_bytes(busy_devices=1))

    def release_reference_inputs(self) -> None:
        self._reference_input_cache.keep_only()

    def reference_load(self) -> float:
        """The reference's need as a part of what there is, on its device or on the host: it fits up to 1."""

        def load() -> float:
            shared = self.site.environment["virtual_devices"]
            on_host = self.reference.host_bytes + (self.reference.device_bytes if shared else 0)
            return max(
                self.reference.device_bytes / self.site.room_bytes(busy_devices=1), on_host / self.site.host_bytes
            )

        return self.ranks.broadcast(load() if self.ranks.leads else math.nan)

    def reference_bytes(self, growth: float = 1) -> int:
        """What to keep free on each device while the reference runs."""
        return int(growth * self.reference_load() * self.input_cache.room_bytes)

    def smaller(self, growth: float = 1) -> Iterator["Problem"]:
        """Problems whose reference fits `growth` times, largest first. A strategy may still refuse their sizes."""
        unit = len(self.site.devices)
        size = min(self.size - 1, int(self.size / (growth * self.reference_load()) * 1.05))
        while size >= unit:
            # Round, so that the size divides as often as the original is likely to.
            size -= size % (unit << max(0, (size // unit).bit_length() - 5))
            if size not in self._smaller:
                self._smaller[size] = self._with(self.workload, size)
            load = self._smaller[size].load_if_valid()
            if load is not None and growth * load <= 1:
                yield self._smaller[size]
            size = min(size - 1, int(size / (growth * load if load else 1) * 1.05))

    def load_if_valid(self) -> float | None:
        try:
            valid = self.inputs is not None
        except Exception:  # a size of our choosing, which the workload need not accept
            valid = False
        return self.reference_load() if all(self.ranks.all_gather(valid)) else None
