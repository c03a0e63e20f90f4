"""How fast a target computes and communicates, as far as an estimate needs to know."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.cost import Group, Rates, collective_seconds
from pipeline.targets import Target

KINDS = GATHER, EXCHANGE, SCATTER, REDUCE, SHIFT = range(5)
_NAMES = ("all-gather", "all-to-all", "reduce-scatter", "all-reduce", "collective-permute")
_SMALL, _LARGE = 1.0, 2.0**27  # the sizes of message through which a collective's time is taken for a line
# For a target with no rates, such as the CPU: round figures for one core. Only their ratios steer the search.
_CORE_FLOPS, _CORE_BANDWIDTH, _CORE_LINK, _CORE_LATENCY_S = 2e10, 1e10, 5e9, 2e-7


class Speeds:
    def __init__(self, target: Target, per_node: int | None = None) -> None:
        self._rates = Rates.of(target) if target.predicts else None
        self.per_node = per_node or target.gpus_per_node
        self.bandwidth = self._rates.memory_bandwidth if self._rates else _CORE_BANDWIDTH
        self._tables: dict[tuple[int, ...], NDArray[np.float64]] = {}

    def flops(self, dtype: Any) -> float:
        return self._rates.matmul_flops(str(dtype)) if self._rates else _CORE_FLOPS

    def links(self, shape: Sequence[int]) -> NDArray[np.float64]:
        """[kind, set of mesh axes as bits] -> seconds to start, and seconds for each byte of the message."""
        if tuple(shape) not in self._tables:
            table = np.zeros((len(KINDS), 2 ** len(shape), 2))
            numbers = np.arange(math.prod(shape)).reshape(shape)
            for kind, bits in itertools.product(KINDS, range(1, 2 ** len(shape))):
                members = numbers[tuple(slice(None) if bits >> axis & 1 else 0 for axis in range(len(shape)))]
                group = Group.of(members.ravel().tolist(), self.per_node or numbers.size)
                small, large = (self._seconds(kind, size, group) for size in (_SMALL, _LARGE))
                table[kind, bits] = small, (large - small) / _LARGE
            self._tables[tuple(shape)] = table
        return self._tables[tuple(shape)]

    def _seconds(self, kind: int, message: float, group: Group) -> float:
        if self._rates:
            return collective_seconds(self._rates, _NAMES[kind], message, group)
        share = 1 if kind == SHIFT else (1 - 1 / group.devices) * (2 if kind == REDUCE else 1)
        return sending_s(message * share, 1)


def sending_s(sent_bytes: float, messages: int) -> float:
    """On a target with no rates."""
    return sent_bytes / _CORE_LINK + messages * _CORE_LATENCY_S
