"""The time and the memory that localizing may take."""

import contextlib
import sys
import time
from collections.abc import Iterator

_QUIET_S = 10.0  # between two lines of progress


class CannotLocalizeError(Exception):
    """Localizing cannot go on. The message completes "It cannot tell where, because ..."."""


class Limits:
    def __init__(self, seconds: float, room_bytes: int, *, tells_progress: bool = False) -> None:
        self._start = self._told = time.monotonic()
        self._deadline = self._start + seconds
        self._room_bytes, self._tells_progress = room_bytes, tells_progress
        self._doing = "following the program one operation at a time"
        self.held_bytes = 0

    @property
    def free_bytes(self) -> int:
        return self._room_bytes - self.held_bytes

    @contextlib.contextmanager
    def part(self, doing: str, seconds: float) -> Iterator[None]:
        """Of the work, which may take no longer than that."""
        around = self._doing, self._deadline
        self._doing, self._deadline = doing, min(self._deadline, time.monotonic() + seconds)
        try:
            yield
        finally:
            self._doing, self._deadline = around

    def require(self, more_bytes: int = 0) -> None:
        if (now := time.monotonic()) > self._deadline:
            raise CannotLocalizeError("the time ran out; try a smaller size")
        if more_bytes > self.free_bytes:
            raise CannotLocalizeError("the values between the operations do not fit in memory; try a smaller size")
        if self._tells_progress and now > self._told + _QUIET_S:
            self._told = now
            clock = f"{now - self._start:.0f} s of at most {self._deadline - self._start:.0f}"
            print(f"Shardsweep is locating a difference, {clock}: {self._doing}.", file=sys.stderr, flush=True)

    def release(self, count: int) -> None:
        self.held_bytes -= count
