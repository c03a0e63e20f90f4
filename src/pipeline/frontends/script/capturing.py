"""Holding a script at a call of its step, for good: to unwind it would run its `finally` blocks, which may save."""

import queue
import threading
from collections.abc import Callable

import jax

from pipeline import private_jax
from pipeline.frontends.script.running import Ending, wait_for_ever
from pipeline.private_jax import calls, devices
from pipeline.program.equations import OWN_BACKWARD

# A script may set these for its own code. They would stop ours, and change nothing in a traced program.
_STRICTNESS = {
    **dict.fromkeys(("jax_transfer_guard", "jax_numpy_rank_promotion"), "allow"),
    **dict.fromkeys(("jax_debug_nans", "jax_debug_infs", "jax_log_compiles", "jax_no_tracing"), False),
    "jax_numpy_dtype_promotion": "standard",
    "jax_default_device": None,
}
_as_imported = dict(vars(jax))


def prepare_jax() -> None:
    """As soon as the script has imported it."""
    calls.report_calls()
    devices.allow_one_device_worlds()
    private_jax.keep_lines_of_backward_functions(OWN_BACKWARD)
    _as_imported.update(vars(jax))


def hold_when(has_enough: Callable[[calls.Call], bool], endings: "queue.SimpleQueue[Ending]") -> None:
    lock = threading.Lock()  # never released once it has enough, so that other threads stop too

    def observe(call: calls.Call) -> None:
        lock.acquire()
        try:
            with jax.transfer_guard("allow"):
                if not has_enough(call):
                    lock.release()
                    return
            endings.put(Ending(held=call.arguments))
        except Exception as error:
            endings.put(Ending(ours=error))
        wait_for_ever()

    calls.observer = observe


def take_over() -> None:
    """From a script that has ended or is held."""
    calls.observer = None
    vars(jax).update(_as_imported)  # XLB, for one, assigns a device to jax.default_device
    for name, value in _STRICTNESS.items():
        jax.config.update(name, value)
