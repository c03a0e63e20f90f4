"""Shardsweep: is a sharded JAX function right, what does it communicate, does it fit, and how fast is it?"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.frontends.library.calls import check, plan
    from pipeline.frontends.library.result import Result
    from pipeline.frontends.library.searching import search

__all__ = ["Result", "check", "plan", "search"]

# Imported on first use, so that the command line starts without JAX.
_HOMES = {
    "check": "frontends.library.calls",
    "plan": "frontends.library.calls",
    "search": "frontends.library.searching",
    "Result": "frontends.library.result",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module(f"pipeline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
