"""The names that a model gives its parts, with `jax.named_scope` or as modules of a framework."""

import functools
import re
from collections.abc import Iterator

_CONTROL_FLOW = re.compile(r"(?<![^/])(?:while/(?:body_pred|body|cond)|cond/branch_\d+_fun)(?![^/])")
_CALLS = {"closed_call", "core_call", "checkpoint", "remat2", "rematted_computation", "shard_map", "while", "scan"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_lin", "own_backward"}
_TRANSFORMED = re.compile(r"(\w+)\((.*)\)")


@functools.lru_cache(4096)
def scope_in(op_name: str) -> str | None:
    """`block_0/gate` for `jit(f)/transpose(jvp(block_0))/while/body/gate/dot_general`."""
    *path, _primitive = _names(op_name)
    return "/".join(filter(None, map(_given_name, _names(_CONTROL_FLOW.sub("", "/".join(path)))))) or None


def _given_name(name: str) -> str | None:
    # A transformation wraps the first name under it, but what jit and pmap wrap is a function's.
    while transformed := _TRANSFORMED.fullmatch(name):
        if transformed[1] in ("jit", "pjit", "pmap"):
            return None
        name = transformed[2]
    # einsum names a scope after its subscripts, and a few of JAX's calls after a Python function.
    return None if name in _CALLS or "->" in name or "<locals>" in name else name


def _names(path: str) -> Iterator[str]:
    """Split at the slashes outside brackets."""
    depth = start = 0
    for found in re.finditer(r"[/()\[\]]", path):
        depth += (found[0] in "([") - (found[0] in ")]")
        if found[0] == "/" and depth == 0:
            yield path[start : found.start()]
            start = found.end()
    yield path[start:]
