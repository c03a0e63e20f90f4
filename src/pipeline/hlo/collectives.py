"""The communication between devices in a compiled program."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pipeline.hlo.executions import count_executions
from pipeline.hlo.flow import result_shapes
from pipeline.hlo.groups import ReplicaGroups, linked_groups, parse_groups, spanned_axes
from pipeline.hlo.merged import Portion, Portions
from pipeline.hlo.module import HloComputation, HloModule, Instruction, parse_module
from pipeline.hlo.shapes import HloArray, arrays_in
from pipeline.hlo.sources import Sources
from pipeline.hlo.traffic import message_bytes, sent_bytes
from pipeline.results.records import CodeOrigin, Collective, CollectivePart

_REDUCING = {"all-reduce", "reduce-scatter"}
_PAIRED = {"collective-permute", "send", "recv"}
_KINDS = _REDUCING | _PAIRED | {"all-gather", "all-to-all", "ragged-all-to-all", "collective-broadcast"}
# What XLA puts around a collective to cut up and join its buffers.
_PLUMBING = {"parameter", "tuple", "get-tuple-element", "bitcast", "reshape", "copy", "fusion", "slice", "concatenate"}
_NAMES_DEVICES = re.compile(r"\b(?:replica_groups|source_target_pairs)=")
_SEND_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs="?(\{[\d{}, ]*?\}\})')


def read_collectives(text: str, mesh_shape: Mapping[str, int], is_user_file: Callable[[str], bool]) -> list[Collective]:
    """Every collective of `compiled.as_text()`, once each and in the text's order.

    `mesh_axes` are those along which the members of a group differ. A permute's group is the largest set of devices
    that its pairs connect.
    """
    program = parse_module(text)
    return list(collectives_of(program, mesh_shape, Sources(program, is_user_file)).values())


def collectives_of(
    program: HloModule, mesh_shape: Mapping[str, int], sources: Sources
) -> dict[Instruction, Collective]:
    found = list(_find(program))
    if not found:
        return {}
    executions = count_executions(program)
    on_this_mesh = math.prod(mesh_shape.values()) == program.replicas * program.partitions

    @functools.cache  # thousands of collectives share a few groups, each of up to thousands of devices
    def size_and_axes(devices: str, numbering: str) -> tuple[int | None, list[str] | None]:
        groups = _groups(devices, numbering, program)
        if not groups:
            return None, None
        return max(map(len, groups)), spanned_axes(groups, mesh_shape) if on_this_mesh else None

    collectives, portions = {}, Portions(program, sources)
    for computation, instruction in found:
        kind, arrays = _kind(instruction), _result(instruction)
        result_bytes = _total_bytes(arrays)
        group_size, axes = size_and_axes(_devices(instruction), _numbering(instruction))
        sent, own = sent_bytes(kind, _filled_bytes(instruction, computation), group_size), portions.of(instruction)
        collectives[instruction] = Collective(
            kind=kind,
            result_bytes=result_bytes,
            result_shapes=[array.dimensions for array in arrays if array.dimensions is not None],
            group_size=group_size,
            mesh_axes=None if axes is None else list(axes),
            executions=executions[computation.name].count,
            in_loop=executions[computation.name].in_loop,
            per_iteration=executions[computation.name].per_iteration,
            counted=None,
            alone=len(found) == 1 and _computes_nothing_but(instruction, program),
            sent_bytes=sent,
            **_main_origin(own),
            parts=_parts(own, sent),
            pattern=None,
            use=None,
            part_of_input=None,
            rebuilds_axis=False,
            excess=None,
            needed=None,
        )
    return collectives


def _main_origin(portions: list[Portion]) -> CodeOrigin:
    by_line = collections.Counter[str | None]()
    for portion in portions:
        by_line[portion.origin["source"]] += portion.bytes
    return max(portions, key=lambda portion: (by_line[portion.origin["source"]], portion.bytes)).origin


def _parts(portions: list[Portion], sent: int | None) -> list[CollectivePart]:
    """Rounded so that they add up to `sent`."""
    if all(portion.origin == portions[0].origin for portion in portions):
        return []
    ends = list(itertools.accumulate((portion.bytes for portion in portions), initial=0))
    return [
        CollectivePart(
            **portion.origin,
            result_bytes=portion.bytes,
            sent_bytes=None if sent is None else sent * end // ends[-1] - sent * start // ends[-1],
        )
        for portion, (start, end) in zip(portions, itertools.pairwise(ends), strict=True)
    ]


class Exchange(NamedTuple):
    kind: str
    message_bytes: int | None
    groups: ReplicaGroups | None  # one object for all that name their devices alike


def exchanges(program: HloModule) -> dict[Instruction, Exchange]:
    """The same collectives by instruction, with the devices that take part."""
    groups_of = functools.cache(lambda devices, numbering: _groups(devices, numbering, program))
    found = {}
    for computation, instruction in _find(program):
        kind, groups = _kind(instruction), groups_of(_devices(instruction), _numbering(instruction))
        message = message_bytes(kind, _filled_bytes(instruction, computation), len(groups[0]) if groups else None)
        found[instruction] = Exchange(kind, message, groups)
    return found


def _filled_bytes(collective: Instruction, computation: HloComputation) -> int | None:
    """Of its result. All devices together cannot receive more rows of a ragged array than they hold."""
    result = _total_bytes(_result(collective))
    if _kind(collective) != "ragged-all-to-all" or result is None:
        return result
    source = computation.instructions.get(collective.operands[0])
    held = _total_bytes(arrays_in(source.shape)) if source else None
    return None if held is None else min(held, result)


def _total_bytes(arrays: list[HloArray]) -> int | None:
    sizes = [array.bytes for array in arrays if array.bytes is not None]
    return sum(sizes) if arrays and len(sizes) == len(arrays) else None


def _find(program: HloModule) -> Iterator[tuple[HloComputation, Instruction]]:
    found = [
        (computation, instruction)
        for computation in program.computations.values()
        for instruction in computation.instructions.values()
        if _communicates(instruction)
    ]
    # All devices run one program, so a send and its recv are the two ends of one transfer.
    sent = {_devices(instruction) for _, instruction in found if instruction.opcode == "send"}
    return ((c, i) for c, i in found if i.opcode != "recv" or _devices(i) not in sent)


def _communicates(instruction: Instruction) -> bool:
    if instruction.opcode.endswith(("-done", "-update")):
        return False
    if _kind(instruction) in _KINDS:
        return instruction.attributes.get("is_host_transfer") != "true"
    # A kind that XLA adds later will still say which devices take part.
    return _NAMES_DEVICES.search(instruction.bare_attributes) is not None


def _computes_nothing_but(collective: Instruction, program: HloModule) -> bool:
    reducers = {name for _, name in collective.callees}
    return all(
        instruction is collective or instruction.opcode in _PLUMBING or instruction.opcode.endswith(("-start", "-done"))
        for computation in program.computations.values()
        if computation.name not in reducers
        for instruction in computation.instructions.values()
    )


def _kind(instruction: Instruction) -> str:
    return instruction.opcode.removesuffix("-start")


def _result(instruction: Instruction) -> list[HloArray]:
    return [array for shape in result_shapes(instruction) for array in arrays_in(shape)]


def _devices(instruction: Instruction) -> str:
    """The text that says which devices take part."""
    attributes = instruction.attributes
    if instruction.opcode in ("send", "recv"):
        pairs = _SEND_PAIRS.search(attributes.get("frontend_attributes", ""))
        return pairs[1] if pairs else ""
    if "device_ids" in attributes:  # the mesh form has a comma of its own
        return f"{attributes.get('replica_groups')}, device_ids={attributes['device_ids']}"
    return attributes.get("replica_groups") or attributes.get("source_target_pairs", "")


def _numbering(instruction: Instruction) -> str:
    """What the numbers in `_devices` stand for, after XLA's CollectiveOpGroupMode."""
    kind, attributes = _kind(instruction), instruction.attributes
    if kind in _PAIRED or "source_target_pairs" in attributes:
        return "pairs"
    spans_partitions = "channel_id" in attributes and attributes.get("use_global_device_ids") != "true"
    return "replicas" if spans_partitions and kind in _REDUCING | {"all-gather"} else "devices"


def _groups(devices: str, numbering: str, program: HloModule) -> ReplicaGroups | None:
    groups = parse_groups(devices)
    if groups is None:
        return None
    if numbering == "pairs":
        # With no pairs at all, each device is left to itself.
        return (linked_groups(groups) or [[0]]) if all(len(pair) == 2 for pair in groups) else None
    if not groups:
        return [list(range(program.replicas * program.partitions))]
    if numbering == "replicas":
        partitions = program.partitions
        return [[replica * partitions + p for replica in group for p in range(partitions)] for group in groups]
    return groups
