"""A computation with what its ways of being sharded share: the inputs and the reference."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax

from pipeline import host_memory
from pipeline.numerics import reference_cache
from pipeline.numerics.reference import Baseline, Computation, Reference
from pipeline.numerics.reference_cache import Answers, CachedOutputs, ReferenceCache
from pipeline.numerics.varying import Variation, variations
from pipeline.program.program import Program
from pipeline.program.uses import Uses
from pipeline.runtime.context import Context
from pipeline.runtime.executable import Executable
from pipeline.runtime.input_cache import ChangedInputs, InputCache

_LARGE_BYTES = 64 << 20
_ARGUMENT = re.compile(r"^(inputs\[\d+\]|\w+).*", re.S)  # of a leaf's path


class Problem:
    def __init__(self, computation: Computation, context: Context, cache: ReferenceCache | None = None) -> None:
        """`cache` is rank 0's, if other jobs have this problem too."""
        self.computation, self.context, self._cache = computation, context, cache
        self.inputs, self.site, self.ranks = computation.inputs, context.site, context.ranks
        self.input_cache = context.input_cache
        self._reference_inputs = InputCache(self.site.room_bytes(busy_devices=1))
        self.variation: Variation | None = None
        self._given = self

    def on(self, variation: Variation) -> "Problem":
        """With varied inputs, and the same compiled reference."""
        varied = Problem(self.computation, self.context)
        varied.variation, varied._given = variation, self._given
        varied.input_cache = ChangedInputs(self._given.input_cache, variation.on_devices)
        varied._reference_inputs = ChangedInputs(self._given._reference_inputs, variation.on_devices)
        return varied

    def with_baseline(self, baseline: Callable[[jax.Device], Baseline], *, regroups: bool) -> "Problem":
        """With the same inputs, and that as its only reference."""
        other = Problem(replace(self.computation, baseline=baseline, reference=None, regroups=regroups), self.context)
        return other.on(self.variation) if self.variation else other

    @cached_property
    def reference(self) -> Reference:
        """For rank 0 alone."""
        alone = len(self.site.devices) == 1  # one device has one sharding
        inputs = self.input_cache if alone else self._reference_inputs
        if self.variation:
            return self._given.reference.on(inputs)
        return Reference(self.computation, self.site.devices[0], inputs)

    @property
    def variations(self) -> list[Variation]:
        """For rank 0 alone: those with finite values, on which a fix can be tried."""
        if not self.computation.vary_inputs:
            return []
        found = self.variations_for(self._given.reference.uses, keep_order=self.computation.reference is not None)
        return [each for each in found if not each.overflows]

    def variations_for(self, uses: Sequence[Uses], *, keep_order: bool) -> list[Variation]:
        answers = self._given._answers
        answers.traits = answers.traits or self._given.reference.traits(len(self.site.devices))
        arguments = [_ARGUMENT.sub(r"\1", path) for path in self.inputs.paths]
        return variations(answers.traits, arguments, uses, keep_order=keep_order)

    @cached_property
    def _answers(self) -> Answers:
        return (reference_cache.recall(self.reference, self._cache) if self._cache else None) or Answers()

    @property
    def cached_outputs(self) -> CachedOutputs | None:
        """For rank 0 alone."""
        return self._given._answers.by_inputs.get(self.variation.key if self.variation else "")

    def has_cached_outputs(self) -> bool:
        """The same on every rank."""
        return self.ranks.broadcast(self.cached_outputs is not None)

    def remember_outputs(self) -> None:
        """Of a reference that has been run, for other strategies and jobs."""
        if self.ranks.leads and self.cached_outputs is None and (self.variation or self._cache):
            self._given._answers.add(self.variation.key if self.variation else "", self.reference)

    def cache_outputs(self) -> None:
        if self._cache and self._answers.has_news:
            reference_cache.keep(self._answers, self.reference, self._cache)

    def release_reference_inputs(self) -> None:
        self._reference_inputs.keep_only()

    def release_large_outputs(self) -> None:
        """The next strategy computes them again, which costs less than their room does."""
        if self.is_large and self.ranks.leads:
            self.reference.forget_outputs()
        self.release_freed()

    def release_freed(self) -> None:
        if self.is_large:
            host_memory.release_freed()

    @property
    def is_large(self) -> bool:
        return self.inputs.total_bytes > _LARGE_BYTES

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
    is_baseline: bool = True  # its code is that which runs on one device, and not another way to compute the same

    @property
    def is_compared_with_itself(self) -> bool:
        return self.is_baseline and self.problem.computation.reference is None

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
