"""The script run again for one device, to trace its step there. What a `shard_map` does depends on its mesh."""

import builtins
import contextlib
import functools
import hashlib
import itertools
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from pipeline.program.bodies import constants_in, equations
from pipeline.program.device_counts import with_permutations_for_one
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices
from pipeline.results.points import Script
from pipeline.runtime.context import Context
from pipeline.runtime.outputs import raw_bytes, to_host

_RUN = jax.make_user_context(None)  # a part of the key of JAX's caches, which hold the earlier runs' traces
_runs = itertools.count()
_LEAST_PATIENCE_S = 60.0


class NoSecondRunError(Exception):
    """Its text says what each way of running it gave."""


@dataclass(frozen=True)
class OnOneDevice:
    program: Program
    suspicion: Callable[[], str | None]  # why it may be another program, so that a difference from it shows nothing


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
            run = functools.partial(self._program_in, world, first, _packages_in(first, context))
            try:
                with _counts_noticed(context) as uses:
                    second = run()
            except NoSecondRunError as error:
                obstacles[words] = str(error).rstrip(".")
                continue
            return OnOneDevice(second, functools.cache(functools.partial(_suspicion, second, uses, run)))
        if len(set(obstacles.values())) == 1:
            raise NoSecondRunError(f"it {obstacles.popitem()[1]}")
        raise NoSecondRunError("; ".join(f"{words}, it {what}" for words, what in obstacles.items()))

    def _program_in(self, world: OneDeviceWorld, first: Program, packages: set[str]) -> Program:
        print("Running the script again, for one device.", flush=True)
        endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        found: list[calls.Call] = []
        turns = itertools.count()

        def is_the_step(call: calls.Call) -> bool:
            if call.function == self.step.function and next(turns) == self.step.turn:
                found.append(call)
            return bool(found)

        def run() -> None:
            with _RUN(next(_runs)):
                endings.put(Ending(raised=run_as_main(self.script.parsed)))

        patience_s = max(_LEAST_PATIENCE_S, 3 * self.first_run_s)
        with _as_at_first(self.script, packages), self.modules.hidden(), living_in(world):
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
        return _like(first, found[0], world.device)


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
    return with_permutations_for_one(second)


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


def _suspicion(second: Program, uses: list[str], run_again: Callable[[], Program]) -> str | None:
    """It costs one more run, so it is asked for only where the results differ."""
    if uses:
        return f"{uses[0]} computes with the count of devices, and that run had to keep the count"
    try:
        if _digest(run_again()) == _digest(second):
            return None
    except NoSecondRunError as error:
        return f"when that run was repeated, it {str(error).rstrip('.')}"
    return "its step has other constants each time that the script is run, as when random numbers are not seeded"


def _digest(program: Program) -> bytes:
    digest = hashlib.sha256(" ".join(eqn.primitive.name for eqn in equations(program.jaxpr)).encode())
    for constant in constants_in(program.jaxpr):
        digest.update(raw_bytes(to_host(constant) if isinstance(constant, jax.Array) else np.asarray(constant)))
    return digest.digest()


def _packages_in(program: Program, context: Context) -> set[str]:
    """Whose code the step runs. One with compiled modules cannot be imported twice."""
    stacks: Iterator[Any] = (eqn.source_info.traceback for eqn in equations(program.jaxpr))
    files = {code.co_filename for stack in stacks if stack for code in stack.raw_frames()[0]}
    own = {name.partition(".")[0] for name, file in _module_files() if file in files and context.is_user_file(file)}
    return own - {name.partition(".")[0] for name, file in _module_files() if not file.endswith(".py")}


def _module_files() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
        if isinstance(file, str) and name != "__main__":
            yield name, file


@contextlib.contextmanager
def _as_at_first(script: Script, packages: set[str]) -> Iterator[None]:
    """The user's modules and those packages are imported anew, since they may hold a mesh, or count their objects."""
    own = {name for name, file in _module_files() if file.endswith(".py") and not is_library(Path(file).absolute())}
    for name in [name for name in sys.modules if name in own or name.partition(".")[0] in packages]:
        del sys.modules[name]
    os.chdir(script.cwd)
    # Only the main thread may set a handler.
    handle, signal.signal = signal.signal, lambda *_: signal.SIG_DFL
    try:
        yield
    finally:
        signal.signal = handle
