"""Playing a program's schedule on its streams: kernels, collectives, and copies to and from the host."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Self, TypeVar

from pipeline.cost.kernels import work_of
from pipeline.cost.links import Group, collective_seconds
from pipeline.cost.rates import ArithmeticUnit, Rates
from pipeline.hlo.collectives import Exchange, exchanges
from pipeline.hlo.executions import repeats
from pipeline.hlo.flow import result_shapes
from pipeline.hlo.loops import open_loops
from pipeline.hlo.merged import Portions
from pipeline.hlo.module import HloComputation, HloModule, Instruction, parse_module
from pipeline.hlo.shapes import in_host_memory
from pipeline.hlo.sources import Sources
from pipeline.results.records import LIMITS, Limit, LineTime, Predicted, Unmodelled
from pipeline.targets import Target

_Key = TypeVar("_Key")
_LINKS: tuple[Limit, ...] = ("node", "network", "host")


def predict(
    text: str, target: Target, is_user_file: Callable[[str], bool] = lambda _: False, gpus_per_node: int | None = None
) -> Predicted | None:
    """For `compiled.as_text()`, on devices that fill one node after another. None for a target without rates."""
    if not target.predicts:
        return None
    program, rates = parse_module(text), Rates.of(target)
    player = _Player(program, rates, gpus_per_node or target.gpus_per_node or 1)
    total = player.played(program.entry)
    portions = Portions(program, Sources(program, is_user_file))
    by_line: dict[tuple[str | None, str], float] = collections.defaultdict(float)
    for (instruction, kind), seconds in total.lines.items():
        for portion in portions.of(instruction):
            by_line[portion.origin["source"], kind] += seconds * portion.share
    unmodelled = dict.fromkeys(
        (what, portion.origin["source"])
        for instruction, what in total.unmodelled
        for portion in portions.of(instruction)
    )
    exposed_s, flops = sum(total.limits[link] for link in _LINKS), sum(total.flops.values())
    at_peak_s = {unit: count / rates.peak_flops[unit] for unit, count in total.flops.items()}
    plain_s = at_peak_s.pop("f32", 0.0)  # the plain units are hardware of their own, beside the tensor cores
    time_s = total.time_s or rates.kernel_launch_s  # a call that runs nothing is still a call
    return Predicted(
        time_s=time_s,
        compute_s=time_s - exposed_s,
        communication_s=total.communication_s,
        exposed_s=min(exposed_s, total.communication_s),
        flops=flops,
        utilization=max(plain_s, sum(at_peak_s.values())) / time_s,
        limits_s={limit: total.limits[limit] for limit in LIMITS} | ({} if total.time_s else {"launches": time_s}),
        lines=[
            LineTime(source=line, kind=kind, time_s=seconds)
            for (line, kind), seconds in sorted(by_line.items(), key=lambda item: -item[1])
        ],
        lower_bound=bool(unmodelled),
        unmodelled=[Unmodelled(what=what, source=line) for what, line in unmodelled],
    )


def iteration_seconds(program: HloModule, target: Target, gpus_per_node: int) -> dict[Instruction, float]:
    """For each loop whose length depends on data. Such a loop inside it counts once."""
    if not (target.predicts and (loops := open_loops(program))):
        return {}
    player = _Player(program, Rates.of(target), gpus_per_node)
    return {loop: sum(player.played(name).time_s for _, name in loop.callees) for loop in loops}


def _sums() -> dict[_Key, float]:
    return collections.defaultdict(float)


def _add(sums: dict[_Key, float], more: Mapping[_Key, float], times: float = 1) -> None:
    for key, value in more.items():
        sums[key] += times * value


@dataclasses.dataclass
class _Tally:
    """One run of a computation."""

    limits: dict[Limit, float] = dataclasses.field(default_factory=_sums)  # these add up to its time
    communication_s: float = 0.0
    flops: dict[ArithmeticUnit, float] = dataclasses.field(default_factory=_sums)
    lines: dict[tuple[Instruction, str], float] = dataclasses.field(default_factory=_sums)
    unmodelled: list[tuple[Instruction, str]] = dataclasses.field(default_factory=list)

    @property
    def time_s(self) -> float:
        return sum(self.limits.values())

    def include(self, other: Self, times: float = 1, *, in_background: bool = False) -> None:
        if not times:
            return
        if not in_background:
            _add(self.limits, other.limits, times)
        _add(self.flops, other.flops, times)
        _add(self.lines, other.lines, times)
        self.communication_s += times * other.communication_s
        self.unmodelled += other.unmodelled


class _Stream:
    """The collectives or copies in flight, which run one after another while kernels go on."""

    def __init__(self, tally: _Tally, core_share: float) -> None:
        self._tally, self._core_share = tally, core_share
        self._left: dict[str, tuple[Limit, float]] = {}

    def start(self, name: str, collective: _Tally) -> None:
        self._left[name] = max(collective.limits, key=collective.limits.__getitem__), collective.time_s

    def run_beside(self, kernels_s: float) -> None:
        """A collective's own kernel holds some of the cores, so even hidden it costs that share of its time."""
        for name, (link, left_s) in list(self._left.items()):
            taken_s = min(left_s, kernels_s / max(1 - self._core_share, 1e-9))
            self._tally.limits[link] += taken_s * self._core_share
            kernels_s -= taken_s * (1 - self._core_share)
            if taken_s < left_s:
                self._left[name] = link, left_s - taken_s
                return
            del self._left[name]

    def wait(self, names: Iterable[str] | None = None) -> float:
        """Until those have ended, and so all that were started before them."""
        awaited, waited_s = set(self._left if names is None else names), 0.0
        while not awaited.isdisjoint(self._left):
            link, left_s = self._left.pop(next(iter(self._left)))
            self._tally.limits[link] += left_s
            waited_s += left_s
        return waited_s


