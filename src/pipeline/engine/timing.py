"""Timing calls in short blocks, so that strategies can take turns and drift hits them all alike."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import jax

from pipeline.analysis.statistics import median_interval
from pipeline.results.points import Point
from pipeline.runtime.process_group import ProcessGroup

_ROUNDS = 10  # blocks are the independent observations, and an interval needs this many to be of use
_FEWEST_ROUNDS = 6  # for calls so slow that the budget is spent sooner
_MOST_ROUNDS = 200
_TIGHT = 0.02  # half the interval's width, as a part of the median
_BLOCK_S = 0.01
_LARGEST_BLOCK = 50
# After another program has run, a short call is slow until caches and thread pools are warm again.
_WARM_UP_S = 0.002
_COLD_MATTERS_BELOW_S = 0.01


@dataclass
class Stopwatch:
    """The samples of one point. They are the same on every rank, and so is every decision made from them."""

    point: Point
    call: Callable[..., object]
    arguments: Callable[[], tuple[object, ...]]
    restores: bool  # whether every call needs new arguments
    context: Callable[[], AbstractContextManager[None]]
    ranks: ProcessGroup
    samples_s: list[float] = field(default_factory=list)
    block_sizes: list[int] = field(default_factory=list)
    _call_s: float = math.inf
    _spent_s: float = 0.0
    _out_of_time: bool = False

    def warm_up(self) -> None:
        self._call_s = max(self.ranks.all_gather(self._calls(1)[0]))
        if self._call_s < _COLD_MATTERS_BELOW_S:
            self._call_s = max(self.ranks.all_gather(min(self._calls(3))))

    def time_block(self, remaining_s: float) -> None:
        start = time.perf_counter()
        size = self._block_size()
        discarded = (
            min(_LARGEST_BLOCK, math.ceil(_WARM_UP_S / self._call_s)) if self._call_s < _COLD_MATTERS_BELOW_S else 0
        )
        own = self._calls(discarded + size)[discarded:]
        took = time.perf_counter() - start
        samples, spent, short = zip(*self.ranks.all_gather((own, took, remaining_s < 3 * took)), strict=True)
        self.samples_s += [max(call) for call in zip(*samples, strict=True)]  # a call ends when its last rank does
        self.block_sizes.append(size)
        self._spent_s += max(spent)
        self._out_of_time = any(short)

    @property
    def exhausted(self) -> bool:
        """Whether it must stop, however wide its interval."""
        if self.point.samples is not None:
            return len(self.samples_s) >= self.point.samples
        rounds = len(self.block_sizes)
        enough = _FEWEST_ROUNDS if self._call_s * _ROUNDS > self.point.budget_s else _ROUNDS
        return (
            self._out_of_time or rounds >= _MOST_ROUNDS or (rounds >= enough and self._spent_s >= self.point.budget_s)
        )

    @property
    def satisfied(self) -> bool:
        """Whether it goes on only to keep the others company."""
        if self.point.samples is not None or len(self.block_sizes) < _ROUNDS:
            return False
        median, low, high = median_interval(self.samples_s, self.block_sizes)
        return low is not None and high is not None and (high - low) / 2 <= _TIGHT * median

    def _block_size(self) -> int:
        if self.point.samples is None:
            return max(1, min(_LARGEST_BLOCK, int(_BLOCK_S / self._call_s)))
        rounds = max(_ROUNDS, math.ceil(self.point.samples / _LARGEST_BLOCK))
        return math.ceil((self.point.samples - len(self.samples_s)) / (rounds - len(self.block_sizes)))

    def _calls(self, count: int) -> list[float]:
        seconds = []
        collecting = gc.isenabled()
        gc.disable()
        try:
            for _ in range(count if self.restores else 1):
                arguments = self.arguments()
                self.ranks.barrier()  # or a rank's wait for another's restoring would count
                with self.context():
                    for _ in range(1 if self.restores else count):
                        start = time.perf_counter()
                        result = jax.block_until_ready(self.call(*arguments))
                        seconds.append(time.perf_counter() - start)
                        del result
                del arguments
        finally:
            if collecting:
                gc.enable()
        return seconds
