"""The time and the memory that localizing may take."""

import time


class CannotLocalizeError(Exception):
    """Localizing cannot go on. The message completes "It cannot tell where, because ..."."""


class Limits:
    def __init__(self, seconds: float, room_bytes: int) -> None:
        self._deadline = time.monotonic() + seconds
        self._room_bytes = room_bytes
        self.held_bytes = 0

    @property
    def free_bytes(self) -> int:
        return self._room_bytes - self.held_bytes

    def require(self, more_bytes: int = 0) -> None:
        if time.monotonic() > self._deadline:
            raise CannotLocalizeError("the time ran out; try a smaller size, or a larger timeout_s")
        if more_bytes > self.free_bytes:
            raise CannotLocalizeError("the values between the operations do not fit in memory; try a smaller size")

    def release(self, count: int) -> None:
        self.held_bytes -= count
