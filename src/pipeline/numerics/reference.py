"""The right answer, computed on one device by rank 0: as it is written, and with its low-precision floats upcast."""

import contextlib
import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

import jax
import numpy as np

from pipeline.numerics.one_device import OneDevice, is_out_of_memory, needing_float64
from pipeline.numerics.reference_outputs import ReferenceOutputs
from pipeline.numerics.traits import Traits, traits_of
from pipeline.program import perturb
from pipeline.program.dtypes import Precision, epsilon, is_low_precision
from pipeline.program.upcast import Upcast
from pipeline.program.uses import Uses
from pipeline.results.records import Compared
from pipeline.runtime.executable import Executable
from pipeline.runtime.input_cache import InputCache
from pipeline.runtime.inputs import Inputs, identity_of

# The memory of a reference that cannot be compiled, as a multiple of its inputs.
_EAGER_FACTOR = 3
# Perturbed as far as an 8-bit float rounds, inputs would no longer pose the same problem.
_LARGEST_STEP = 2.0**-5


@dataclass(frozen=True)
class Basis:
    """What a comparison with a reference can show."""

    compared: Compared
    doubt: str | None = None  # why a result that agrees with it is still unchecked
    note: str | None = None


@dataclass(frozen=True)
class Baseline:
    """The user's own computation on one device."""

    executable: Executable
    basis: Basis
    suspicion: Callable[[], str | None] | None = None  # why it may be another program, from which a result may differ
    plays_devices: bool = False  # so its memory is not what one device alone would need


@dataclass(frozen=True)
class Computation:
    """What is computed, however it is sharded. Only rank 0 calls its functions."""

    inputs: Inputs
    baseline: Callable[[jax.Device], Baseline]
    reference: Callable[[jax.Device], Executable] | None = None  # the user's, which then decides
    tolerance: Mapping[str, float] | None = None
    tolerance_name: str | None = None  # under which the user can give one
    equal_parameters: Mapping[int, str] = field(default_factory=dict)  # of a pmap: see `copies`
    vary_inputs: bool = True
    regroups: bool = True  # whether the probes of the noise include those that cost a compile


