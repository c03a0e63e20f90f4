"""Which of the programs that a script runs is its step, and when to stop looking."""

import hashlib
import linecache
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh, NamedSharding

from pipeline.failures import PointError
from pipeline.frontends.script.running import NO_PROGRAM
from pipeline.frontends.script.snapshots import Snapshot, snapshot
from pipeline.frontends.script.weighing import Weight, weigh
from pipeline.ownership import place
from pipeline.private_jax.calls import Call, Function
from pipeline.program.remesh import meshes_named
from pipeline.runtime.outputs import raw_bytes
from pipeline.wording import counted, listed

DEFAULT_CALL = 3  # the first may have inputs that are not placed yet, and its zeros hide faults
# How long the script goes on with nothing new, where a heavier program may yet come.
_PATIENCE_S, _PATIENCE_IF_ITERATING_S = 15.0, 3.0


@dataclass(frozen=True)
class Taken:
    """One call, with its arguments as they were."""

    call: Call
    number: int
    snapshots: list[Snapshot]
    shardings: list[jax.sharding.Sharding | None]  # of the arguments
    mesh: Mesh | None
    repeated: frozenset[int]  # positions at which the call before had the very same array
    x64: bool
    uniform: list[dict[int, bytes]]  # for each call of a pmap so far, digests of the arguments that its devices share


@dataclass(eq=False)
class Seen:
    """A program, over all its calls."""

    function: Function
    weight: Weight
    turn: int  # how many calls of its function, with other shapes or static arguments, came before its first
    devices: int = 1
    calls: int = 0


class Chooser:
    def __init__(
        self, devices: int, step: str | None, call: int | None, agree: Callable[[bool], bool], *, copies: bool
    ) -> None:
        """`agree` gives every rank the first one's answer, since their clocks differ. A plan `copies` no values."""
        self._copies = copies
        self._devices, self._step, self._call, self._agree = devices, step, call, agree
        self._seen: dict[Hashable, Seen] = {}
        self._read: dict[int, tuple[ClosedJaxpr, Weight, list[Mesh]]] = {}
        self._calls_of: Counter[Function] = Counter()
        self._news = time.monotonic()
        self._before: list[Any] = []  # the leader's last arguments that were not placed
        self.taken: Taken | None = None

    def has_enough(self, call: Call) -> bool:
        """Notes a call that is about to run."""
        weight, named = self._reading(call.jaxpr)
        key = (
            call.function,
            weight,
            tuple((getattr(a, "shape", ()), getattr(a, "dtype", None)) for a in call.jaxpr.in_avals),
        )
        if key not in self._seen:
            self._seen[key], self._news = Seen(call.function, weight, self._calls_of[call.function]), time.monotonic()
        seen, mesh = self._seen[key], _mesh_of(call, named)
        self._calls_of[call.function] += 1
        seen.calls, seen.devices = seen.calls + 1, max(seen.devices, mesh.size if mesh else 1)
        leader, wanted = self.leader, self._call or DEFAULT_CALL
        if seen is leader and seen.calls <= wanted:
            self._news = time.monotonic()
            self.taken = self._take(call, seen.calls, mesh) if self._counts(seen) else None
        if leader is None or leader.calls < wanted:
            return False
        # A helper that sets up a simulation may look like its step, but is not called again and again.
        is_sure = leader.weight.trains or (leader.weight.is_plainly_a_step and leader.calls >= DEFAULT_CALL)
        if self._counts(leader) and (self._step or is_sure):
            return True
        patience = _PATIENCE_IF_ITERATING_S if leader.weight.iterates and self._counts(leader) else _PATIENCE_S
        is_over = time.monotonic() - self._news > patience
        if not self._counts(leader):
            return is_over
        return self._counts(seen) and self._agree(is_over)  # a program for one device need not run on every rank

    @property
    def leader(self) -> Seen | None:
        named = [seen for seen in self._seen.values() if self._step is None or _is_named(seen.function, self._step)]
        return max(named, key=lambda seen: (self._counts(seen), seen.weight.score), default=None)

    @property
    def has_a_step(self) -> bool:
        """Beyond doubt, and at the call that was asked for."""
        leader = self.leader
        is_sure = leader is not None and (self._step or leader.weight.is_plainly_a_step)
        return bool(is_sure and self.taken and self.taken.number >= (self._call or 1))

    @property
    def may_have_a_step(self) -> bool:
        """Of a script that was stopped early, and may have run only what makes or casts its weights."""
        weight = self.leader.weight if self.leader and self.taken else None
        return self.has_a_step or bool(weight and weight.is_substantial and not weight.initialises)

    @property
    def others(self) -> list[Seen]:
        """That ran on several devices, most work first."""
        rest = (seen for seen in self._seen.values() if seen is not self.leader and seen.devices > 1)
        return sorted(rest, key=lambda seen: -seen.weight.operations)

    def chosen(self) -> tuple[Seen, Taken]:
        """Once the script has ended or been stopped. Raises PointError if it has no step."""

        def names() -> str:
            ranked = sorted(self._seen.values(), key=lambda seen: -seen.weight.score)
            places = (f"`{s.function.name}`" + (f" ({at})" if (at := source_of(s.function)) else "") for s in ranked)
            return listed(list(dict.fromkeys(places))[:6])

        if not self._seen:
            raise PointError(NO_PROGRAM)
        if (leader := self.leader) is None:
            raise PointError(f"The script ran no program that step={self._step} names; it ran {names()}.")
        if not self._counts(leader) or self.taken is None:
            which = f"`{leader.function.name}`" if self._step else names()
            raise PointError(
                f"The script ran {which} on one device only, and shards nothing there over the {self._devices} "
                "devices. Place its arrays with jax.device_put and a NamedSharding."
            )
        if self._call and leader.calls < self._call:
            calls = counted(leader.calls, "time")
            raise PointError(
                f"The script called `{leader.function.name}` only {calls}, so there is no call={self._call}."
            )
        return leader, self.taken

    def _counts(self, seen: Seen) -> bool:
        return seen.devices >= min(2, self._devices)

    def _reading(self, jaxpr: ClosedJaxpr) -> tuple[Weight, list[Mesh]]:
        if id(jaxpr) not in self._read:
            self._read[id(jaxpr)] = jaxpr, weigh(jaxpr), [m for m in meshes_named(jaxpr) if isinstance(m, Mesh)]
        return self._read[id(jaxpr)][1:]

    def _take(self, call: Call, number: int, mesh: Mesh | None) -> Taken:
        earlier = self.taken.uniform if self.taken and number > 1 else []
        self.taken = None  # or two copies would be held at once
        shardings = [getattr(argument, "sharding", None) for argument in call.arguments]
        loose = [x if s is None or s.num_devices == 1 else None for x, s in zip(call.arguments, shardings, strict=True)]
        pairs = enumerate(zip(loose, self._before if number > 1 else (), strict=False))
        repeated = frozenset(n for n, (now, before) in pairs if now is before and getattr(now, "ndim", 0) > 0)
        self._before = loose
        snapshots = list(map(snapshot, call.arguments)) if self._copies else []
        kept = replace(call, arguments=[x if n in repeated else None for n, x in enumerate(call.arguments)])
        uniform = [*earlier, _uniform(call, snapshots)] if call.is_pmap and self._copies else []
        return Taken(kept, number, snapshots, shardings, mesh, repeated, jax.enable_x64.value, uniform)


