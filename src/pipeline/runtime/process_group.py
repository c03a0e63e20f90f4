"""The processes that do a point together. This one is alone; others say how a round is held."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class ProcessGroup:
    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        values: list[T] = self._round(value, lambda values: values)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0; nothing on the others."""
        gathered: list[T] = []
        self._round(value, gathered.extend)
        return gathered

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        shared: T = self._round(value if self.leads else None, lambda values: values[0])
        return shared

    def barrier(self) -> None:
        self.broadcast(None)

    def _round(self, value: object, combine: Callable[[list[Any]], object]) -> Any:
        """Rank 0 combines every rank's value, and all get the answer."""
        return combine([value])