class Reference:
    def __init__(self, computation: Computation, device: jax.Device, input_cache: InputCache) -> None:
        self.inputs, self.device, self._input_cache = computation.inputs, device, input_cache
        self._regroups, self._baseline = computation.regroups, computation.baseline(device)
        self._given = computation.reference and computation.reference(device)

    def on(self, input_cache: InputCache) -> "Reference":
        """With other inputs, and the same compiled programs."""
        self.truth, self.unsharded  # noqa: B018
        other = copy.copy(self)
        other._input_cache = input_cache
        other.forget_outputs()
        return other

    def forget_outputs(self) -> None:
        for answer in ("real", "in_float32"):
            vars(self).pop(answer, None)

    @property
    def executables(self) -> list[Executable]:
        """The one that decides first."""
        return [each for each in (self._given, self._baseline.executable) if each]

    @property
    def basis(self) -> Basis:
        return Basis("another_mesh") if self._given else self._baseline.basis

    def suspicion(self) -> str | None:
        return self._baseline.suspicion() if self._baseline.suspicion and not self._given else None

    @cached_property
    def unsharded(self) -> OneDevice:
        return OneDevice.of(self._baseline.executable, wants_float64=False)

    @property
    def unsharded_bytes(self) -> int | None:
        return None if self._baseline.plays_devices else self.unsharded.compiled_bytes

    @cached_property
    def truth(self) -> OneDevice:
        return OneDevice.of(self._given, wants_float64=True) if self._given else self.unsharded

    @cached_property
    def identity(self) -> str | None:
        """Equal in two processes only if they compute the same from the same. It takes a trace, but no compile."""
        digest = hashlib.sha256(self.inputs.identity().encode())
        for executable in self.executables:
            try:
                with needing_float64(executable is self._given):
                    digest.update(identity_of(executable.program.jaxpr).encode())
            except Exception:  # such as NumPy code
                return None
        return digest.hexdigest()

    @cached_property
    def uses(self) -> list[Uses]:
        """Of those that can be traced."""
        found = []
        for executable in self.executables:
            with contextlib.suppress(Exception), needing_float64(executable is self._given):
                found.append(Uses(executable.program.jaxpr))
        return found

    def traits(self, devices: int) -> list[Traits]:
        spare = Counter((output.shape, output.dtype) for output in self.real.outputs)
        spare.subtract((leaf.shape, leaf.dtype) for leaf in self.inputs.leaves)
        leaves = self.placed(self.truth.executable)
        return [traits_of(leaf, devices, is_state=spare[leaf.shape, leaf.dtype] >= 0) for leaf in leaves]

    def placed(self, executable: Executable) -> list[jax.Array]:
        return self._input_cache.placed(executable)

    def prepare_inputs(self) -> None:
        self._input_cache.prepare(self._baseline.executable)

    def compute(self, *, may_fail: bool) -> bool:
        """Whether that worked. If it runs out of memory, `device_bytes` says from then on that it does not fit."""
        try:
            self.real.outputs  # noqa: B018
        except Exception as error:
            if may_fail:
                return False
            if not is_out_of_memory(error):
                raise
            self.truth.too_big = True
        return True

    @property
    def device_bytes(self) -> int:
        return max(self._estimated_bytes, 2 * self._input_cache.room_bytes if self.truth.too_big else 0)

    @cached_property
    def _estimated_bytes(self) -> int:
        running = self.truth.compiled_bytes or _EAGER_FACTOR * self.inputs.total_bytes
        return max(running, self._input_cache.making_bytes(self.truth.executable))

    @property
    def host_bytes(self) -> int:
        """For the answer, a sharded result, a probe's result and the noise."""
        return 4 * self.truth.output_bytes

    @cached_property
    def low_precision_types(self) -> set[Precision]:
        """Those that `fn` or the user's reference holds, as far as can be seen."""
        return self.truth.low_precision_types | self.unsharded.low_precision_types

    @cached_property
    def real(self) -> ReferenceOutputs:
        runs = [run for run in dict.fromkeys((self.truth, self.unsharded)) if not (run.too_big or run.obstacle)]
        step = min(max(map(epsilon, self.low_precision_types)), _LARGEST_STEP) if self.low_precision_types else None
        return ReferenceOutputs(self.truth, lambda: runs, self._leaves, self._regrouping_room, step)

    @cached_property
    def upcastable(self) -> OneDevice | None:
        """The user's reference, or failing that `fn`."""
        return next((run for run in (self.truth, self.unsharded) if run.executable.compiled), None)

    @cached_property
    def in_float32(self) -> ReferenceOutputs:
        assert self.upcastable is not None
        truth = self.upcastable.upcast_by(Upcast(self.low_precision_types))

        @cache
        def runs() -> list[OneDevice]:
            also = self.unsharded is not self.upcastable and self.unsharded.executable.compiled
            return [truth, self.unsharded.upcast_by(Upcast(self.low_precision_types))] if also else [truth]

        return ReferenceOutputs(truth, runs, self._leaves, self._regrouping_room)

    @property
    def _regrouping_room(self) -> int | None:
        return self._input_cache.room_bytes if self._regroups else None

    def _leaves(self, run: OneDevice) -> list[jax.Array]:
        spare = self.device_bytes + self.inputs.total_bytes <= self._input_cache.room_bytes
        leaves: list[jax.Array] = list(self._input_cache.for_call(run.executable, spare=spare))
        if not spare:
            self._input_cache.keep_only()  # so that each leaf is freed as it is replaced
        return list(map(_in_float32, leaves)) if run.upcast else leaves


def _in_float32(leaf: jax.Array) -> jax.Array:
    if not is_low_precision(leaf.dtype):
        return leaf
    if leaf.size > perturb.WORTH_A_COMPILE:
        return leaf.astype(np.float32)
    placed: jax.Array = jax.device_put(np.asarray(leaf).astype(np.float32), leaf.sharding)
    return placed