def source_of(function: Function) -> str | None:
    return place(function.file, function.line) if function.file and function.line else None


def _uniform(call: Call, snapshots: list[Snapshot]) -> dict[int, bytes]:
    found = {}
    for position, (sharding, held) in enumerate(zip(call.in_shardings, snapshots, strict=True)):
        for axis in (axis for axis, entry in enumerate(getattr(sharding, "spec", ())) if entry):
            parts = (part for region in held.regions.values() for part in np.moveaxis(region, axis, 0))
            if len(digests := {hashlib.sha256(raw_bytes(part)).digest() for part in parts}) == 1:
                found[position] = digests.pop()
    return found


def _mesh_of(call: Call, named: list[Mesh]) -> Mesh | None:
    """The largest that it names, or that its arrays lie on; among equals, that of the most arrays."""
    counts = Counter(_meshes(call))
    counts.update(dict.fromkeys(named, 1))
    return max(counts, key=lambda mesh: (mesh.size, counts[mesh]), default=None)


def _meshes(call: Call) -> Iterator[Mesh]:
    held = (getattr(array, "sharding", None) for array in (*call.arguments, *call.jaxpr.consts))
    for sharding in (*held, *call.in_shardings, *call.out_shardings):
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) and not sharding.mesh.empty:
            yield sharding.mesh
    if call.context_mesh:
        yield call.context_mesh


def _is_named(function: Function, step: str) -> bool:
    file, _, line = step.rpartition(":")
    if not (file and line.isdigit()):
        return step in (function.name, function.name.strip("<>"))
    if function.file is None or not (
        Path(function.file).match(file) or Path(file).resolve() == Path(function.file).resolve()
    ):
        return False
    return int(line) in _heading(function)


def _heading(function: Function) -> range:
    """From its first decorator to its `def`."""
    first, lines = function.line or 0, linecache.getlines(function.file or "")
    defs = (n for n in range(first, len(lines) + 1) if lines[n - 1].lstrip().startswith(("def ", "async def ")))
    is_decorated = 0 < first <= len(lines) and lines[first - 1].lstrip().startswith("@")
    return range(first, (next(defs, first) if is_decorated else first) + 1)
