"""What a device holds at the peak: inputs by subtree, outputs, and temporaries by line."""

import re
from collections.abc import Iterator, Sequence

from pipeline.analysis.selection import grouped
from pipeline.findings.inputs import shard_bytes
from pipeline.hlo.memory import CompiledMemory
from pipeline.hlo.peak import Temporary
from pipeline.results.origins import shared_scope
from pipeline.results.records import CLOSED_OVER, ArrayInfo, HeldAs, MemoryPart

_STEP = re.compile(r"""\[(?:'[^']*'|"[^"]*"|[^\]])*\]|\.?\w+""")
_MOST_INPUTS = 6
_MOST_LINES = 8
_OWN_ROW = 0.2  # of a subtree's bytes


def memory_breakdown(
    inputs: Sequence[ArrayInfo], memory: CompiledMemory, temporaries: Sequence[Temporary], unplaced_bytes: int | None
) -> list[MemoryPart]:
    """Largest first, but for what is left over after the largest inputs and lines. The parts add up to the need."""
    given, written = memory.arguments + memory.unread, memory.temporaries + memory.outputs - memory.aliased
    subtrees = _ranked([_part("input", name, size) for name, size in _subtrees(inputs, 1)])[:_MOST_INPUTS]
    by_line = grouped(temporaries, lambda each: each.origin["source"]).values()
    lines = _ranked(list(map(_line, by_line)))[:_MOST_LINES]
    subtrees, lines = _within(given, subtrees), _within(written, lines)
    unlisted = memory.temporaries - sum(part["bytes"] for part in lines)
    rest = [
        _part("input", "other inputs", given - sum(part["bytes"] for part in subtrees)),
        _part("temporary", "other lines", unlisted),
    ]
    # Temporaries beyond XLA's own total have borrowed the buffers of outputs that are written later.
    outputs = memory.outputs - memory.aliased + min(0, unlisted)
    named = [*subtrees, *lines, _part("output", "outputs that reuse no input", outputs)]
    named.append(_part("input", CLOSED_OVER, memory.constants))
    named.append(_part("input", "the unsharded inputs, never placed", unplaced_bytes or 0))
    return _ranked(named) + _ranked(rest)


def _within(total: int, parts: list[MemoryPart]) -> list[MemoryPart]:
    """XLA packs narrow types, and shares buffers in ways that its text does not show. Its total is the true one."""
    listed = sum(part["bytes"] for part in parts)
    return parts if listed <= total else [part | {"bytes": part["bytes"] * total // listed} for part in parts]


def _subtrees(leaves: Sequence[ArrayInfo], depth: int) -> Iterator[tuple[str, int]]:
    """An argument is divided where it holds weights, which the program multiplies, beside much that it does not."""
    for name, subtree in grouped(leaves, lambda leaf: _prefix(leaf, depth)).items():
        size = sum(map(shard_bytes, subtree))
        children = list(grouped(subtree, lambda leaf: _prefix(leaf, depth + 1)).values())
        idle = [child for child in children if not any(leaf.get("multiplied") for leaf in child)]
        is_wrapper = len(children) == 1 and len(subtree) > 1 and _prefix(subtree[0], depth + 1) != name
        is_mixed = len(idle) < len(children) and sum(shard_bytes(leaf) for c in idle for leaf in c) > _OWN_ROW * size
        parts = list(_subtrees(subtree, depth + 1)) if is_wrapper or is_mixed else []
        yield from parts if len(parts) > 1 else [(name, size)]


def _prefix(leaf: ArrayInfo, depth: int) -> str:
    steps = list(_STEP.finditer(leaf["path"]))
    depth += leaf["path"].startswith("inputs[")
    return leaf["path"][: steps[depth - 1].end()] if depth < len(steps) else leaf["path"]


def _line(temporaries: list[Temporary]) -> MemoryPart:
    largest = max(temporaries, key=lambda temporary: temporary.bytes)
    name = largest.shape + (f" and {len(temporaries) - 1} more" if len(temporaries) > 1 else "")
    name += ", kept for the backward pass" if largest.kept else ""
    size = sum(temporary.bytes for temporary in temporaries)
    origin = largest.origin | {"scope": shared_scope(temporary.origin["scope"] for temporary in temporaries)}
    return MemoryPart(what="temporary", name=name, **origin, bytes=size, kept=largest.kept)


def _part(what: HeldAs, name: str, size: int) -> MemoryPart:
    return MemoryPart(what=what, name=name, source=None, stack=[], scope=None, bytes=size, kept=False)


def _ranked(parts: list[MemoryPart]) -> list[MemoryPart]:
    return sorted((part for part in parts if part["bytes"] > 0), key=lambda part: -part["bytes"])
