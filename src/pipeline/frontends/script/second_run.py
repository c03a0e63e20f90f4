"""The script run again for one device, to trace its step there. What a `shard_map` does depends on its mesh."""

import builtins
import contextlib
import itertools
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import jax
import numpy as np

from pipeline.failures import raised
from pipeline.frontends.script import capturing
from pipeline.frontends.script.choosing import Seen
from pipeline.frontends.script.counts import DeviceCount, DeviceList, FromDeviceCount, marking_len
from pipeline.frontends.script.programs import program_of
from pipeline.frontends.script.running import Ending, OurModules, run_as_main
from pipeline.ownership import is_library, place
from pipeline.private_jax import calls
from pipeline.private_jax.devices import OneDeviceWorld, living_in
from pipeline.program import meshes
from pipeline.program.dtypes import float_bits, is_key
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices
from pipeline.results.points import Script
from pipeline.runtime.context import Context
from pipeline.runtime.outputs import to_host

_RUN = jax.make_user_context(None)  # a part of the key of JAX's caches, which hold the earlier runs' traces
_LEAST_PATIENCE_S = 60.0


class NoSecondRunError(Exception):
    """Its text says what each way of running it gave."""


@dataclass(frozen=True)
class OnOneDevice:
    program: Program
    suspicion: str | None  # why it may be another program, so that a difference from it shows nothing


@dataclass(frozen=True)
class SecondRun:
    script: Script
    step: Seen
    modules: OurModules
    first_run_s: float

    def trace(self, first: Program, context: Context) -> OnOneDevice:
        """Raises NoSecondRunError unless one of the ways gives a program with the same inputs and outputs.

        One visible device is the sounder way. The other serves a batch that grows with the devices, or a fixed mesh.
        """
        every = context.site.devices
        ways = {
            "with one device visible": OneDeviceWorld(every[0], lambda: every[:1], lambda: 1),
            "with every mesh of one device": OneDeviceWorld(
                every[0], lambda: DeviceList(every), lambda: DeviceCount(len(every))
            ),
        }
        obstacles = {}
        for words, world in ways.items():
            print(f"Running the script again, {words}, for the reference.", flush=True)
            try:
                with _counts_noticed(context) as uses:
                    second = _like(first, self._step_in(world, words), every[0])
            except NoSecondRunError as error:
                obstacles[words] = str(error).rstrip(".")
                continue
            counted = uses and f"{uses[0]} computes with the count of devices, and that run had to keep the count"
            return OnOneDevice(second, counted or _other_constants(first, second))
        if len(set(obstacles.values())) == 1:
            raise NoSecondRunError(f"it {obstacles.popitem()[1]}")
        raise NoSecondRunError("; ".join(f"{words}, it {what}" for words, what in obstacles.items()))

    def _step_in(self, world: OneDeviceWorld, name: str) -> calls.Call:
        endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        found: list[calls.Call] = []
        turns = itertools.count()

        def is_the_step(call: calls.Call) -> bool:
            if call.function == self.step.function and next(turns) == self.step.turn:
                found.append(call)
            return bool(found)

        def run() -> None:
            with _RUN(name):
                endings.put(Ending(raised=run_as_main(self.script.parsed)))

        patience_s = max(_LEAST_PATIENCE_S, 3 * self.first_run_s)
        with _as_at_first(self.script), self.modules.hidden(), living_in(world):
            capturing.hold_when(is_the_step, endings)
            threading.Thread(target=run, daemon=True).start()
            try:
                ending = endings.get(timeout=patience_s)
            except queue.Empty:
                raise NoSecondRunError(f"did not reach its step within {patience_s:.0f} s") from None
            finally:
                capturing.take_over()
        if error := ending.raised or ending.ours:
            raise NoSecondRunError(raised(error, None, whole=True))
        if not found:
            raise NoSecondRunError("ended without calling its step")
        return found[0]


def _like(first: Program, call: calls.Call, device: jax.Device) -> Program:
    one = meshes.build_mesh(dict.fromkeys(first.mesh.axis_names, 1), [device])
    second = program_of(call, [getattr(argument, "sharding", None) for argument in call.arguments], one)
    if maps_over_devices(second.jaxpr):
        raise NoSecondRunError("still had a shard_map over several devices")
    for ours, theirs in ((first.inputs, second.inputs), (first.outputs, second.outputs)):
        if len(ours) != len(theirs):
            raise NoSecondRunError("gave its step other arguments or results")
        for leaf, other in zip(ours, theirs, strict=True):
            if (leaf.type.shape, leaf.type.dtype) != (other.type.shape, other.type.dtype):
                types = [f"{each.type.dtype}{list(each.type.shape)}" for each in (other, leaf)]
                raise NoSecondRunError(f"had {types[0]} for {leaf.path}, and not {types[1]}")
    return second


@contextlib.contextmanager
def _counts_noticed(context: Context) -> Iterator[list[str]]:
    """Yields the lines at which a number that comes from the count of devices enters a `shard_map`'s arithmetic."""
    uses: list[str] = []

    def notice(operands: Sequence[object]) -> None:
        if jax.sharding.get_abstract_mesh().manual_axes and any(isinstance(x, FromDeviceCount) for x in operands):
            frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
            uses.append(next((place(*frame) for frame in frames if context.is_user_file(frame[0])), "its step"))

    calls.traced_observer, usual, builtins.len = notice, len, marking_len
    try:
        yield uses
    finally:
        calls.traced_observer, builtins.len = None, usual


def _other_constants(first: Program, second: Program) -> str | None:
    """As when the step closes over data or a key that the script draws anew in each run."""
    ours, theirs = (
        [x for x in program.jaxpr.consts if np.size(x) > 1 or is_key(x.dtype)] for program in (first, second)
    )
    for constant in ours:
        alike = [x for x in theirs if (x.shape, x.dtype) == (constant.shape, constant.dtype)]
        if alike and getattr(constant, "is_fully_addressable", True) and not any(_agree(constant, x) for x in alike):
            return f"its step closes over a {constant.dtype}{list(constant.shape)} that had other values in that run"
    return None


def _agree(one: jax.Array, other: jax.Array) -> bool:
    values, others = to_host(one), to_host(other)
    if not float_bits(values.dtype):
        return bool(np.array_equal(values, others))
    values, others = values.astype(np.complex128), others.astype(np.complex128)
    return bool(
        np.allclose(
            values, others, 1e-6, 1e-6 * np.abs(np.nan_to_num(values, posinf=0, neginf=0)).max(), equal_nan=True
        )
    )


@contextlib.contextmanager
def _as_at_first(script: Script) -> Iterator[None]:
    """The user's own modules are imported anew, since one may have made a mesh. Installed ones stay as they are."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_source = isinstance(file, str) and file.endswith(".py")
        if is_source and name != "__main__" and not is_library(Path(cast(str, file)).absolute()):
            del sys.modules[name]
    os.chdir(script.cwd)
    # Only the main thread may set a handler.
    handle, signal.signal = signal.signal, lambda *_: signal.SIG_DFL  # type: ignore[assignment]
    try:
        yield
    finally:
        signal.signal = handle
