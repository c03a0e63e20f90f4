"""The right answer, computed on one device by rank 0: as it is written, and with its narrow floats widened."""

import dataclasses
import hashlib
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np

from pipeline.frontends.workload.contract import Workload
from pipeline.numerics import tolerance
from pipeline.numerics.one_device import OneDevice, is_out_of_memory
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.program import perturb
from pipeline.program.upcast import Dtype, Widening, is_narrow
from pipeline.runtime.executable import Executable
from pipeline.runtime.input_cache import InputCache
from pipeline.runtime.inputs import Inputs, identity_of

# The memory of a reference that cannot be compiled, as a multiple of its inputs.
_EAGER_FACTOR = 3
# Nudged as far as an 8-bit float rounds, inputs would no longer pose the same problem.
_LARGEST_STEP = 2.0**-5


class Reference:
    def __init__(self, workload: Workload, inputs: Inputs, device: jax.Device, input_cache: InputCache) -> None:
        self._workload, self.inputs, self.device, self._input_cache = workload, inputs, device, input_cache

    @cached_property
    def unsharded(self) -> OneDevice:
        return self._on_one_device(self._workload.single.fn, self._workload.single.donate)

    @cached_property
    def truth(self) -> OneDevice:
        given = self._workload.reference
        return self.unsharded if given is None else self._on_one_device(given, ())

    def _on_one_device(self, fn: Callable[..., Any], donate: tuple[int, ...]) -> OneDevice:
        return OneDevice.of(self._program(fn, donate), wants_float64=fn is self._workload.reference)

    def _program(self, fn: Callable[..., Any], donate: tuple[int, ...]) -> Executable:
        strategy = dataclasses.replace(self._workload.single, fn=fn, out_specs=None, donate=donate)
        return Executable(strategy, self.inputs, [self.device])

    @cached_property
    def identity(self) -> str | None:
        """Equal in two processes only if they compute the same from the same. It takes a trace, but no compile."""
        digest = hashlib.sha256(self.inputs.identity().encode())
        for fn in filter(None, (self._workload.single.fn, self._workload.reference)):
            program = self._program(fn, ())
            try:
                with program.in_mesh():
                    traced = jax.make_jaxpr(lambda *inputs, fn=fn: fn(*inputs))(*program.abstract_arguments())
            except Exception:  # such as NumPy code
                return None
            digest.update(identity_of(traced).encode())
        return digest.hexdigest()

    def prepare_inputs(self) -> None:
        self._input_cache.prepare(Executable(self._workload.single, self.inputs, [self.device]))

    def compute(self) -> None:
        """If that runs out of memory, `device_bytes` says from then on that it does not fit."""
        try:
            self.real.outputs  # noqa: B018
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.truth.too_big = True

    @property
    def device_bytes(self) -> int:
        return max(self._estimated_bytes, 2 * self._input_cache.room_bytes if self.truth.too_big else 0)

    @cached_property
    def _estimated_bytes(self) -> int:
        running = self.truth.compiled_bytes or _EAGER_FACTOR * self.inputs.total_bytes
        return max(running, self._input_cache.making_bytes(self.truth.program))

    @property
    def host_bytes(self) -> int:
        """For the answer, a sharded result, a probe's result and the noise."""
        return 4 * self.truth.output_bytes

    @cached_property
    def narrow_types(self) -> set[Dtype]:
        """Those that `fn` or the user's reference holds, as far as can be seen."""
        return self.truth.narrow_types | self.unsharded.narrow_types

    @cached_property
    def real(self) -> ReferenceOutputs:
        runs = [run for run in dict.fromkeys((self.truth, self.unsharded)) if not run.too_big]
        step = min(max(map(tolerance.epsilon, self.narrow_types)), _LARGEST_STEP) if self.narrow_types else None
        return ReferenceOutputs(self.truth, lambda: runs, self._leaves, step)

    @cached_property
    def widenable(self) -> OneDevice | None:
        """The user's reference, or failing that `fn`."""
        return next((run for run in (self.truth, self.unsharded) if run.program.compiled), None)

    @cached_property
    def widened(self) -> ReferenceOutputs:
        assert self.widenable is not None
        truth = self.widenable.widened(Widening(self.narrow_types))

        @cache
        def runs() -> list[OneDevice]:
            also = self.unsharded is not self.widenable and self.unsharded.program.compiled
            return [truth, self.unsharded.widened(Widening(self.narrow_types))] if also else [truth]

        return ReferenceOutputs(truth, runs, self._leaves)

    def _leaves(self, run: OneDevice) -> list[jax.Array]:
        spare = self.device_bytes + self.inputs.total_bytes <= self._input_cache.room_bytes
        leaves: list[jax.Array] = jax.tree.leaves(self._input_cache.for_call(run.program, spare=spare))
        if not spare:
            self._input_cache.keep_only()  # so that each leaf is freed as it is replaced
        return list(map(_widened, leaves)) if run.widening else leaves


def _widened(leaf: jax.Array) -> jax.Array:
    if not is_narrow(leaf.dtype):
        return leaf
    if leaf.size > perturb.WORTH_A_COMPILE:
        return leaf.astype(np.float32)
    placed: jax.Array = jax.device_put(np.asarray(leaf).astype(np.float32), leaf.sharding)
    return placed
