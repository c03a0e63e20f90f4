"""The script run again for one device, to trace its step there. What a `shard_map` does depends on its mesh."""

import contextlib
import itertools
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax

from pipeline.failures import raised
from pipeline.frontends.script import capturing
from pipeline.frontends.script.choosing import Seen
from pipeline.frontends.script.programs import program_of
from pipeline.frontends.script.running import Ending, OurModules, run_as_main
from pipeline.ownership import is_library
from pipeline.private_jax import devices
from pipeline.private_jax.calls import Call
from pipeline.program import meshes
from pipeline.program.program import Program
from pipeline.program.remesh import maps_over_devices
from pipeline.results.points import Script

_WAYS: dict[devices.Shrinking, str] = {"meshes": "with every mesh of one device", "devices": "with one device visible"}
_RUN = jax.make_user_context(None)  # a part of the key of JAX's caches, which hold the first run's traces
_LEAST_PATIENCE_S = 60.0


class NoSecondRunError(Exception):
    """Its text says what each way of running it gave."""


@dataclass(frozen=True)
class SecondRun:
    script: Script
    step: Seen
    modules: OurModules
    first_run_s: float

    def program(self, first: Program, device: jax.Device) -> Program:
        """Raises NoSecondRunError unless one of the ways gives a program with the same inputs and outputs."""
        obstacles = {}
        for way, words in _WAYS.items():
            print(f"Running the script a second time, {words}, for the reference.", flush=True)
            try:
                return _like(first, self._traced(way, device), device)
            except NoSecondRunError as error:
                obstacles[words] = str(error).rstrip(".")
        if len(set(obstacles.values())) == 1:
            raise NoSecondRunError(f"it {obstacles.popitem()[1]}")
        raise NoSecondRunError("; ".join(f"{words}, it {what}" for words, what in obstacles.items()))

    def _traced(self, way: devices.Shrinking, device: jax.Device) -> Call:
        endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        found: list[Call] = []
        turns = itertools.count()

        def is_the_step(call: Call) -> bool:
            if call.function == self.step.function and next(turns) == self.step.turn:
                found.append(call)
            return bool(found)

        def run() -> None:
            with _RUN(way):
                endings.put(Ending(raised=run_as_main(self.script.parsed)))

        patience_s = max(_LEAST_PATIENCE_S, 3 * self.first_run_s)
        with _as_at_first(self.script), self.modules.hidden(), devices.shrunk(way, device):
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


def _like(first: Program, call: Call, device: jax.Device) -> Program:
    one = meshes.build_mesh(dict.fromkeys(first.mesh.axis_names, 1), [device])
    second = program_of(call, [getattr(argument, "sharding", None) for argument in call.arguments], one)
    if maps_over_devices(second.jaxpr):
        raise NoSecondRunError("still had a shard_map over several devices")
    for ours, theirs in ((first.inputs, second.inputs), (first.outputs, second.outputs)):
        if len(ours) != len(theirs):
            raise NoSecondRunError("gave its step other arguments or results")
        for one_leaf, other in zip(ours, theirs, strict=True):
            if (one_leaf.type.shape, one_leaf.type.dtype) != (other.type.shape, other.type.dtype):
                types = [f"{leaf.type.dtype}{list(leaf.type.shape)}" for leaf in (other, one_leaf)]
                raise NoSecondRunError(f"had {types[0]} for {one_leaf.path}, and not {types[1]}")
    return second


@contextlib.contextmanager
def _as_at_first(script: Script) -> Iterator[None]:
    """The user's own modules are imported anew, since one may have made a mesh. Installed ones stay as they are."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and file.endswith(".py")
            and name != "__main__"
            and not is_library(Path(file).absolute())
        ):
            del sys.modules[name]
    os.chdir(script.cwd)
    handle, signal.signal = signal.signal, lambda *_: signal.SIG_DFL  # type: ignore[assignment]  # the main thread's alone
    try:
        yield
    finally:
        signal.signal = handle