def _wait(streams: list[_Stream], awaited: list[_Stream], names: list[str] | None = None) -> None:
    """The other streams go on meanwhile."""
    for stream in awaited:
        waited_s = stream.wait(names)
        for other in streams:
            if other is not stream and waited_s:
                other.run_beside(waited_s)


class _Player:
    def __init__(self, program: HloModule, rates: Rates, gpus_per_node: int) -> None:
        self._program, self._rates, self._gpus_per_node = program, rates, gpus_per_node
        self._exchanges = exchanges(program)
        self._placements: dict[int, set[Group]] = {}
        self.played = functools.cache(self._play)

    def _play(self, name: str) -> _Tally:
        computation, tally = self._program.computations[name], _Tally()
        stream, to_host, from_host = streams = [_Stream(tally, s) for s in (self._rates.collective_core_share, 0, 0)]
        for instruction in computation.instructions.values():
            if instruction.opcode.endswith("-done"):
                awaited = _starts(instruction, computation)
                _wait(streams, [stream] if awaited is None else streams, awaited)
                continue
            if (step := self._step(instruction, computation)) is None:
                continue
            if _is_asynchronous(instruction) and step.communication_s and step.limits.keys() <= set(_LINKS):
                copies = to_host if any(map(in_host_memory, result_shapes(instruction))) else from_host
                (copies if "host" in step.limits else stream).start(instruction.name, step)
                tally.include(step, in_background=True)
                continue
            if instruction in self._exchanges:
                _wait(streams, [stream])
            tally.include(step)
            stream.run_beside(max(0.0, step.time_s - step.communication_s))
            for copies in (to_host, from_host):
                copies.run_beside(step.time_s - step.limits.get("host", 0))
        _wait(streams, streams)
        return tally

    def _step(self, instruction: Instruction, computation: HloComputation) -> _Tally | None:
        opcode = instruction.opcode.removesuffix("-start")
        if instruction in self._exchanges:
            return self._collective(instruction, self._exchanges[instruction])
        if opcode in ("while", "call", "async", "conditional"):
            return self._called(instruction)
        if opcode.endswith("-update") or (opcode == "recv" and "is_host_transfer=true" not in instruction.tail):
            return None  # the other end of a transfer is counted
        if (work := work_of(instruction, computation, self._program, self._rates)) is None:
            return None
        step = _Tally(limits=work.seconds(self._rates), flops={work.unit: work.flops})
        step.communication_s = step.limits.get("host", 0.0)
        step.lines[instruction, work.kind] = step.time_s
        step.unmodelled = [(instruction, work.unmodelled)] if work.unmodelled else []
        return step

    def _called(self, instruction: Instruction) -> _Tally:
        step = _Tally()
        if instruction.opcode == "conditional":
            branches = sorted((self.played(name) for _, name in instruction.callees), key=lambda tally: tally.time_s)
            step.include(branches[0])
            step.unmodelled = [each for branch in branches for each in branch.unmodelled]
            # XLA itself puts a callback into a branch, which only one device takes.
            is_callback = all(kind == "callback" for _, kind in branches[-1].lines)
            if branches[-1].time_s > branches[0].time_s and not is_callback:
                step.unmodelled.append((instruction, "the slower branch of a conditional"))
            return step
        counts = [(self.played(name), repeats(instruction, role)) for role, name in instruction.callees]
        for callee, count in counts:
            step.include(callee, 1 if count is None else count)
        if any(count is None for _, count in counts):
            step.unmodelled.append((instruction, "more than one iteration of a loop of unknown length"))
        return step

    def _collective(self, instruction: Instruction, exchange: Exchange) -> _Tally:
        kind, message, groups = exchange
        if id(groups) not in self._placements:  # thousands of collectives share a few lists of groups
            self._placements[id(groups)] = {Group.of(members, self._gpus_per_node) for members in groups or [[0]]}
        seconds, group = max(
            (collective_seconds(self._rates, kind, message or 0, group), group)
            for group in self._placements[id(groups)]
        )
        return _Tally(
            limits={"network" if group.nodes > 1 else "node": seconds},
            communication_s=seconds,
            lines={(instruction, kind): seconds},
            unmodelled=[(instruction, kind)] if message is None or not groups else [],
        )


def _is_asynchronous(instruction: Instruction) -> bool:
    """XLA writes a collective that it wants to block as a start too, and says so in its settings."""
    if instruction.opcode in ("send", "recv"):
        return True
    blocks = '"is_sync":true' in instruction.attributes.get("backend_config", "").replace(" ", "")
    return instruction.opcode.endswith("-start") and not blocks


def _starts(done: Instruction, computation: HloComputation) -> list[str] | None:
    """None for a receive, which waits for another device's send: here, for all that was sent."""
    if done.opcode == "recv-done":
        return None
    started = done
    while started.opcode.endswith(("-done", "-update")):
        started = computation.instructions[started.operands[0]]
    return [started.name]
