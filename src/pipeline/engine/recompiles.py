"""Watching a call for compilations."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator

import jax

from pipeline.ownership import place

# JAX reports this also when its persistent cache has the program, which is then still traced and lowered.
_COMPILED = "/jax/core/compile/backend_compile_duration"


@contextlib.contextmanager
def watched(is_user_file: Callable[[str], bool]) -> Iterator[list[str | None]]:
    """Yields the user's line for each program that the block compiles."""
    lines: list[str | None] = []
    caller = threading.get_ident()

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event == _COMPILED:
            frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
            line = next((place(file, line) for file, line in frames if is_user_file(file)), None)
            if threading.get_ident() == caller:  # other threads make the next point's inputs
                lines.append(line)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield lines
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
