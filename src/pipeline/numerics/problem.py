"""A computation with what its ways of being sharded share: the inputs and the reference."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from pipeline.numerics import reference_cache
from pipeline.numerics.reference import Computation, Reference
from pipeline.numerics.reference_cache import CachedOutputs, ReferenceCache
from pipeline.program.program import Program
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Executable
from pipeline.runtime.input_cache import InputCache


class Problem:
    def __init__(self, computation: Computation, context: Context, cache: ReferenceCache | None = None) -> None:
        """`cache` is rank 0's, if other jobs have this problem too."""
        self.computation, self.context, self._cache = computation, context, cache
        self.inputs, self.site, self.ranks = computation.inputs, context.site, context.ranks
        self.input_cache = context.input_cache
        self._reference_inputs = InputCache(self.site.room_bytes(busy_devices=1))

    @cached_property
    def reference(self) -> Reference:
        """For rank 0 alone."""
        alone = len(self.site.devices) == 1  # one device has one sharding
        return Reference(self.computation, self.site.devices[0], self.input_cache if alone else self._reference_inputs)

    @cached_property
    def cached_outputs(self) -> CachedOutputs | None:
        return reference_cache.recall(self.reference, self._cache) if self._cache else None

    @cached_property
    def has_cached_outputs(self) -> bool:
        """The same on every rank."""
        return self.ranks.broadcast(self.cached_outputs is not None)

    def cache_outputs(self) -> None:
        if self._cache and self._cache.content is None:
            reference_cache.keep(self.reference, self._cache)
        self._cache = None

    def release_reference_inputs(self) -> None:
        self._reference_inputs.keep_only()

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


@dataclass(frozen=True)
class Candidate:
    """One way to shard a problem."""

    problem: Problem
    executable: Executable
    on_one_device: Callable[[], Program | None] | None = None  # the same code on a mesh of one device; it may raise
    resized: Callable[[int], "Candidate"] | None = None  # it may raise too

    def smaller(self, growth: float = 1) -> Iterator["Candidate"]:
        """At sizes at which the reference fits `growth` times, largest first."""
        unit, size = len(self.problem.site.devices), self.problem.inputs.size
        if self.resized is None or size is None:
            return
        size = min(size - 1, int(size / (growth * self.problem.reference_load()) * 1.05))
        while size >= unit:
            # Round, so that the size divides as often as the original is likely to.
            size -= size % (unit << max(0, (size // unit).bit_length() - 5))
            try:
                candidate = self.resized(size)
            except Exception:  # a size of our choosing, which the workload need not accept
                candidate = None
            valid = all(self.problem.ranks.all_gather(candidate is not None))
            load = candidate.problem.reference_load() if candidate and valid else None
            if candidate and load is not None and growth * load <= 1:
                yield candidate
            size = min(size - 1, int(size / (growth * load if load else 1) * 1.05))
